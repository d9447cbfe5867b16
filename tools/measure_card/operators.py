"""The operators that tools/operators holds against the mock GPU, and those of OpInfo that it cannot run."""

import warnings
from collections.abc import Iterator
from functools import partial

from tools.measure_card.isolation import Row, shuffled
from tools.mockcuda.forks import in_fork
from tools.operators import record
from tools.operators.opinfo import database
from tools.operators.opinfo import record as opinfo_record

_IN_ONE_FORK = 20


def _batches(names: list[str], share: slice) -> list[list[str]]:
    names = shuffled(names)[share]
    return [names[start : start + _IN_ONE_FORK] for start in range(0, len(names), _IN_ONE_FORK)]


def own(share: slice) -> Iterator[Row]:
    """`events` has each allocation's size, negative where it is freed."""
    from tools.operators.cases import CASES

    for names in _batches(list(CASES), share):
        for variant, found in in_fork(partial(record.measure_variants, names, every=True)).items():
            result = {"skipped": found} if isinstance(found, str) else {"events": [event[1] for event in found]}
            yield {"variant": variant, **result}


def opinfo(share: slice) -> Iterator[Row]:
    """`calls` has the form of tools/operators/opinfo/answers.py."""
    warnings.simplefilter("ignore")
    infos = database.operators()
    for names in _batches(list(infos), share):
        for name, found in opinfo_record.measure_apart({name: infos[name] for name in names}).items():
            yield {"operator": name, **({"skipped": found} if isinstance(found, str) else {"calls": found})}
