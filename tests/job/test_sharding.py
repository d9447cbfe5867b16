import pytest
from checking import MIB, assumes

from oomcheck.errors import InputError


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


def test_fsdp1_shards_by_its_strategy(fsdp):
    def peak(**keys):
        return fsdp(strategy="fsdp1", **keys).peak_allocated_bytes

    assert peak() < peak(sharding="shard_grad_op") < peak(sharding="no_shard")


def test_tensor_parallel_ranks_share_layers_and_a_batch(llama):
    def check(**keys):
        distributed = {"strategy": "fsdp", "world_size": 8, **keys}
        return llama({"distributed": distributed, "batch_size": 16, "training.clip_grad_norm": 1.0})

    whole, split = check(), check(tensor_parallel=4)
    assert split.run.world_size == 8
    assert not assumes(split, "needs concrete sizes")
    assert split.peak_allocated_bytes < 0.75 * whole.peak_allocated_bytes
    with pytest.raises(InputError, match="does not divide"):
        check(tensor_parallel=3)


def test_sequence_parallel_ranks_each_keep_a_part_of_what_the_norms_save(llama):
    def activations(split):
        mesh = {"strategy": "fsdp", "world_size": 8, "tensor_parallel": 4, "sequence_parallel": split}
        keys = {"model.args.num_hidden_layers": 3, "dims.tokens": 2048, "batch_size": 16, "training.padded": False}
        result = llama({**keys, "distributed": mesh})
        assert not result.doubts
        return result.breakdown["activations"]

    residual = 16 * 2048 * 2048 * 2
    assert activations(False) - activations(True) > 3 * 2 * residual * 3 / 4


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp1"])
def test_hybrid_sharding_holds_as_much_as_one_replica_alone(net, strategy):
    def optimizer_state(cards, replicas):
        mesh = {"strategy": strategy, "world_size": cards, "replicas": replicas}
        return net({"distributed": mesh}).breakdown["optimizer"]

    assert optimizer_state(32, 8) == optimizer_state(4, 1)
