"""The replay in C gives the answers of the one in Python."""

import os
import random
from collections import Counter

import pytest
from analysis.toy import KIB, MIB, check, config, lengths

from oomcheck.allocator import CachingAllocator, parse_settings
from oomcheck.analysis.replay import native
from oomcheck.analysis.replay.live_tensors import LiveTensors
from oomcheck.analysis.replay.native.playback import played_back
from oomcheck.analysis.replay.prepared_trace import PreparedTrace
from oomcheck.analysis.replay.sequence import RunPosition, RunStep, Stage, replay
from oomcheck.analysis.replay.size_slots import Scratch
from oomcheck.analysis.replay.step_peak import StepPeak
from oomcheck.trace.format import Action, Allocation, Certainty, Program, Survivor, Trace

# `make test` sets the variable, so that an extension which compiles but does not import fails there.
REQUIRED = bool(os.environ.get("OOMCHECK_REQUIRE_NATIVE"))
pytestmark = pytest.mark.skipif(not (native.BUILT or REQUIRED), reason="installed without a compiler")
ALLOCATORS = ["", "expandable_segments:True"]


def test_the_extension_imports():
    assert native.BUILT, "run `make native`"


def random_script(rng):
    """Most of it is elastic, so that the replay goes on after the card has been full."""
    sizes = [0, *(int(2 ** rng.uniform(4, 21)) for _ in range(30))]
    nodes = [("symbol", "batch"), *(("const", size) for size in sizes), *(("mul", 0, at + 1) for at in range(31))]
    tensors, events, live, names = [], [], [], list("abcdefgh")
    for _ in range(150):
        draw = rng.random()
        if draw < 0.47:
            certainty = Certainty.ELASTIC if rng.random() < 0.98 else Certainty.EXACT
            stream = int(rng.random() < 0.1)
            live.append(len(tensors))
            events.append((Action.ALLOCATE, len(tensors)))
            tensors.append(Allocation(rng.randrange(32, 63), "other", "forward", "", "", "", (), "", stream, certainty))
        elif draw < 0.92 and live:
            events.append((Action.FREE, live.pop(rng.randrange(len(live)))))
        elif draw < 0.995:
            events.append((Action.FREE_EARLIER, rng.randrange(len(names))))
        else:
            events.append((Action.EMPTY_CACHE, 0))
    program = Program(tensors, events, names, [Survivor(at, rng.choice(names), rng.random() < 0.5) for at in live])
    traced = PreparedTrace(Trace(nodes, [], {"batch": 1}, [], [program], [], [], [], [], 0, 0, [], {}))
    return traced.prepared(program)


@pytest.mark.parametrize("text", ALLOCATORS)
@pytest.mark.parametrize("seed", range(40))
def test_random_steps_have_the_same_peaks_and_the_same_failure(seed, text):
    rng = random.Random(seed)
    programs = [random_script(rng) for _ in range(3)]
    shapes = [{"batch": rng.randint(1, 60)} for _ in range(60)]
    steps = [
        RunStep(rng.choice(programs), shape, RunPosition(rng.choice([Stage.TRAINING, Stage.EVALUATION]), shape, 0, at))
        for at, shape in enumerate(shapes)
    ]
    capacity, scratch = rng.randint(100, 900) * MIB, Scratch(rng.choice([1, 0.7]))
    allocator = CachingAllocator(capacity, parse_settings(text, rng.choice([None, 0.8])), capacity + 50 * MIB)
    outcomes = native.NativeReplay().outcomes(steps, allocator, scratch, lambda *_: None, with_blocks=True)
    found = played_back(steps, outcomes, allocator, scratch)
    assert told(found) == told(replay(steps, LiveTensors(allocator, capacity), scratch))


def told(replayed):
    stop, peak = replayed.stop, replayed.peak
    alive = peak and Counter((held.bytes, held.tensor) for held in StepPeak(replayed.memory, peak[1]).alive)
    return replayed.points, alive, stop and (stop.where, stop.record.failed, vars(stop.error))


@pytest.mark.parametrize("text", [*ALLOCATORS, "max_split_size_mb:32"])
@pytest.mark.parametrize("batch_size", [8, 40])
def test_a_check_is_the_same_without_it(tmp_path, monkeypatch, text, batch_size):
    rng = random.Random(0)
    data = lengths(tmp_path, [int(rng.lognormvariate(3.5, 0.6)) + 1 for _ in range(300)])
    more = {"gpu.allocator": text, "batch_size": batch_size, "evaluation.keep_outputs": True}
    job = config({**data, **more}, output=4 * KIB)
    with_it = check(job, search=True, remedies=True)
    monkeypatch.setattr(native, "BUILT", False)
    assert check(job, search=True, remedies=True) == with_it
