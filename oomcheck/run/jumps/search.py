"""Finds the variables that a jump follows, and the numbers of the script's that it lands on."""

import io
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from types import CodeType, GeneratorType
from typing import Any

import numpy as np

from oomcheck.locations import in_library
from oomcheck.run.jumps import literals
from oomcheck.run.jumps.cycles import CYCLES_TO_LEARN, LoopHistory
from oomcheck.run.jumps.rates import STILL
from oomcheck.tracing.variables.holders import DEFAULTS, parts_of
from oomcheck.tracing.variables.measures import is_followed_in_a_library, measure, plain
from oomcheck.tracing.variables.paths import Path, SearchLimits, Variables

REACH = SearchLimits(depth=9, whole=16, all_globals=True)
_SEARCH_EVERY = 16
"""The cycles between searches. In between, only the variables that are known to move, and the user's own, are read."""
_MOST_SETTINGS = 256
"""An object with more numbers is a table, such as the samples' lengths, and is read only in those searches."""


def read_variables(site: LoopHistory, variables: Variables, ran: Collection[CodeType] | None) -> dict[Any, float]:
    """The measure of each variable at the end of a cycle. A search also updates the loop's marks.

    A large project names most small numbers somewhere. With the functions that `ran`, only theirs become marks, and a
    list counts as a table only if they may search it.
    """
    if site.cycles > CYCLES_TO_LEARN and site.cycles % _SEARCH_EVERY >= 3:
        return variables.read(site.paths)
    found, tables = _search(site, variables)
    own = [path for path in found if path.is_users]
    neighbours = Counter(path.keys[:-1] for path in own if path.has_owner)
    site.own_paths = [path for path in own if neighbours[path.keys[:-1]] <= _MOST_SETTINGS]
    settings = (each for path in own if type(each := found[path]) is int and site.rates.of(path) == STILL)
    written = literals.of_all_code() if ran is None else literals.of_loop(ran, variables.codes)
    for name, numbers in tables.items():
        (written.listed if ran is None or not name or name in written.searched else written.single).update(numbers)
    site.marks.update(written.listed, {*written.single, *settings})
    return found


def _search(site: LoopHistory, variables: Variables) -> tuple[dict[Path, float], dict[str, set[int]]]:
    """The variables' measures, and the integers in the user's own lists by the lists' names.

    The keys of dictionaries go under the empty name.
    """
    found, tables = {}, defaultdict[str, set[int]](set)
    for path, value, is_in_tuple in variables.walk():
        is_fixed = is_in_tuple if plain(value) is not None else not (path.is_users or is_followed_in_a_library(value))
        if not is_fixed and (size := measure(value)) is not None:
            found[path] = size
        site.holds_a_stream |= path.is_users and _is_a_stream(value)
        if type(value) is np.ndarray and value.ndim == 1 and len(value) <= REACH.whole:
            value = value.tolist()
        is_table = isinstance(value, dict | list | tuple) and path.keys[-1] != DEFAULTS
        if path.is_users and is_table and parts_of(value, REACH.whole) is not None:
            names = (key for key in reversed(path.keys[1:]) if type(key) is str and not isinstance(value, dict))
            tables[next(names, "")] |= _chosen_numbers(value)
    return found, tables


def _is_a_stream(value: Any) -> bool:
    if type(value) is GeneratorType:
        return value.gi_frame is not None and in_library(value.gi_code.co_filename)
    try:
        return issubclass(type(value), io.IOBase) and value.readable() and not value.closed
    except ValueError:  # it is closed or detached
        return False


def _chosen_numbers(container: Iterable[Any]) -> set[int]:
    """A container's integers, unless they only count from 0, as the keys of a vocabulary do."""
    found = {each for each in container if type(each) is int}
    return set() if found == set(range(len(found))) else found
