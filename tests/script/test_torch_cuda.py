"""Whatever `torch.cuda` and `torch.accelerator` do on a card, they do in a check."""

import json

from checking import MIB
from mock import needs_mock, run_on_mock

PROBE = """
import inspect, json, torch

calls = {
    f"{module.__name__}.{name}()"
    for module in (torch.cuda, torch.accelerator)
    for name in module.__all__
    if callable(getattr(module, name, None)) and not name.endswith(("Storage", "Tensor", "cudart"))
}
properties = (name for name in dir(torch._C._CudaDeviceProperties) if name[0] != "_")
calls |= {f"torch.cuda.get_device_properties(0).{name}" for name in properties}
calls |= {
    "torch.Event().record()",
    "torch.Stream().synchronize()",
    "torch.cuda.default_generators[0].initial_seed()",
    "torch.cuda.Stream.priority_range()",
    "torch.backends.cuda.cufft_plan_cache.clear()",
    "torch.cuda.memory_stats().get('num_ooms') + 1",
    "torch.cuda.device(0).idx",
    "torch.cuda.stream(torch.cuda.Stream()).stream",
    "torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(512))",
}
torch.nn.Linear(4, 4).cuda()(torch.zeros(4).cuda()).sum().backward()
"""
WHICH_WORK = """
working = []
for call in sorted(calls):
    try:
        eval(call)
        working.append(call)
    except Exception:
        pass
print(json.dumps(working))
"""
GRAPH = """
import torch
net, x = torch.nn.Linear(256, 4096).cuda(), torch.zeros(8192, 256, device="cuda")
net(x[:8]).sum().backward()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    net(x).square().sum().backward()
for _ in range(10):
    graph.replay()
late = torch.empty(300 * 2**20, dtype=torch.uint8, device="cuda")
"""


@needs_mock
def test_every_public_call_that_works_on_the_mock_gpu_works(check_script):
    working = json.loads(run_on_mock("-c", PROBE + WHICH_WORK).stdout)
    result = check_script("\n".join(working), start=PROBE)
    assert (result.verdict, len(working) > 100) == ("fits", True), result.reason


def test_a_graph_keeps_what_its_capture_used(check_script):
    eager = check_script(
        GRAPH.replace("torch.cuda.graph(graph := torch.cuda.CUDAGraph())", "torch.enable_grad()").replace(
            "graph.replay()", "pass"
        ),
        start="",
    )
    captured = check_script(GRAPH, start="")
    assert captured.verdict == "fits"
    assert captured.peak_allocated_bytes > eager.peak_allocated_bytes + 250 * MIB


def test_a_custom_operator_is_its_own_rule(check_script):
    code = """
        @torch.library.custom_op("tests::spread", mutates_args=())
        def spread(x: torch.Tensor) -> torch.Tensor:
            return x.repeat(64, 1)[: len(x)].clone()

        spread.register_fake(torch.empty_like)
        for _ in range(3):
            train(spread(torch.zeros(2**16, 64, device="cuda"))[:8])
    """
    result = check_script(code)
    assert (result.verdict, result.peak_allocated_bytes > 1024 * MIB) == ("fits", True)
