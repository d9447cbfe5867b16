"""Passing over the items of an iterator."""

import itertools

from oomcheck.run.batches.drawing import Drawn, skip_together
from oomcheck.run.batches.records import Measures


def drawn(sizes):
    items = Drawn(iter(sizes), lambda size: Measures({"size": size}), seconds=60)
    next(items)
    return items


def test_a_later_pass_draws_as_far_as_the_last_record_and_no_further():
    sizes = [1] * 50 + [9] + [1] * 1000
    first = drawn(sizes)
    assert (skip_together([(first, 1)], 500, 1, keeps_last=False), next(first)) == (49, 9)

    count = itertools.count()
    later = drawn(size for size, _ in zip(sizes, count, strict=False))
    later.worth_drawing = first.latest_record
    assert (skip_together([(later, 1)], 500, 1, keeps_last=False), next(later)) == (49, 9)
    assert skip_together([(later, 1)], 500, 1, keeps_last=False) == 500
    assert later.is_too_slow and next(count) < 55
