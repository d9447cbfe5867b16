"""Rewritten source does what it did, and its counters can be moved on."""

import builtins
from types import SimpleNamespace

import pytest

from oomcheck.meta.state import slot
from oomcheck.tracing import instrument
from oomcheck.tracing.counters import Counters, period_in_cycles, rates_of


class Listening(instrument.Listener):
    def __init__(self):
        self.counters = Counters()

    def read(self, operand, value):
        return self.counters.read(operand, value)


@pytest.fixture
def run(monkeypatch):
    """Runs `if TEST` for three steps, and gives the counters, their rates, and the function for further steps."""
    monkeypatch.setattr(builtins, "__oomcheck__", instrument._hooks, raising=False)
    monkeypatch.setattr(type(slot), "tracing", SimpleNamespace(part=lambda kind: kind()))
    listener = Listening()

    def three_steps(test, body="return True"):
        names, snapshots = {}, []
        exec(
            instrument.compile_source(f"def taken(step):\n    if {test}:\n        {body}\n".encode(), "loop.py"), names
        )
        for step in (1, 2, 3):
            names["taken"](step)
            snapshots.append(listener.counters.snapshot())
        return listener.counters, rates_of(snapshots), names["taken"]

    with instrument.heard_by(listener):
        yield three_steps


@pytest.mark.parametrize(
    ("test", "first"),
    [
        ("step % 16 == 0", 16),
        ("not step % 50", 50),
        ("0 == (step + 1) % 100", 99),
        ("(32 * step) % 4800 == 0", 150),
        ("step % 500 == 499", 499),
        ("step >= 1000", 1000),
        ("20 <= step < 30", 20),
        ("step in [700, 90]", 90),
        ("step / 400 >= 0.5", 200),
        ("100 - step == 0", 100),
    ],
)
def test_a_skip_lands_on_the_step_that_takes_the_branch(run, test, first):
    counters, rates, taken = run(test)
    cycles = round(counters.cycles_until_change(rates))
    assert 3 + cycles == first
    counters.advance(rates, cycles - 2)
    assert [bool(taken(4)), bool(taken(5))] == [False, True]


def test_a_variable_that_really_moved_is_not_moved_twice(run):
    counters, rates, taken = run("step == 100")
    counters.advance(rates, 95)
    assert [bool(taken(99)), bool(taken(100))] == [False, True]


def test_a_counter_that_starts_again_forgets_the_skip(run):
    counters, rates, taken = run("step >= 100")
    counters.advance(rates, 96)
    assert [bool(taken(4)), bool(taken(0))] == [True, False]


def test_a_period_is_counted_in_cycles(run):
    counters, rates, _ = run("(4 * step) % 100 == 0")
    assert [period_in_cycles(test, rates) for test in counters.tests.values()] == [25]


def test_a_branch_is_not_judged_by_the_name_of_what_it_calls(run):
    counters, _, _ = run("step % 10 == 0", "log_validation(step)")
    assert len(counters.tests) == 1
