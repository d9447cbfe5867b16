"""An iterator that is moved on gives what one that was drawn on gives."""

import itertools

import numpy as np
import pytest

from oomcheck.run.jumps import iterators

MAKERS = [
    lambda: enumerate(itertools.repeat("x"), 5),
    lambda: itertools.islice(itertools.repeat("x"), 40),
    lambda: itertools.islice(itertools.repeat("x"), 3, 100, 4),
    lambda: itertools.count(-7, 3),
    lambda: itertools.repeat("x", 40),
    lambda: iter(range(40)),
    lambda: iter(np.arange(40)),
    lambda: iter(dict.fromkeys(range(40))),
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
