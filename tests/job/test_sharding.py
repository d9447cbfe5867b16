import pytest
from checking import MIB


@pytest.fixture
def fsdp(net):
    def check(overrides=None, **keys):
        distributed = {"strategy": "fsdp", "world_size": 64, "wrap": ["Block"], **keys}
        return net({"model.args": {"width": 1024, "depth": 6}, "distributed": distributed, **(overrides or {})})

    return check


def test_fsdp_options_move_the_peak_the_right_way(fsdp):
    block, plain = 32 * MIB, fsdp({"training.clip_grad_norm": 1.0})
    assert fsdp(reshard_after_forward=False).peak_allocated_bytes > plain.peak_allocated_bytes + 2 * block
    assert fsdp(param_dtype="bfloat16").peak_allocated_bytes < plain.peak_allocated_bytes - block
    assert plain.breakdown["optimizer"] > 0
    assert fsdp(cpu_offload=True).breakdown["optimizer"] == 0


def test_ddp_buckets_are_a_second_copy_of_the_gradients_unless_they_are_views(net):
    ddp = {"optimizer": "sgd", "distributed": {"strategy": "ddp", "world_size": 4}}
    alone, copied = net({"optimizer": "sgd"}), net(ddp)
    viewed = net({**ddp, "distributed.gradient_as_bucket_view": True})
    weights = alone.breakdown["parameters"]
    assert copied.peak_allocated_bytes - alone.peak_allocated_bytes == pytest.approx(weights, rel=0.1)
    assert viewed.peak_allocated_bytes < copied.peak_allocated_bytes - weights / 2
