"""Finding a card by the name that someone wrote."""

import pytest

from oomcheck.errors import InputError
from oomcheck.gpus import catalogue, find_card


def test_every_card_is_found_by_its_key_its_name_and_its_aliases():
    for card in catalogue():
        for name in (card.key, card.name, *card.aliases):
            assert find_card(name).key == card.key


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("A100 80GB", "a100-80gb"),
        ("a100_80g", "a100-80gb"),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("NVIDIA A100-PCIE-40GB", "a100-40gb-pcie"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("H100 PCIe", "h100-pcie"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("rtx4090", "rtx-4090"),
        ("3090", "rtx-3090"),
        ("1080ti", "gtx-1080-ti"),
        ("4070 Ti Super", "rtx-4070-ti-super"),
        ("Tesla T4", "t4"),
        ("A10", "a10"),
        ("A10G", "a10g"),
        ("a6000", "rtx-a6000"),
    ],
)
def test_names_as_people_and_drivers_write_them(name, key):
    assert find_card(name).key == key


@pytest.mark.parametrize(
    ("name", "candidates"),
    [
        ("A100", ["a100-40gb", "a100-80gb"]),
        ("V100", ["v100-16gb", "v100-32gb"]),
        ("RTX 4060 Ti", ["rtx-4060-ti-8gb", "rtx-4060-ti-16gb"]),
    ],
)
def test_an_ambiguous_name_is_refused_with_the_candidates(name, candidates):
    with pytest.raises(InputError, match="more than one card") as refusal:
        find_card(name)
    assert all(key in refusal.value.remedy for key in candidates)


@pytest.mark.parametrize(
    "name", ["RTX 4090 Laptop GPU", "RTX 3060 8GB", "A100 20GB", "NVIDIA A100-SXM4-80GB MIG 1g.10gb", "T400", "L40", ""]
)
def test_a_different_card_is_never_taken_for_a_listed_one(name):
    with pytest.raises(InputError, match="has no card") as refusal:
        find_card(name)
    assert refusal.value.key == "gpu.name"


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(InputError) as refusal:
        find_card("rtx-4009")
    assert "rtx-4090" in refusal.value.remedy
