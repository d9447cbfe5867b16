"""The steps of a run that may not be skipped, because a trace's schedule changes there or meets its heaviest batch."""

from collections.abc import Iterable, Sequence

import numpy as np

from oomcheck.trace.format import Trace
from oomcheck.trace.schedule import When

_HEAVIEST = 3
_FIRST_UPDATES = 4


def rare_times(traces: Iterable[Trace]) -> set[When]:
    return {step.when for trace in traces for step in trace.schedule if step.when.every > 1}


def _holding(when: When, times: np.ndarray) -> np.ndarray:
    return np.asarray((times >= when.start) & ((times - when.start) % when.every == 0))


def key_steps(traces: Sequence[Trace], times: np.ndarray, updates: np.ndarray) -> np.ndarray:
    """The steps around each update at which a schedule changes. `times` holds the updates done before each step."""
    wanted = np.array([time for trace in traces for time in (*trace.key_updates, *trace.leaky_updates)])
    within = np.isin(times, np.append(wanted, wanted + 1))
    if any(trace.accumulation for trace in traces):
        return np.flatnonzero(within)
    ends = np.flatnonzero(within & updates)
    return np.concatenate([ends - 1, ends, ends + 1])


def heaviest_late_steps(
    traces: Sequence[Trace], times: np.ndarray, peaks: np.ndarray, rooms: Sequence[int]
) -> list[int]:
    """For each rare or late program, the heaviest steps that run it, and the first that may not fit."""
    late = {When(start) for trace in traces if (start := trace.usual_update()) >= _FIRST_UPDATES}
    chosen: list[int] = []
    for when in late | rare_times(traces):
        steps = np.flatnonzero(_holding(when, times))
        chosen += steps[np.argsort(-peaks[steps], kind="stable")[:_HEAVIEST]].tolist()
        chosen += [step for room in rooms for step in steps[peaks[steps] > room][:_HEAVIEST].tolist()]
    return chosen


def with_whole_episodes(traces: Sequence[Trace], times: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """A rare update comes with those on both sides, since one frees what the other leaves."""
    whens = rare_times(traces)
    if not whens:
        return chosen
    met = np.unique(times[chosen])
    met = met[np.any([_holding(when, met) for when in whens], axis=0)]
    return np.union1d(chosen, np.flatnonzero(np.isin(times, np.concatenate([met - 1, met, met + 1]))))
