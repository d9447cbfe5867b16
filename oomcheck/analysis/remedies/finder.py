"""Finds the changes that cure a job. Each is checked as a config of its own, just as `--set` would make it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, islice
from typing import NamedTuple

from oomcheck.analysis.case import Case, safe_room
from oomcheck.analysis.describe.fields import leak_is_cause
from oomcheck.analysis.remedies import batch_changes
from oomcheck.analysis.remedies.savings import Savings, Shares
from oomcheck.analysis.remedies.techniques import (
    Change,
    combine,
    expandable_segments,
    lighter_evaluations,
    shardings,
    techniques,
)
from oomcheck.analysis.search import limits
from oomcheck.analysis.study import Study
from oomcheck.config import Config
from oomcheck.data import is_dynamic
from oomcheck.errors import InputError, TraceError
from oomcheck.gpus import Gpu
from oomcheck.result import Remedy, Result, SmallestCard
from oomcheck.units import format_bytes

MOST_RANKS = 1024
_TRIES = 3
"""Of one kind of change at ever greater strength."""
_COMBINATIONS_TRIED = 6
_REAL_SAVING = 0.99


class Cure(NamedTuple):
    remedy: Remedy
    gpu: Gpu


def with_remedies(study: Study, config: Config, case: Case, result: Result) -> Result:
    finder = _Finder(study, config, case, result)
    cures = [cure for cure in finder.singles() if cure] or [cure for cure in [finder.smallest_combination()] if cure]
    leaks = leak_is_cause(case)  # more ranks would only make the run end before the leak fills the card
    sharding = None if leaks else finder.sharding() or (None if cures else finder.sharded_combination())
    card = finder.card()
    remedies = [cure.remedy for cure in (*cures, sharding, card) if cure]
    gpu = card.gpu if card else None
    return replace(
        result,
        remedies=remedies,
        smallest_card=SmallestCard(gpu.key, gpu.name, gpu.capacity_bytes) if gpu else None,
        notes=[
            *result.notes,
            *finder.dead_ends(),
            *([] if remedies or leaks else ["No change that was tried is enough."]),
        ],
    )


class _Finder:
    def __init__(self, study: Study, config: Config, case: Case, result: Result) -> None:
        self._study, self._config, self._case, self._result = study, config, case, result
        self._savings, self._room = Savings(case), case.usable(safe_room(case.gpu))
        self._techniques = [change for change in techniques(case) if self._saves(change)]
        self._safe = self._safe_size(case, result)

    def singles(self) -> Iterator[Cure | None]:
        """The changes that need no other hardware, least intrusive first."""
        case = self._case
        yield self._first(self._smaller(case, self._safe))
        if length := self._result.safe_length or limits.longest_length(self._study, case):
            yield self._first(batch_changes.dropping(case, length))
            yield self._first(batch_changes.cutting(case, length))
        if change := expandable_segments(case):
            yield self._try(change)
        yield from (self._try(change) for change in self._techniques if self._may_fit(change.at_best))
        if case.settings.evaluation and self._may_fit():
            size = limits.largest_evaluation_batch(self._study, case)
            yield self._first(batch_changes.smaller_evaluation_batch(size))
            yield from map(self._try, lighter_evaluations(case))

    def smallest_combination(self) -> Cure | None:
        """Where the evaluation is too large, every combination starts with a lighter one."""
        evaluation = self._case.settings.evaluation
        if evaluation is None or not self._evaluation_fails():
            return self.combination([])
        lighter = list(lighter_evaluations(self._case))
        sets = (chosen for count in range(1, len(lighter) + 1) for chosen in combinations(lighter, count))
        if self._may_fit() and (cure := next(filter(None, map(self._with_smaller_evaluation, sets)), None)):
            return cure
        if evaluation.batch_size:
            lighter.append(Change("evaluate at the training batch size", {"evaluation.batch_size": None}))
        return self.combination(lighter)

    def combination(self, base: Sequence[Change], tries: int = _COMBINATIONS_TRIED) -> Cure | None:
        """The fewest techniques that are enough on top of `base`, with smaller batches and expandable segments if need
        be. If several sets fail, all the techniques at once have the last try."""
        sets = [
            [*base, *chosen]
            for count in range(not base, len(self._techniques) + 1)
            for chosen in combinations(self._techniques, count)
        ]
        hopeful = [
            changes for changes in sets if self._may_fit(*(each.at_best for each in changes), self._one_sample())
        ]
        hopeful.sort(key=lambda changes: len(changes) + (not self._may_fit(*(each.at_best for each in changes))))
        last = [max(hopeful, key=len)] if len(hopeful) > tries else []
        return next(filter(None, map(self._complete, [*hopeful[: tries - len(last)], *last])), None)

    def sharding(self) -> Cure | None:
        hopeful = (change for change in shardings(self._case, MOST_RANKS) if self._saves(change))
        return self._first(change for change in hopeful if self._may_fit(change.at_best))

    def sharded_combination(self) -> Cure | None:
        everything = [*(change.at_best for change in self._techniques), self._one_sample()]
        hopeful = (change for change in shardings(self._case, MOST_RANKS) if self._may_fit(change.at_best, *everything))
        return next(filter(None, (self.combination([change], 2) for change in islice(hopeful, _TRIES))), None)

    def card(self) -> Cure | None:
        """The replay with this card's kernels comes first, since another card may need a trace of its own."""
        case = self._case
        larger = (gpu for gpu in limits.roomy_cards(case) if safe_room(gpu) > safe_room(case.gpu))
        return self._first(self._move_to(gpu) for gpu in islice(larger, 2 * _TRIES) if case.keeps_margin(gpu))

    def dead_ends(self) -> Iterator[str]:
        """Why the first thing that people try will not help."""
        state, room = self._savings.most("state"), format_bytes(self._room)
        if leak_is_cause(self._case):
            need = format_bytes(self._case.weights.training.max())
            yield f"The cure is to stop the growth: without it, the tensors need about {need} of the {room} available."
        elif self._safe:
            return
        elif self._evaluation_fails() and state <= self._room:
            yield "A smaller training batch cannot help: the evaluation does not fit."
        elif state > self._room:
            yield (
                f"A smaller batch cannot help: the weights, gradients and optimizer state alone take "
                f"{format_bytes(state)}, and {room} is available."
            )
        elif size := self._fixed_buffer():
            yield f"A smaller batch cannot help: the failing buffer of {format_bytes(size)} is the same in any batch."
        else:
            yield f"A smaller batch is not enough: even one sample at a time does not fit in the {room} available."

    def _evaluation_fails(self) -> bool:
        stop = self._case.stop
        return (
            bool(stop and stop.where.kind == "evaluation") or self._case.weights.evaluation.max(initial=0) > self._room
        )

    def _with_smaller_evaluation(self, changes: Sequence[Change]) -> Cure | None:
        if (case := self._changed(combine(*changes))) is None:
            return None
        if cure := self._try(combine(*changes)):
            return cure
        smaller = batch_changes.smaller_evaluation_batch(limits.largest_evaluation_batch(self._study, case))
        return self._first(combine(change, *changes) for change in smaller)

    def _fixed_buffer(self) -> int:
        """The size of the failing tensor, if it takes much of the card and is the same in a batch of twice the size."""
        stop = self._case.stop
        if stop is None or stop.record.failed is None or stop.error.requested < self._room / 4:
            return 0
        traced, shape = stop.record.prepared.traced, stop.record.shape
        node = stop.record.prepared.program.tensors[stop.record.failed].size
        doubled = {name: value * (1 + (name == "batch" or name.endswith(".total"))) for name, value in shape.items()}
        same = traced.holds_at(doubled) and traced.values_at(doubled)[node] == traced.values_at(shape)[node]
        return stop.error.requested if same else 0

    def _complete(self, changes: Sequence[Change]) -> Cure | None:
        """These changes, or failing that with smaller batches, or with expandable segments."""
        if (case := self._changed(combine(*changes))) is None:
            return None
        try:
            if cure := self._confirm(combine(*changes), case):
                return cure
            smaller = self._smaller(case, self._safe_size(case))
            if cure := self._first(combine(change, *changes) for change in smaller):
                return cure
        except (InputError, TraceError):
            return None
        expandable = expandable_segments(case)
        return self._try(combine(expandable, *changes)) if expandable else None

    def _safe_size(self, case: Case, result: Result | None = None) -> float:
        """The largest batch size, or the largest budget."""
        if is_dynamic(case.settings.data):
            budget = result and result.safe_budget
            return (budget or limits.largest_budget(self._study, case, buckets=False)).max_safe_budget
        if result and result.max_safe_batch_size is not None:
            return result.max_likely_batch_size or result.max_safe_batch_size
        return limits.largest_batch(self._study, case)

    def _smaller(self, case: Case, safe: float) -> Iterator[Change]:
        if is_dynamic(case.settings.data):
            return batch_changes.smaller_budget(safe)
        return batch_changes.smaller_batches(case, int(safe))

    def _move_to(self, gpu: Gpu) -> Change:
        given = self._case.settings.gpu
        removed = {f"gpu.{name}": None for name in ("memory", "overhead") if getattr(given, name) is not None}
        action = f"move to the smallest card that is enough: {gpu.name} ({format_bytes(gpu.capacity_bytes)})"
        return Change(action, {"gpu.name": gpu.key, **removed})

    def _one_sample(self) -> Shares:
        return dict.fromkeys(("activations", "output", "batch"), 1 / self._savings.batch_size)

    def _may_fit(self, *shares: Shares) -> bool:
        return self._savings.peak(*shares) <= self._room

    def _saves(self, change: Change) -> bool:
        """Whether the part that it shrinks is more than a trifle, at the peak or away from it."""
        parts = sum(self._savings.most(part) * (1 - left) for part, left in change.at_best.items())
        if self._may_fit():
            return self._savings.peak(change.at_best) < self._savings.peak() * _REAL_SAVING
        return parts > min(self._savings.peak() - self._room, self._room * (1 - _REAL_SAVING))

    def _first(self, changes: Iterable[Change]) -> Cure | None:
        return next(filter(None, map(self._try, islice(changes, _TRIES))), None)

    def _try(self, change: Change) -> Cure | None:
        """A change that cannot be traced, or that the config refuses, is no remedy."""
        case = self._changed(change)
        try:
            return self._confirm(change, case) if case else None
        except (InputError, TraceError):
            return None

    def _changed(self, change: Change) -> Case | None:
        try:
            return self._study.case(self._config.with_overrides(change.set).settings)
        except InputError:
            return None

    def _confirm(self, change: Change, case: Case) -> Cure | None:
        if not case.survives():
            return None
        description = f"{change.action[0].upper()}{change.action[1:]}."
        return Cure(Remedy(description, change.set, "tight" if case.doubts else "fits", case.surviving_peak), case.gpu)
