"""The catalogue, and the `gpu` section of a config."""

import pytest

from oomcheck.config.settings import DistributedSettings, GpuSettings
from oomcheck.errors import InputError
from oomcheck.gpus import OtherRanks, catalogue, other_ranks_of, resolve_gpu

MIB, GIB = 1 << 20, 1 << 30


def test_each_card_offers_a_little_less_than_its_label():
    cards = catalogue()
    assert len({card.key for card in cards}) == len(cards)
    for card in cards:
        assert 0.9 * card.label_gb * GIB < card.capacity_bytes <= card.label_gb * GIB, card.key


@pytest.mark.parametrize(
    ("name", "mib", "basis"),
    [
        ("rtx-3070", 196, "estimated from its multiprocessors"),
        ("gtx-1080", 108, "estimated from its multiprocessors"),
        ("rtx-pro-6000", 679, "estimated from its multiprocessors"),
        ("v100s", 387, "borrowed from v100"),
        ("a30", 543, "borrowed from a100"),
        ("h20", 749, "borrowed from h100"),
        ("b300", 740, "borrowed from b200"),
    ],
)
def test_the_context_of_an_unmeasured_card(name, mib, basis):
    gpu = resolve_gpu(GpuSettings(name=name))
    assert gpu.overhead_bytes == mib * MIB
    assert basis in gpu.guesses[0].what


def test_defaults_come_from_the_catalogue():
    gpu = resolve_gpu(GpuSettings(name="t4"))
    assert (gpu.capacity_bytes, gpu.overhead_bytes) == (14912 * MIB, 135 * MIB)
    assert (gpu.capability, gpu.multiprocessors, gpu.margin_bytes) == ((7, 5), 40, int(0.05 * 14912 * MIB))
    assert "135 MiB" in gpu.guesses[0].what


def test_settings_replace_the_catalogue():
    gpu = resolve_gpu(GpuSettings(name="t4", memory=8 * GIB, overhead=0, margin=float(GIB)))
    assert (gpu.capacity_bytes, gpu.overhead_bytes, gpu.margin_bytes, gpu.guesses) == (8 * GIB, 0, GIB, ())


@pytest.mark.parametrize(
    ("name", "low", "high"), [("t4", 128, 512), ("l40s", 128, 512), ("a100-80gb", 600, 1536), ("b200", 700, 3584)]
)
@pytest.mark.parametrize("groups", [1, 3])
def test_nccl_has_a_low_and_a_high_end_by_kind_of_card(name, low, high, groups):
    alone, gpu = (resolve_gpu(GpuSettings(name=name), OtherRanks(count)) for count in (0, groups))
    assert gpu.overhead_bytes - alone.overhead_bytes == groups * low * MIB
    assert gpu.uncertain_bytes == groups * (high - low) * MIB


@pytest.mark.parametrize(
    ("keys", "communicators"),
    [
        ({"strategy": "ddp", "world_size": 1}, 0),
        ({"strategy": "ddp", "world_size": 8}, 1),
        ({"strategy": "zero3", "world_size": 8}, 2),
        ({"strategy": "fsdp", "world_size": 8, "tensor_parallel": 8}, 1),
        ({"strategy": "fsdp", "world_size": 8, "replicas": 2}, 2),
        ({"strategy": "fsdp", "world_size": 8, "replicas": 2, "tensor_parallel": 2}, 3),
    ],
)
def test_a_config_has_a_communicator_for_each_dimension_of_its_mesh(keys, communicators):
    assert other_ranks_of(DistributedSettings(**keys)).communicators == communicators


def test_a_given_overhead_replaces_nccl_but_not_what_other_ranks_hold():
    gpu = resolve_gpu(GpuSettings(name="h100", overhead=GIB), OtherRanks(2, guests=3, guest_bytes=3 * GIB))
    assert (gpu.overhead_bytes, gpu.uncertain_bytes) == (4 * GIB + 3 * 749 * MIB, 0)


@pytest.mark.parametrize(
    ("keys", "mib"),
    [
        ({"name": "rtx-3060"}, 700),
        ({"name": "rtx-4060-laptop"}, 700),
        ({"name": "rtx-3060", "display": False}, 0),
        ({"name": "rtx-3060", "overhead": GIB}, 0),
        ({"name": "rtx-4000-ada"}, 0),
        ({"name": "rtx-4000-ada", "display": True}, 700),
    ],
)
def test_room_is_kept_for_a_display_where_one_is_likely(keys, mib):
    assert resolve_gpu(GpuSettings(**keys)).uncertain_bytes == mib * MIB


@pytest.mark.parametrize("key", ["overhead", "margin"])
def test_a_setting_that_takes_the_whole_card_is_refused(key):
    with pytest.raises(InputError) as refusal:
        resolve_gpu(GpuSettings(name="t4", **{key: 16 * GIB}))
    assert refusal.value.key == f"gpu.{key}"


def test_every_card_names_a_source():
    assert [card.key for card in catalogue() if not card.source] == []


@pytest.mark.parametrize(("name", "seen"), [("rtx-a4000", 14993), ("rtx-a5000", 22721), ("rtx-a6000", 45490)])
def test_a_workstation_card_is_sure_of_no_more_than_was_seen_with_ecc(name, seen):
    gpu = resolve_gpu(GpuSettings(name=name))
    assert gpu.capacity_bytes - gpu.uncertain_bytes == gpu.least_capacity_bytes <= seen * MIB
    assert "ECC on" in gpu.guesses[-1].what


def test_without_ecc_a_48_gb_card_has_what_public_messages_show():
    assert 47.4 * GIB <= resolve_gpu(GpuSettings(name="rtx-a6000")).capacity_bytes <= 47.5 * GIB


def test_a_name_of_two_sizes_says_which_was_taken():
    assert "rtx-5060-ti-16gb" in resolve_gpu(GpuSettings(name="NVIDIA GeForce RTX 5060 Ti")).guesses[-1].what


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
