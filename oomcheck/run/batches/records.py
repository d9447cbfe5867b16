"""Tells which batches a jump must not pass over: those that are larger in some respect, or the first of a kind."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import NamedTuple

LARGE_RECORD = 1.02
"""Where landings are costly, only a size that is so many times the last record counts as one."""
_FIRST_ALONE = 2.0**64
"""A step so large that only the first size above 0 passes it."""
MOST_KINDS = 8
"""A field with more values holds data. One with no more may choose a task, as a flag or the name of a source does."""


class Measures(NamedTuple):
    sizes: Mapping[Hashable, float]
    """By name. One that is missing is 0."""
    kinds: Collection[tuple[Hashable, frozenset[Hashable]]] = ()
    """Fields, each with its values, or with some of them if it has too many."""


class Records:
    def __init__(self, of_data: Collection[Hashable] = ()) -> None:
        """`of_data` are fields that are known to have too many values."""
        self.highest: dict[Hashable, float] = {}
        self.of_data = set(of_data)
        self._kinds: dict[Hashable, set[Hashable]] = defaultdict(set)

    def is_set_by(self, item: Measures, step: float = 1) -> bool:
        """Whether a size is over `step` times that of the records so far, or a kind is new. Then it becomes one."""
        highest, is_new = self.highest, False
        for field, values in item.kinds:
            if field not in self.of_data and not values <= self._kinds[field]:
                self._kinds[field] |= values
                if len(self._kinds[field]) > MOST_KINDS:
                    self.of_data.add(field)
                else:
                    is_new = True
        if is_new := is_new or any(size > step * highest.get(name, 0) for name, size in item.sizes.items()):
            highest.update({name: size for name, size in item.sizes.items() if size >= highest.get(name, 0)})
        return is_new


class EpochRecords(NamedTuple):
    """The rows of an epoch that have to be run, at three degrees of thrift."""

    every: list[int]
    large: list[int]
    """Those that pass the last by `LARGE_RECORD`, and the largest."""
    largest: list[int]

    @classmethod
    def of(cls, row: Callable[[int], Measures], count: int, exact: Collection[Hashable] | None) -> "EpochRecords":
        """Finds the records among so many rows. They are asked for again and again, since all may be too many to hold.

        If `exact` names some sizes, a row that comes within `LARGE_RECORD` will do for the largest in any other.
        """
        whole, candidates, largest_at = Records(), [], {}
        for at in range(count):
            measures = row(at)
            largest_at.update({name: at for name, size in measures.sizes.items() if size > whole.highest.get(name, 0)})
            if whole.is_set_by(measures):
                candidates.append(at)

        def at_step(step: float) -> list[int]:
            records = Records(whole.of_data)
            found = {at for at in candidates if records.is_set_by(row(at), step)}
            for name, at in largest_at.items():
                slack = 1 if exact is None or name in exact else LARGE_RECORD
                if slack * records.highest.get(name, 0) < whole.highest[name]:
                    found.add(at)
                    records.is_set_by(row(at))
            return sorted(found - {0})

        return cls(at_step(1), at_step(LARGE_RECORD), at_step(_FIRST_ALONE))
