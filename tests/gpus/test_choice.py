"""The cards that are offered in place of a job's own."""

from itertools import pairwise

import pytest

from oomcheck.config.settings import GpuSettings
from oomcheck.gpus import cards_with_room, find_card, resolve_gpu, whole_cards

GIB = 1 << 30


def offered(need, own="a100-80gb", least_gain=0.0, **more):
    settings = GpuSettings(name=own, **more)
    return list(cards_with_room(need, resolve_gpu(settings), settings, least_gain=least_gain))


def room(gpu):
    return gpu.capacity_bytes - gpu.overhead_bytes - gpu.margin_bytes - gpu.uncertain_bytes


@pytest.mark.parametrize("need", [size * GIB // 2 for size in range(1, 180, 7)])
def test_the_first_is_the_smallest_with_room(need):
    cards = [resolve_gpu(GpuSettings(name=card.key)) for card in whole_cards() if card.capability >= (8, 0)]
    assert offered(need)[0].capacity_bytes == min(gpu.capacity_bytes for gpu in cards if room(gpu) >= need)


def test_an_a10_comes_before_the_larger_cards_that_are_sold_as_24_gb():
    assert offered(room(resolve_gpu(GpuSettings(name="a10"))))[0].key == "a10"


def test_no_slice_or_laptop_or_older_card_is_offered():
    cards = [find_card(gpu.key) for gpu in offered(1)]
    assert {card.kind for card in cards} == {"card"}
    assert min(card.capability for card in cards) >= (8, 0)
    assert offered(1, "t4")[0].capability == (7, 5)


def test_each_has_more_room_than_the_one_that_failed():
    rooms = [room(gpu) for gpu in offered(GIB, least_gain=0.1)]
    assert len(rooms) > 5
    assert all(later > 1.1 * earlier for earlier, later in pairwise(rooms))


def test_the_figures_of_a_described_card_stay_with_it():
    first = offered(70 * GIB, "mine", memory=200 * GIB, capability="9.0", multiprocessors=7)[0]
    assert (first.capacity_bytes, first.multiprocessors) == (find_card(first.key).capacity_bytes, 132)
