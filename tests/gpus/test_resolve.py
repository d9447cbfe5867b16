"""The catalogue, and the `gpu` section of a config."""

import pytest

from oomcheck.config.settings import DistributedSettings, GpuSettings
from oomcheck.errors import InputError
from oomcheck.gpus import catalogue, resolve_gpu

MIB, GIB = 1 << 20, 1 << 30


def test_each_card_offers_a_little_less_than_its_label():
    cards = catalogue()
    assert len({card.key for card in cards}) == len(cards)
    for card in cards:
        assert 0.9 * card.label_gb * GIB < card.capacity_bytes <= card.label_gb * GIB, card.key


def test_a_borrowed_overhead_is_no_less_than_any_measured_on_the_same_generation():
    cards = catalogue()
    for card in (card for card in cards if not card.overhead_measured):
        peers = [peer for peer in cards if peer.overhead_measured and peer.capability[0] == card.capability[0]]
        assert card.overhead_bytes >= max((peer.overhead_bytes for peer in peers), default=1), card.key


def test_defaults_come_from_the_catalogue():
    gpu = resolve_gpu(GpuSettings(name="t4"))
    assert (gpu.capacity_bytes, gpu.overhead_bytes) == (14912 * MIB, 135 * MIB)
    assert (gpu.capability, gpu.multiprocessors, gpu.margin_bytes) == ((7, 5), 40, int(0.05 * 14912 * MIB))
    assert "135 MiB" in gpu.assumptions[0]


def test_a_borrowed_overhead_is_stated():
    assert "borrowed from" in resolve_gpu(GpuSettings(name="rtx-3080")).assumptions[0]


def test_settings_replace_the_catalogue():
    gpu = resolve_gpu(GpuSettings(name="t4", memory=8 * GIB, overhead=0, margin=float(GIB)))
    assert (gpu.capacity_bytes, gpu.overhead_bytes, gpu.margin_bytes, gpu.assumptions) == (8 * GIB, 0, GIB, ())


@pytest.mark.parametrize(
    ("world_size", "overhead", "expected"), [(1, None, 749 * MIB), (8, None, (749 + 1536) * MIB), (8, GIB, GIB)]
)
def test_nccl_is_added_for_several_cards_unless_the_overhead_is_given(world_size, overhead, expected):
    distributed = DistributedSettings(strategy="ddp", world_size=world_size)
    assert resolve_gpu(GpuSettings(name="h100", overhead=overhead), distributed).overhead_bytes == expected


@pytest.mark.parametrize("key", ["overhead", "margin"])
def test_a_setting_that_takes_the_whole_card_is_refused(key):
    with pytest.raises(InputError) as refusal:
        resolve_gpu(GpuSettings(name="t4", **{key: 16 * GIB}))
    assert refusal.value.key == f"gpu.{key}"
