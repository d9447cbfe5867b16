"""An iterator that is moved on gives what one that was drawn on gives."""

import itertools

import numpy as np
import pytest

from oomcheck.tracing.variables import iterators

MAKERS = [
    lambda: enumerate(itertools.repeat("x"), 5),
    lambda: itertools.islice(itertools.repeat("x"), 40),
    lambda: itertools.islice(itertools.repeat("x"), 3, 100, 4),
    lambda: itertools.count(-7, 3),
    lambda: itertools.repeat("x", 40),
    lambda: iter(range(40)),
    lambda: iter(np.arange(40)),
    lambda: iter(dict.fromkeys(range(40))),
    lambda: itertools.cycle(list(range(40))),
    lambda: reversed(list(range(40))),
]


@pytest.mark.parametrize("make", MAKERS)
def test_moving_equals_drawing(make):
    drawn, moved = make(), make()
    next(moved)
    list(itertools.islice(drawn, 11))
    iterators.move_to(moved, iterators.position(drawn))
    assert list(itertools.islice(moved, 50)) == list(itertools.islice(drawn, 50)) != []


def test_a_generator_shows_the_iterators_of_its_loops():
    def pairs(first, second):
        for each in first:
            for other in second:
                yield each, other

    generator = pairs(range(9), [1, 2, 3])
    next(generator)
    assert [iterators.position(each) for each in iterators.sources(generator)] == [8, 2]


@pytest.mark.parametrize(
    "sizes",
    [
        "itertools.cycle(listed)",
        "iter(dict(enumerate(listed)).values())",
        "(n for _, n in dict(enumerate(listed)).items())",
    ],
)
def test_a_jump_lands_on_the_one_large_item_that_the_script_draws_by_hand(check_script, sizes):
    code = f"""
        import itertools
        listed = [32] * 7777 + [5000] + [32] * 2222
        sizes = {sizes}
        for step in range(10_000):
            train(torch.zeros(next(sizes), 64))
    """
    result = check_script(code, rehearse=20)
    assert (result.worst_batch.batch_size, result.run.steps) == (5000, 10_000)
    assert result.loop.steps_rehearsed < 2000


def test_epochs_that_an_iterator_counts_are_jumped_as_those_of_a_range_are(check_script):
    code = """
        class Epochs:
            current = 0
            def __iter__(self):
                return self
            def __next__(self):
                if self.current == 5000:
                    raise StopIteration
                self.current += 1
                return self.current

        for epoch in {epochs}:
            for x in torch.zeros(3, 32, 64):
                train(x)
    """
    own, plain = (check_script(code.format(epochs=each), rehearse=20) for each in ("Epochs()", "range(1, 5001)"))
    assert own.run.steps == plain.run.steps == 15_000
    assert own.loop.steps_rehearsed < 1.1 * plain.loop.steps_rehearsed
