"""Turns a script's own knobs until it fits. Each cure is the very command and patch that a pass has run."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from oomcheck.allocator.environment import VARIABLES
from oomcheck.analysis.describe.fields import worst_step
from oomcheck.analysis.remedies.changes import Change, combine, expandable_segments
from oomcheck.analysis.remedies.trial import Trials
from oomcheck.analysis.replay.step_peak import peak_phase
from oomcheck.analysis.search.limits import largest_batch
from oomcheck.analysis.workload import safe_room
from oomcheck.command.words import command_text, filled
from oomcheck.errors import InputError, TraceError
from oomcheck.result import Remedy
from oomcheck.trace.labels import Phase
from oomcheck.workloads.command.causes import STATE
from oomcheck.workloads.command.knobs.knob import Knob, Value
from oomcheck.workloads.command.knobs.panel import Turns
from oomcheck.workloads.command.levers import TRIES, Levers, Switch, switches
from oomcheck.workloads.command.search import BatchKnob, scaled
from oomcheck.workloads.command.workload import CommandCase, CommandWorkload

_WORTH_TRYING = 0.1
"""The least share of the peak that a change must bear on."""
_LOWER = 0.98
"""A change works if it leaves no more than this share of the peak."""
_OWN_VARIABLE = re.compile(rf"\b{VARIABLES[0]}=\S*\s*")


@dataclass(frozen=True)
class Attempt:
    """The job after some changes."""

    case: CommandCase
    changes: tuple[Change, ...] = ()
    """The changes so far. Their keys leave out those of the knobs, which come from `turns`."""
    turns: Turns = field(default_factory=dict)

    @property
    def job(self) -> CommandWorkload:
        return self.case.workload

    @property
    def parts(self) -> dict[str, int]:
        return worst_step(self.case).breakdown()

    @property
    def peak_phase(self) -> Phase:
        assert self.case.reported.peak
        return peak_phase(self.case.reported.peak[1])


Lever = Callable[[Attempt], Attempt | None]
"""Gives the job with one more change: the mildest that fits, or else the strongest that works."""


class Cures:
    def __init__(self, trials: Trials[CommandWorkload], case: CommandCase, levers: Levers, batch: BatchKnob) -> None:
        self._trials, self._start, self._levers, self._batch = trials, Attempt(case), levers, batch

    def __iter__(self) -> Iterator[Remedy]:
        """Yields the remedies, the least harmful first.

        Those that keep the training the same come first, alone or together; then those that change it; then more cards.
        """
        start, is_cured = self._start, False
        combined = start
        for lever, keeps_training in self._in_order():
            if is_cured and not keeps_training:
                break
            alone = lever(start)
            if alone and alone.case.survives():
                is_cured |= keeps_training
                yield self.remedy(alone)
            elif not is_cured and (further := alone if combined is start else lever(combined)):
                combined = further
                if fitting := combined if combined.case.survives() else self._expandable_segments(combined):
                    is_cured = True
                    yield self.remedy(fitting)
        if more := self._more_cards(start):
            yield self.remedy(more)

    def _in_order(self) -> Iterator[tuple[Lever, bool]]:
        """Each lever and whether it keeps the training the same, the least harmful first."""
        in_evaluation = self._start.peak_phase is Phase.EVALUATION
        found = list(switches(self._start.job, fails_in_evaluation=in_evaluation))
        yield from ((each, True) for each in (self._evaluation_batch, self._micro_batch, self._expandable_segments))
        yield from ((self._switching(each), True) for each in found if each.keeps_training)
        yield self._smaller_batch, False
        yield from ((self._switching(each), False) for each in found if not each.keeps_training)
        yield self._shorter, False

    def remedy(self, attempt: Attempt) -> Remedy:
        """The remedy, with its command, for an attempt that fits."""
        change, own, job = self._as_one(attempt.changes, attempt.turns), self._start.job, attempt.job
        # The last update of each epoch may be short of batches, and so come or go.
        is_same = self._effective_batch(job) == self._effective_batch(own) and abs(
            job.loop.updates - own.loop.updates
        ) <= (own.epochs or 1)
        cure = self._trials.confirm(change._replace(keeps_training=change.keeps_training and is_same), attempt.case)
        assert cure
        return with_command(cure.remedy, job)

    def _effective_batch(self, job: CommandWorkload) -> int:
        return self._batch.size_of(job) * job.loop.accumulation * job.script.ranks

    def _as_one(self, changes: Iterable[Change], turns: Turns) -> Change:
        """The changes as one, with the config's keys that turn these knobs."""
        change = combine(*changes)
        keys = self._levers.panel.keys_for(turns)
        if keys and not self._start.job.settings.command_takes_batch_size and self._start.job.settings.given_batch_size:
            keys["batch_size"] = None  # it would resize the trace of the changed command
        return change._replace(set={**keys, **change.set})

    def _try(self, before: Attempt, change: Change, turns: Turns) -> Attempt | None:
        """The job with one more change, or None if it cannot be run so, or if the change brings a doubt."""
        changes, turns = (*before.changes, change), {**before.turns, **turns}
        try:
            case = self._trials.changed(self._as_one(changes, turns))
            if case is None or (case.survives() and case.doubts and not self._start.case.doubts):
                return None
            return Attempt(case, changes, turns)
        except (InputError, TraceError):
            return None

    def _sizes(self, before: Attempt, own: int, allowed: Iterable[int], most: int | None = None) -> list[int]:
        """A few of the allowed sizes below `own`: from the largest that may fit, down to the smallest."""
        if most is None:
            parts = before.parts
            fixed, room = sum(parts[each] for each in STATE), before.job.usable(safe_room(before.case.gpu))
            most = own * max(room - fixed, 0) // max(sum(parts.values()) - fixed, 1)
        sizes = sorted((size for size in allowed if size < own), reverse=True)
        return list(dict.fromkeys([*[size for size in sizes if size <= most][: TRIES - 1], *sizes[-1:]]))

    def _mildest(self, sizes: Iterable[int], attempt_at: Callable[[int], Attempt | None]) -> Attempt | None:
        """The attempt at the first size that fits, or else the last that could be made."""
        latest = None
        for size in sizes:
            if (attempt := attempt_at(size)) is None or attempt.case.survives():
                return attempt or latest
            latest = attempt
        return latest

    def _batch_sizes(self, before: Attempt, allowed: Iterable[int]) -> list[int]:
        job = before.job
        return self._sizes(
            before,
            self._batch.size_of(job),
            allowed,
            largest_batch(before.case.instead(job.resizable())) if job.is_resizable else None,
        )

    def _at_batch_size(self, before: Attempt, action: str, size: int, more: Turns, *, keeps: bool) -> Attempt | None:
        """The job at this batch size, with `more` knobs turned, by the first way that really gives that size."""
        for keys, turns in self._batch.ways_to(size):
            where = _places({**turns, **more})
            attempt = self._try(before, Change(action + where, keys, keeps_training=keeps), {**turns, **more})
            if attempt and self._batch.confirms(turns, attempt.job, size):
                return attempt
        return None

    def _micro_batch(self, before: Attempt) -> Attempt | None:
        """Tries smaller batches with more accumulation, which keeps the effective batch.

        The script may work the accumulation out by itself, from a total that it is given.
        """
        job = before.job
        whole, steps = self._batch.size_of(job) * job.loop.accumulation, job.loop.accumulation
        knobs: list[Knob | None] = [*self._levers.accumulation()]
        if steps > 1:
            knobs.append(None)

        def attempt_at(size: int) -> Attempt | None:
            while knobs:
                more = {knobs[0]: scaled(knobs[0], steps, whole // size)} if knobs[0] else {}
                action = f"accumulate {whole // size:,} batches of {size:,}"
                attempt = self._at_batch_size(before, action, size, more, keeps=True)
                if attempt and self._effective_batch(attempt.job) == self._effective_batch(job):
                    return attempt
                del knobs[0]
            return None

        if not knobs or before.peak_phase in (Phase.SAVE, Phase.LOAD, Phase.SETUP):
            return None
        attempt = self._mildest(self._batch_sizes(before, _divisors(whole)), attempt_at)
        return _if_it_helps(attempt, before)

    def _smaller_batch(self, before: Attempt) -> Attempt | None:
        def attempt_at(size: int) -> Attempt | None:
            return self._at_batch_size(before, f"use batch size {size:,}", size, {}, keeps=False)

        attempt = self._mildest(self._batch_sizes(before, range(1, self._batch.size_of(before.job))), attempt_at)
        return _if_it_helps(attempt, before)

    def _evaluation_batch(self, before: Attempt) -> Attempt | None:
        own = _evaluation_batch(before.job)
        if before.peak_phase is not Phase.EVALUATION or own < 2:
            return None
        knobs = self._levers.evaluation_batch(own)

        def attempt_at(size: int) -> Attempt | None:
            while knobs:
                turns = {knobs[0]: scaled(knobs[0], own, size)}
                attempt = self._try(before, Change(f"evaluate with batch size {size:,}{_places(turns)}", {}), turns)
                if attempt and _evaluation_batch(attempt.job) < own and attempt.job.batch_size == before.job.batch_size:
                    return attempt
                del knobs[0]
            return None

        return self._mildest(self._sizes(before, own, _halvings(own, 1)), attempt_at)

    def _expandable_segments(self, before: Attempt) -> Attempt | None:
        """The job with expandable segments, but only if it then fits, since they lower no peak."""
        change = None if before.job.own_allocator is not None else expandable_segments(before.case)
        attempt = change and self._try(before, change, {})
        return attempt if attempt and attempt.case.survives() else None

    def _switching(self, switch: Switch) -> Lever:
        """The lever that tries a switch's knobs until one lowers the peak."""

        def lever(before: Attempt) -> Attempt | None:
            parts = before.parts
            if sum(parts[each] for each in switch.bears_on) < _WORTH_TRYING * sum(parts.values()):
                return None
            for knob, value in self._levers.turns_for(switch):
                change = Change(switch.action + _places({knob: value}), {}, keeps_training=switch.keeps_training)
                if (attempt := self._try(before, change, {knob: value})) and _is_lower(attempt, before):
                    return attempt
            return None

        return lever

    def _shorter(self, before: Attempt) -> Attempt | None:
        for knob in self._levers.length():
            assert isinstance(knob.value, int)

            def attempt_at(length: int, knob: Knob = knob) -> Attempt | None:
                change = Change(f"cut the length to {length:,}{_places({knob: length})}", {}, keeps_training=False)
                attempt = self._try(before, change, {knob: length})
                return attempt if attempt and _is_lower(attempt, before) else None

            if attempt := self._mildest(
                self._sizes(before, knob.value, _halvings(knob.value, knob.value // 8)), attempt_at
            ):
                return attempt
        return None

    def _more_cards(self, before: Attempt) -> Attempt | None:
        """The job on the fewest cards of its kind that are enough, doubling for as long as that lowers the peak."""
        job, latest = before.job, before
        knobs, count = self._levers.ranks(), job.settings.gpu.count
        if job.script.ranks == 1 or not (knobs or count):
            return None
        for factor in (2 << power for power in range(TRIES)):
            turns: Turns = dict.fromkeys(knobs, job.script.ranks * factor)
            keys = {"gpu.count": (count or job.script.ranks) * factor}
            attempt = self._try(before, Change(f"use {job.script.ranks * factor} of these cards", keys), turns)
            if not (attempt and attempt.job.script.ranks > job.script.ranks and _is_lower(attempt, latest)):
                return None
            if (latest := attempt).case.survives():
                return attempt
        return None


def with_command(remedy: Remedy, job: CommandWorkload) -> Remedy:
    """Adds the line to paste. There is none if the change only resizes the trace."""
    settings = job.settings
    assert settings.command is not None
    if remedy.set.get("batch_size") and not settings.command_takes_batch_size:
        return remedy
    text = filled(command_text(settings.command), settings.given_batch_size)
    if allocator := remedy.set.get("gpu.allocator"):
        is_one_program = settings.parsed_command().words[:2] != ["bash", "-c"] or text.startswith("bash ")
        text = _OWN_VARIABLE.sub("", text)
        assignment = f"{VARIABLES[0]}={allocator}"
        if is_one_program:
            text = f"{command_text([assignment])} {text}"
        else:
            text = command_text([assignment, "bash", "-c", text])
    return replace(remedy, command=text, patch=settings.patch)


def _evaluation_batch(job: CommandWorkload) -> int:
    return max((loader.batch_size for loader in job.loop.loaders if loader.role == "evaluation"), default=0)


def _is_lower(attempt: Attempt, before: Attempt) -> bool:
    return attempt.job.estimate() < _LOWER * before.job.estimate()


def _if_it_helps(attempt: Attempt | None, before: Attempt) -> Attempt | None:
    return attempt if attempt and (attempt.case.survives() or _is_lower(attempt, before)) else None


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _halvings(number: int, least: int) -> list[int]:
    return [number >> power for power in range(1, number.bit_length()) if number >> power >= least]


def _places(turns: Mapping[Knob, Value]) -> str:
    """Names the files that are changed. The command shows its own changes."""
    files = dict.fromkeys(knob.file for knob in turns if knob.file)
    return f", in {' and '.join(files)}" if files else ""
