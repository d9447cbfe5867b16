"""Checks a change by judging the changed job, just as `--set` would make it."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, Generic, NamedTuple

from oomcheck.analysis.case import Case
from oomcheck.analysis.remedies.changes import Change, move_to
from oomcheck.analysis.verdict import in_doubt
from oomcheck.analysis.workload import AnyWorkload, safe_room
from oomcheck.errors import InputError, TraceError
from oomcheck.gpus import Gpu
from oomcheck.result import Remedy, SmallestCard

TRIES = 3
"""How often one kind of change is tried, at ever greater strength."""


class Cure(NamedTuple):
    remedy: Remedy
    gpu: Gpu

    @property
    def card(self) -> SmallestCard:
        return SmallestCard(self.gpu.key, self.gpu.name, self.gpu.capacity_bytes)


class Trials(Generic[AnyWorkload]):
    def __init__(self, case: Case[AnyWorkload], with_keys: Callable[[Mapping[str, Any]], AnyWorkload]) -> None:
        """`with_keys` gives the job with some of its config's keys replaced."""
        self._case, self._with_keys = case, with_keys

    def first(self, changes: Iterable[Change]) -> Cure | None:
        """The cure from the first change that works, of at most `TRIES`."""
        return next(filter(None, map(self.attempt, islice(changes, TRIES))), None)

    def attempt(self, change: Change) -> Cure | None:
        """The cure that a change gives, or None if the changed job does not fit, cannot be traced or is refused."""
        case = self.changed(change)
        try:
            return self.confirm(change, case) if case else None
        except (InputError, TraceError):
            return None

    def changed(self, change: Change) -> Case[AnyWorkload] | None:
        """The case with this change, or None if the config refuses it."""
        try:
            return self._case.instead(self._with_keys(change.set))
        except InputError:
            return None

    def confirm(self, change: Change, case: Case[AnyWorkload]) -> Cure | None:
        """The change as a cure, if `case`, which has that change, survives."""
        if not case.survives():
            return None
        description = f"{change.action[0].upper()}{change.action[1:]}."
        verdict = in_doubt(case) if case.doubts else "fits"
        return Cure(Remedy(description, change.set, verdict, case.surviving_peak, change.keeps_training), case.gpu)

    def larger_card(self) -> Cure | None:
        """A move to the smallest card that is enough.

        Another card may need a trace of its own, so this card's trace is replayed in its room first.
        """
        case = self._case
        larger = (gpu for gpu in case.workload.cards_with_room(least_gain=0.05) if safe_room(gpu) > safe_room(case.gpu))
        return self.first(move_to(case, gpu) for gpu in islice(larger, 2 * TRIES) if case.keeps_margin(gpu))
