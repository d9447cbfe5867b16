"""Generated scripts get the same answer with jumps, with hollow calls, and with every step traced."""

import dataclasses

import pytest
from checking import answered

from tools.generated import recipe
from tools.generated.compare import FAILURES, check_each_way, findings
from tools.generated.source import source_of

SEEDS = [*range(24), 48, 2082, 3089, 20016, 20294, 30010, 31039, 40036, 60134, 90086, 92132, 93065, 93106, 94066]
"""The later ones have a scheduler that counts the steps, queues, an outer `while` loop and a stream of no length."""


@pytest.mark.parametrize("seed", SEEDS)
def test_no_shortcut_understates_or_miscounts_a_run(seed, tmp_path):
    drawn = recipe.draw(seed)
    found = findings(drawn, check_each_way(drawn, tmp_path, answered))
    assert [str(each) for each in found if each.kind in FAILURES] == [], source_of(drawn)


def test_the_seeds_make_every_choice():
    drawn = [recipe.draw(seed) for seed in SEEDS]
    assert {each.loop for each in drawn} == set(recipe.LOOPS)
    assert {each.scope for each in drawn} == set(recipe.SCOPES)
    assert {each.counter for each in drawn} == set(recipe.COUNTERS)
    assert {each.schedule for each in drawn} == set(recipe.SCHEDULES)
    assert {each.loader for each in drawn} == set(recipe.LOADERS)
    assert {each.pile for each in drawn} == set(recipe.PILES)
    assert {name for each in drawn for name in each.techniques} == set(recipe.TECHNIQUES)


def test_a_wrong_figure_is_found(check_script):
    drawn = dataclasses.replace(recipe.draw(0), loop="enumerate", loader="fixed", epochs=2, batches=50)
    true = check_script("for (x,) in loader: train(x)")

    def kinds(share=1.0, **changes):
        wrong = dataclasses.replace(true, peak_allocated_bytes=int(share * true.peak_allocated_bytes), **changes)
        return [each.kind for each in findings(drawn, {"traced": true, "jumps": wrong})]

    assert kinds() == []
    assert kinds(0.98) == ["under"]
    assert kinds(0.98, doubts=["a doubt"]) == ["doubt"]
    assert kinds(1.06) == ["over"]
    assert kinds(run=dataclasses.replace(true.run, steps=99, epochs=2)) == ["steps", "epochs"]
