"""Finding a card by the name that someone wrote."""

import pytest

from oomcheck.errors import InputError
from oomcheck.gpus import catalogue, find_card


def test_every_card_is_found_by_its_key_its_name_and_its_aliases():
    for card in catalogue():
        assert find_card(card.key) == find_card(card.name) == card
        for name in card.aliases:
            namesakes = [other for other in catalogue() if name in other.aliases]
            assert find_card(name) == min(namesakes, key=lambda other: other.capacity_bytes)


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
        ("2060", "rtx-2060"),
        ("4090d", "rtx-4090-d"),
        ("RTX 4090 Mobile", "rtx-4090-laptop"),
        ("A100 MIG 3g.20gb", "a100-40gb-mig-3g.20gb"),
        ("a100-80gb 1c.3g.40gb", "a100-80gb-mig-3g.40gb"),
    ],
)
def test_names_as_people_and_drivers_write_them(name, key):
    assert find_card(name).key == key


@pytest.mark.parametrize(
    ("name", "candidates"),
    [
        ("A100", ["a100-40gb", "a100-80gb"]),
        ("RTX 5060 Ti", ["rtx-5060-ti-8gb", "rtx-5060-ti-16gb"]),
        ("MIG 1g.10gb", ["a100-40gb-mig-1g.10gb", "h100-mig-1g.10gb"]),
        ("V100", ["v100-16gb", "v100-32gb"]),
        ("RTX 4060 Ti", ["rtx-4060-ti-8gb", "rtx-4060-ti-16gb"]),
    ],
)
def test_an_ambiguous_name_is_refused_with_the_candidates(name, candidates):
    with pytest.raises(InputError, match="more than one card") as refusal:
        find_card(name)
    assert all(key in refusal.value.remedy for key in candidates)


@pytest.mark.parametrize(
    "name",
    [
        "RTX A4000 Laptop GPU",
        "RTX 3060 8GB",
        "A100 20GB",
        "NVIDIA A100-SXM4-80GB MIG 1g.5gb",
        "A100 80GB MIG",
        "NVIDIA H100 PCIe MIG 1g.10gb",
        "NVIDIA GH200 144G HBM3e",
        "NVIDIA A800-SXM4-40GB",
        "NVIDIA RTX 4000 SFF Ada Generation",
        "NVIDIA GeForce RTX 5090 D v2",
        "NVIDIA H20-3e",
        "T400",
        "L2",
        "",
    ],
)
def test_a_different_card_is_never_taken_for_a_listed_one(name):
    with pytest.raises(InputError, match="has no card") as refusal:
        find_card(name)
    assert refusal.value.key == "gpu.name"


# As in the list of products in the README of NVIDIA/open-gpu-kernel-modules, and in logs for older cards and slices.
PRINTED = {
    "Tesla V100-SXM3-32GB": "v100-32gb",
    "Tesla V100S-PCIE-32GB": "v100s",
    "NVIDIA A100 80GB PCIe": "a100-80gb-pcie",
    "NVIDIA A800-SXM4-80GB": "a800",
    "NVIDIA H800": "h800",
    "NVIDIA H200 NVL": "h200-nvl",
    "NVIDIA GH200 480GB": "gh200",
    "NVIDIA B300 SXM6 AC": "b300",
    "NVIDIA GB10": "gb10",
    "NVIDIA L40": "l40",
    "Quadro RTX 6000": "quadro-rtx-6000",
    "NVIDIA RTX 4000 Ada Generation": "rtx-4000-ada",
    "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition": "rtx-pro-6000-workstation",
    "NVIDIA GeForce RTX 4090 D": "rtx-4090-d",
    "NVIDIA GeForce RTX 4090 Laptop GPU": "rtx-4090-laptop",
    "NVIDIA GeForce RTX 3050 4GB Laptop GPU": "rtx-3050-laptop",
    "NVIDIA GeForce RTX 4060 Ti": "rtx-4060-ti-8gb",
    "NVIDIA GeForce RTX 5060 Ti": "rtx-5060-ti-8gb",
    "NVIDIA GeForce RTX 3080 Laptop GPU": "rtx-3080-laptop-8gb",
    "NVIDIA A100-SXM4-80GB MIG 1g.10gb": "a100-80gb-mig-1g.10gb",
    "NVIDIA A100 80GB PCIe MIG 1g.10gb+me": "a100-80gb-mig-1g.10gb",
    "NVIDIA A100-PCIE-40GB MIG 3g.20gb": "a100-40gb-mig-3g.20gb",
    "NVIDIA H100 80GB HBM3 MIG 1g.10gb": "h100-mig-1g.10gb",
}


@pytest.mark.parametrize("name", PRINTED)
def test_names_that_nvidia_smi_prints(name):
    assert find_card(name).key == PRINTED[name]


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(InputError) as refusal:
        find_card("rtx-4009")
    assert "rtx-4090" in refusal.value.remedy
