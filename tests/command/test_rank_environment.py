import os

import pytest

from oomcheck.command import rank_environment
from oomcheck.errors import InputError

FSDP = "distributed_type: FSDP\nfsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: true}"
DEEPSPEED = "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3, offload_optimizer_device: cpu}"


def test_a_plain_command_has_only_its_own_variables(parse):
    assert rank_environment(parse("A=1 python train.py")) == {"A": "1"}


@pytest.mark.parametrize("start", ["torchrun --nnodes 2 --nproc_per_node 4", "deepspeed --num_nodes 2 --num_gpus 4"])
def test_rank_zero_meets_on_loopback(parse, start):
    variables = rank_environment(parse(f"{start} --master_addr head train.py"))
    assert variables.items() >= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1"}.items()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (FSDP, {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}),
        (DEEPSPEED, {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "3", "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu"}),
    ],
)
def test_accelerates_config_arrives(parse, tmp_path, config, expected):
    pytest.importorskip("accelerate")
    (tmp_path / "a.yaml").write_text(f"{config}\nmixed_precision: bf16\nnum_processes: 4\nnum_machines: 1")
    before = dict(os.environ)
    variables = rank_environment(parse("A=1 accelerate launch --config_file a.yaml train.py"))
    assert variables.items() >= (expected | {"ACCELERATE_MIXED_PRECISION": "bf16", "WORLD_SIZE": "4", "A": "1"}).items()
    assert dict(os.environ) == before


@pytest.mark.parametrize(("cards", "world"), [(1, None), (2, "2")])
def test_accelerate_starts_a_rank_on_each_card(parse, cards, world):
    pytest.importorskip("accelerate")
    variables = rank_environment(parse("accelerate launch --mixed_precision fp16 train.py", cards=cards))
    assert (variables["ACCELERATE_MIXED_PRECISION"], variables.get("WORLD_SIZE")) == ("fp16", world)


def test_accelerates_own_refusal_is_an_input_error(parse):
    pytest.importorskip("accelerate")
    with pytest.raises(InputError, match="fp61"):
        rank_environment(parse("accelerate launch --mixed_precision fp61 train.py"))
