"""Compiling is slow, so one job here is really compiled. tools/reference/kernels holds more."""

from pathlib import Path

import pytest
import torch
from checking import MIB

from oomcheck import InputError

GRAPHS = {"training.compile": {"mode": "reduce-overhead"}}
ROWS = 1 << 17


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a CPU build of torch traces it with a doubt")
@pytest.mark.skipif(torch.__version__ < "2.14", reason="so does an older release")
def test_fused_operators_save_nothing_in_between(net):
    job = {"model.factory": f"{Path(__file__).with_name('triton_models.py')}:Chain", "batch_size": ROWS}
    eager, compiled = net(job), net({**job, "training.compile": True})
    one = ROWS * 512 * 4
    assert (compiled.verdict, compiled.doubts) == ("fits", [])
    # The batch, and the product, which backward overwrites with its gradient. The autotuner flushes 40 MiB of L2.
    assert compiled.peak_allocated_bytes == pytest.approx(2 * one, abs=80 * MIB)
    assert eager.peak_allocated_bytes > 5 * one


def test_cuda_graphs_are_traced_eagerly_with_a_doubt(net):
    result = net(GRAPHS)
    assert result.verdict == "unknown"
    assert "CUDA graphs" in result.doubts[0]
    assert result.peak_allocated_bytes == net().peak_allocated_bytes


def test_an_eager_overflow_of_compiled_code_is_no_oom(net):
    result = net({**GRAPHS, "batch_size": 4096, "gpu.memory": "400MiB", "gpu.overhead": "100MiB"})
    assert (result.verdict, result.failure) == ("unknown", None)
    assert "or less" in result.reason and "CUDA graphs" in result.reason


def test_weights_and_state_that_overflow_do_so_compiled_too(net):
    assert net({**GRAPHS, "gpu.memory": "180MiB", "gpu.overhead": "100MiB"}).verdict == "oom"


def test_so_do_weights_and_state_that_leave_no_room_for_the_gradients(net):
    job = {**GRAPHS, "model.args.width": 2048, "batch_size": 8192, "gpu.overhead": "100MiB"}
    weights = 4 * net(job).run.parameters // MIB
    assert net({**job, "gpu.memory": f"{100 + weights * 7 // 2}MiB"}).verdict == "oom"
    assert net({**job, "gpu.memory": f"{100 + weights * 9 // 2}MiB"}).verdict == "unknown"


def test_an_argument_that_torch_compile_lacks_is_refused(net):
    with pytest.raises(InputError, match="fulgraph"):
        net({"training.compile": {"fulgraph": True}})
