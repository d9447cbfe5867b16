"""Finds the changes that cure a job. Each is checked as a config of its own, just as `--set` would make it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, islice

from oomcheck.analysis.describe.fields import leak_is_cause
from oomcheck.analysis.remedies.changes import Change, combine, expandable_segments
from oomcheck.analysis.remedies.savings import Savings, Shares
from oomcheck.analysis.remedies.trial import Cure, Trials
from oomcheck.analysis.replay.prepared_trace import PreparedProgram
from oomcheck.analysis.replay.sequence import Stage
from oomcheck.analysis.workload import safe_room
from oomcheck.config import Config
from oomcheck.data import is_dynamic
from oomcheck.errors import InputError, TraceError
from oomcheck.result import Result
from oomcheck.trace.evaluate import shape_at
from oomcheck.trace.schedule import StepKind
from oomcheck.trace.symbols import Shape, Suffix, suffix_of
from oomcheck.units import format_bytes
from oomcheck.workloads.model import batch_changes, limits
from oomcheck.workloads.model.layouts import MACHINE, card_counts, layouts
from oomcheck.workloads.model.techniques import lighter_evaluations, shardings, techniques
from oomcheck.workloads.model.workload import ModelCase, ModelWorkload

MOST_RANKS = 1024
_COMBINATIONS_TRIED = 6
_CARD_COUNTS_TRIED = 5
_REAL_SAVING = 0.99
_LARGEST_COMMON_CARD = 80 * 2**30
"""Few can move to a larger card than this, so a plan for several of their own is searched as well."""


def with_remedies(config: Config, case: ModelCase, result: Result) -> Result:
    finder = _Finder(config, case, result)
    cures = [cure for cure in finder.singles() if cure] or [cure for cure in [finder.smallest_combination()] if cure]
    leaks = leak_is_cause(case)  # more ranks would only make the run end before the leak fills the card
    sharding = None if leaks else finder.sharding()
    cards = sharding.remedy.set["distributed.world_size"] if sharding else MOST_RANKS + 1
    card = finder.larger_card()
    cured = cures or cards <= MACHINE or (card and card.gpu.capacity_bytes <= _LARGEST_COMMON_CARD)
    plan = None if leaks or cured else finder.plan(most=cards - 1)
    remedies = [cure.remedy for cure in (*cures, plan, sharding, card) if cure]
    return replace(
        result,
        remedies=remedies,
        smallest_card=card.card if card else None,
        notes=[
            *result.notes,
            *finder.dead_ends(),
            *([] if remedies or leaks else ["No change that was tried is enough."]),
        ],
    )


def _steady_steps(case: ModelCase) -> list[tuple[PreparedProgram, Shape]]:
    """From the set-up to the steady state, at the heaviest shape."""
    run = case.workload.start
    traced, shape = run.coverage.traced_at(run.heaviest_row), shape_at(run.coverage.shapes, run.heaviest_row)
    return [(program, shape) for program in (traced.step(StepKind.SETUP), *traced.warm_up())]


class _Finder(Trials[ModelWorkload]):
    def __init__(self, config: Config, case: ModelCase, result: Result) -> None:
        super().__init__(case, lambda keys: ModelWorkload(case.workload.study, config.with_overrides(keys).settings))
        self._result = result
        self._savings, self._room = Savings(case, _steady_steps(case)), case.workload.usable(safe_room(case.gpu))
        self._techniques = [change for change in techniques(case) if self._saves(change)]
        self._safe = self._safe_size(case, result)

    def singles(self) -> Iterator[Cure | None]:
        """The changes that need no other hardware, least intrusive first."""
        case = self._case
        yield self.first(self._smaller(case, self._safe))
        if length := self._result.safe_length or limits.longest_length(case):
            yield self.first(batch_changes.dropping(case, length))
            yield self.first(batch_changes.cutting(case, length))
        if change := expandable_segments(case):
            yield self.attempt(change)
        yield from (self.attempt(change) for change in self._techniques if self._may_fit(change.at_best))
        if case.workload.settings.evaluation and self._may_fit():
            size = limits.largest_evaluation_batch(case)
            yield self.first(batch_changes.smaller_evaluation_batch(size))
            yield from map(self.attempt, lighter_evaluations(case))

    def smallest_combination(self) -> Cure | None:
        """The cure with the fewest changes. Where the evaluation is too large, every try starts with a lighter one."""
        evaluation = self._case.workload.settings.evaluation
        if evaluation is None or not self._evaluation_fails():
            return self.combination([])
        lighter = list(lighter_evaluations(self._case))
        sets = (chosen for count in range(1, len(lighter) + 1) for chosen in combinations(lighter, count))
        if self._may_fit() and (cure := next(filter(None, map(self._with_smaller_evaluation, sets)), None)):
            return cure
        if evaluation.batch_size:
            lighter.append(Change("evaluate at the training batch size", {"evaluation.batch_size": None}))
        return self.combination(lighter)

    def combination(self, base: Sequence[Change]) -> Cure | None:
        """The fewest techniques that are enough on top of `base`, with smaller batches and expandable segments if need
        be. If several sets fail, all the techniques at once have the last try."""
        hopeful = self._hopeful(base)
        last = [max(hopeful, key=len)] if len(hopeful) > _COMBINATIONS_TRIED else []
        return next(filter(None, map(self._complete, [*hopeful[: _COMBINATIONS_TRIED - len(last)], *last])), None)

    def _hopeful(self, base: Sequence[Change]) -> list[list[Change]]:
        """The sets of techniques that may be enough on top of `base`, the least intrusive first."""
        sets = [
            [*base, *chosen]
            for count in range(0 if base else 1, len(self._techniques) + 1)
            for chosen in combinations(self._techniques, count)
        ]
        hopeful = [
            changes for changes in sets if self._may_fit(*(each.at_best for each in changes), self._one_sample())
        ]
        return sorted(hopeful, key=lambda some: len(some) + (not self._may_fit(*(each.at_best for each in some))))

    def sharding(self) -> Cure | None:
        hopeful = (change for change in shardings(self._case, MOST_RANKS) if self._saves(change))
        return self.first(change for change in hopeful if self._may_fit(change.at_best))

    def plan(self, most: int) -> Cure | None:
        """The fewest cards that are enough with any of the techniques, smaller batches and tensor parallelism."""
        given = self._case.workload.settings.distributed
        everything = [*(change.at_best for change in self._techniques), self._one_sample()]
        hopeful = (
            [layout for layout in layouts(self._case, cards) if self._may_fit(layout.at_best, *everything)]
            for cards in card_counts(given.world_size if given else 1, most)
        )
        for same_cards in islice(filter(None, hopeful), _CARD_COUNTS_TRIED):
            for layout in islice(filter(self._can_run, same_cards), 2):
                if with_everything := self._complete([layout, *self._techniques]):
                    return next(filter(None, map(self._complete, self._hopeful([layout])[:1])), with_everything)
        return None

    def _can_run(self, layout: Change) -> bool:
        """Whether the job can be traced in this layout.

        A model may have no plan for tensor parallelism, or too few heads for it. The trace is needed anyway.
        """
        case = self.changed(combine(layout, *self._techniques))
        try:
            return case is not None and case.workload.estimate() > 0
        except (InputError, TraceError):
            return False

    def dead_ends(self) -> Iterator[str]:
        """Why the first thing that people try will not help."""
        state, room = self._savings.most("state"), format_bytes(self._room)
        if leak_is_cause(self._case):
            need = format_bytes(self._case.workload.start.peaks.training.max())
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
        elif not self._case.cut_short:
            yield f"A smaller batch is not enough: even one sample at a time does not fit in the {room} available."

    def _evaluation_fails(self) -> bool:
        stop = self._case.stop
        return (
            bool(stop and stop.where.kind is Stage.EVALUATION)
            or self._case.workload.start.peaks.evaluation.max(initial=0) > self._room
        )

    def _with_smaller_evaluation(self, changes: Sequence[Change]) -> Cure | None:
        if (case := self.changed(combine(*changes))) is None:
            return None
        if cure := self.attempt(combine(*changes)):
            return cure
        smaller = batch_changes.smaller_evaluation_batch(limits.largest_evaluation_batch(case))
        return self.first(combine(change, *changes) for change in smaller)

    def _fixed_buffer(self) -> int:
        """The size of the failing tensor, if it takes much of the card and is the same in a batch of twice the size."""
        stop = self._case.stop
        if stop is None or stop.record.failed is None or stop.error.requested < self._room / 4:
            return 0
        traced, shape = stop.record.prepared.traced, stop.record.shape
        node = stop.record.prepared.program.tensors[stop.record.failed].size
        doubled = {
            name: 2 * value if name == "batch" or suffix_of(name) is Suffix.TOTAL else value
            for name, value in shape.items()
        }
        same = traced.holds_at(doubled) and traced.values_at(doubled)[node] == traced.values_at(shape)[node]
        return stop.error.requested if same else 0

    def _complete(self, changes: Sequence[Change]) -> Cure | None:
        """A cure from these changes alone, or failing that with smaller batches, or with expandable segments."""
        if (case := self.changed(combine(*changes))) is None:
            return None
        try:
            if cure := self.confirm(combine(*changes), case):
                return cure
            smaller = self._smaller(case, self._safe_size(case))
            if cure := self.first(combine(change, *changes) for change in smaller):
                return cure
        except (InputError, TraceError):
            return None
        expandable = expandable_segments(case)
        return self.attempt(combine(expandable, *changes)) if expandable else None

    def _safe_size(self, case: ModelCase, result: Result | None = None) -> float:
        """The largest batch size, or the largest budget."""
        if is_dynamic(case.workload.settings.data):
            budget = result and result.safe_budget
            return (budget or limits.largest_budget(case, buckets=False)).max_safe_budget
        if result and result.max_safe_batch_size is not None:
            return result.max_likely_batch_size or result.max_safe_batch_size
        return limits.largest_training_batch(case)

    def _smaller(self, case: ModelCase, safe: float) -> Iterator[Change]:
        if is_dynamic(case.workload.settings.data):
            return batch_changes.smaller_budget(safe)
        return batch_changes.smaller_batches(case, int(safe))

    def _one_sample(self) -> Shares:
        """The share of each part that is left at a batch of one sample."""
        return dict.fromkeys(("activations", "output", "batch"), 1 / self._savings.batch_size)

    def _may_fit(self, *shares: Shares) -> bool:
        return self._savings.peak(*shares) <= self._room

    def _saves(self, change: Change) -> bool:
        """Whether the part that a change shrinks is more than a trifle, at the peak or away from it."""
        parts = sum(self._savings.most(part) * (1 - left) for part, left in change.at_best.items())
        if self._may_fit():
            return self._savings.peak(change.at_best) < self._savings.peak() * _REAL_SAVING
        return parts > min(self._savings.peak() - self._room, self._room * (1 - _REAL_SAVING))
