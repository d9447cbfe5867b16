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


def test_every_card_names_a_source():
    assert [card.key for card in catalogue() if not card.source] == []


@pytest.mark.parametrize(("name", "seen"), [("rtx-a4000", 14993), ("rtx-a5000", 22721), ("rtx-a6000", 45490)])
def test_a_workstation_card_has_no_more_than_was_seen_with_ecc(name, seen):
    gpu = resolve_gpu(GpuSettings(name=name))
    assert gpu.capacity_bytes <= seen * MIB
    assert "ECC on" in gpu.assumptions[-1]


def test_a_name_of_two_sizes_says_which_was_taken():
    assert "rtx-5060-ti-16gb" in resolve_gpu(GpuSettings(name="NVIDIA GeForce RTX 5060 Ti")).assumptions[-1]


@pytest.mark.parametrize("named", [{}, {"name": "Pear X9"}])
def test_a_card_given_wholly_in_the_config_needs_neither_the_catalogue_nor_cuda(named, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    gpu = resolve_gpu(GpuSettings(memory=20 * GIB, capability="9.0", multiprocessors=60, **named))
    assert (gpu.key, gpu.name) == ("custom", named.get("name", "configured card"))
    assert (gpu.capacity_bytes, gpu.capability, gpu.multiprocessors) == (20 * GIB, (9, 0), 60)
    assert gpu.overhead_bytes == 749 * MIB


def test_one_figure_of_a_listed_card_can_be_replaced():
    gpu = resolve_gpu(GpuSettings(name="t4", capability="8.6"))
    assert (gpu.capacity_bytes, gpu.capability, gpu.multiprocessors) == (14912 * MIB, (8, 6), 40)
