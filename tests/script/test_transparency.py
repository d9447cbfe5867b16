"""What runs on a card runs under oomcheck."""

import textwrap

import pytest

LOOP = """
for (x,) in loader:
    train(x)
"""
BEFORE_TRAINING = {
    "numpy's global generator": "import numpy as np; assert np.random.random.__self__.rand(2).shape == (2,)",
    "the compiler's table": "torch._dynamo.trace_rules.clear_lru_cache(); torch._dynamo.trace_rules.lookup(torch.add)",
    "the memory recorder": """
        torch.cuda.memory._record_memory_history(max_entries=10)
        torch.cuda.memory._dump_snapshot("memory.pickle")
        assert torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["current"] > 0
    """,
    "the profiler's marks": "torch.cuda.profiler.start(); torch.cuda.nvtx.mark('a'); torch.cuda.profiler.stop()",
    "a subclass read as an array": """
        class Volume(torch.Tensor): ...
        made = model(torch.zeros(2, 64).cuda()).as_subclass(Volume)
        assert made.detach().cpu().numpy().shape == (2, 1024) and len(made[:, 0].tolist()) == 2
    """,
    "made-up values in NumPy": """
        import copy, json, pickle
        import numpy as np
        made = model(torch.zeros(4, 64).cuda()).detach().cpu().numpy()
        assert isinstance(made, np.ndarray) and repr(made[:0, 0]).startswith("array(")
        assert type(pickle.loads(pickle.dumps(made))) is np.ndarray and copy.deepcopy(made).shape == (4, 1024)
        assert made.mean().dtype == np.float32 and made[0, :1].squeeze().shape == ()
        made[0] += np.nan_to_num(made.sum() / (made > 1e9).sum())
        assert len({*made.argmax(1)}) <= 4 and json.dumps({"mean": made.astype(float).mean().round(2)})
        torch.from_numpy(made).cuda()
    """,
    "an assertion on gathered losses": """
        with torch.no_grad():
            start = torch.tensor([model(torch.zeros(2, 64).cuda()).sum().item() for _ in range(2)]).mean().item()
        assert start > 6
    """,
    "a text that is tried as a number": """
        for kind in (lambda text: int(text), lambda text: float(text)):
            try:
                kind("auto")
            except ValueError:
                pass
    """,
    "an export that fails and is ignored": """
        try:
            torch.onnx.export(model, (), "model.onnx")
        except TypeError:
            assert model.training
    """,
    "a mistake that the script ignores": """
        try:
            torch.zeros(2, 3).cuda().permute(2, 1, 0)
        except RuntimeError:
            pass
    """,
}


@pytest.mark.parametrize("name", BEFORE_TRAINING)
def test_it_gets_a_verdict_with_no_doubt(check_script, name):
    result = check_script(textwrap.dedent(BEFORE_TRAINING[name]) + LOOP)
    assert result.verdict == "fits", result.reason


@pytest.mark.parametrize(
    "made",
    [
        "kept = torch.cuda.FloatTensor(2**14, 2**14); assert isinstance(kept, torch.cuda.FloatTensor)",
        "torch.set_default_tensor_type('torch.cuda.FloatTensor'); kept = torch.Tensor(2**14, 2**14)",
        "torch.set_default_tensor_type(torch.cuda.HalfTensor); kept = torch.zeros(2**15, 2**14)",
    ],
)
def test_a_tensor_type_puts_its_tensors_on_the_card(check_script, made):
    result = check_script(f"{made}\ntrain(torch.zeros(8, 64, dtype=torch.float32))")
    assert 2**30 < result.peak_allocated_bytes < 2**30 + 2**26


def test_training_through_torch_func_is_counted(check_script):
    code = """
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    loss_of = lambda weights, row: torch.func.functional_call(model, weights, (row,)).square().mean()
    for _ in range(3):
        torch.func.vmap(torch.func.grad(loss_of), in_dims=(None, 0))(weights, torch.zeros(256, 64, device="cuda"))
    """
    assert check_script(code).peak_allocated_bytes > 256 * 1024 * 1024 * 4


def test_a_replaced_function_is_of_the_same_kind(check_script):
    code = """
        import inspect, os, pickle, random, time
        import numpy as np

        class Tools:
            now, opens, stat = time.time, open, os.stat
            draw, choose, uniform = random.random, random.choice, np.random.rand

        tools = Tools()
        tools.now(), tools.draw(), tools.choose([1]), tools.uniform(2), tools.opens(__file__).close(), tools.stat(".")
        assert type(open) is type(print) and "mode" in inspect.signature(open).parameters
        assert pickle.loads(pickle.dumps([open, time.time, os.stat])) == [open, time.time, os.stat]
        train(torch.zeros(32, 64))
    """
    assert check_script(code).verdict == "fits"


RARER_CALLS = {
    "a lazy batch norm": "nn.LazyBatchNorm1d().cuda()(torch.zeros(2, 3).cuda()).sum().backward()",
    "shared memory": "model.share_memory()",
    "two views of one storage": "assert model[0].weight.is_set_to(model[0].weight.detach())",
    "a loader on the default device": "torch.set_default_device('cuda'); next(iter(loader))",
    "the long form of nvidia-smi": "import os; assert 'Free' in os.popen('nvidia-smi -q -d Memory').read()",
}


@pytest.mark.parametrize("kind", RARER_CALLS)
def test_a_call_that_works_on_a_card_ends_no_check(check_script, kind):
    assert check_script(f"{RARER_CALLS[kind]}\ntrain(torch.zeros(32, 64))").verdict == "fits"


def test_a_tensor_goes_through_dlpack_and_least_squares(check_script):
    code = """
        x = torch.from_dlpack(torch.zeros(32, 64).cuda())
        train(x)
        for matrix, sides in ((x, x[:, :3]), (x.T, x[0]), (x.T, x.T[:, :3])):
            on_card = torch.linalg.lstsq(matrix, sides)
            real = torch.linalg.lstsq(torch.rand(matrix.shape), torch.rand(sides.shape), driver="gels")
            assert [each.shape for each in on_card] == [each.shape for each in real]
    """
    assert check_script(code).verdict == "fits"
