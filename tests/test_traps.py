"""One trap or two of each kind, held to its peak on the mock GPU. `tools/traps` has the rest."""

import pytest
from checking import assumes, checked

from tools.traps import check
from tools.traps.base import every_trap
from tools.traps.scripts import script_config

CHOSEN = """
    IndexIntoSizes MiddleOfAChain TorchMultinomial StateOfEveryHead WaitsForAnotherDraw
    FloatOfATensor TwoTestsOnALine BehindALighterSide LoopUntilSmall CountOfPadding BoxesUnbounded BoxesBounded
    LoggedAccuracy CaughtJson OwnErrorIsNoDoubt JoinedThread ScriptedModule CycleThroughAnError CycleThatIsCollected
    SlicedList EmptiedPile DequeUnderAccumulation TableFromSetUp
    RareStepMeetsLongBatch
    RareHeadWithState TwoPeriodsAtOnce AfterTheRunsEnd CounterInABuffer CounterThatRestarts Curriculum
"""
AS_SCRIPTS = """
    IndexIntoSizes StateOfEveryHead RunningMean BehindALighterSide LoopUntilSmall RoundsFromAFloat BoxesUnbounded
    CountOfPadding CaughtJson JoinedThread ScriptedModule CycleThroughAnError
    ListWithPop EmptiedPile RingOfSlots DequeUnderAccumulation TableFromSetUp TableInEvaluation
    TwoPeriodsAtOnce AfterTheRunsEnd CounterInABuffer GlobalCounter CounterThatRestarts DecayingTemperature
"""


def result_of(name, folder, overrides=None):
    return checked(every_trap()[name].config(folder), overrides)


@pytest.mark.parametrize("name", CHOSEN.split())
def test_a_trap_has_its_expected_outcome(name, tmp_path):
    assert check.outcome(result_of(name, tmp_path), check.answers()[name]) == every_trap()[name].expected


@pytest.mark.parametrize("name", AS_SCRIPTS.split())
def test_a_trap_holds_as_a_script(name, tmp_path):
    trap = every_trap()[name]
    found = check.outcome(checked(script_config(trap, tmp_path)), check.answers()[name])
    assert check.is_expected(found, trap, as_script=True), found


def test_every_trap_has_an_answer():
    assert every_trap().keys() == check.answers().keys()


@pytest.mark.parametrize(("name", "bound"), [("BoxesUnbounded", 20), ("LoopUntilSmall", 12)])
def test_the_key_that_a_doubt_names_settles_it(name, bound, tmp_path):
    line = result_of(name, tmp_path).doubts[0].split('"')[1]
    result = checked({**every_trap()[name].config(tmp_path), "bounds": {line: bound}})
    assert check.outcome(result, check.answers()[name]) == "close"


def test_a_late_change_fails_at_its_own_step_in_a_run_with_no_end(tmp_path):
    overrides = {"data": None, "dims.t": 2048, "gpu.memory": "200MiB", "gpu.overhead": "0MiB"}
    assert result_of("AfterTheRunsEnd", tmp_path, overrides).failure.step == 5001


def test_a_failure_that_the_job_catches_is_said_to_be_caught(tmp_path):
    result = result_of("CaughtJson", tmp_path, {"gpu.memory": "100MiB", "gpu.overhead": "0MiB"})
    assert result.verdict == "oom"
    assert assumes(result, "catches this failure")
