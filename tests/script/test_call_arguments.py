"""A number that a model is given anew in each step needs a trace only where more than arithmetic follows it."""

import pytest
import torch
from checking import GIB

WITH_A_FLOAT = """
    import math
    import numpy as np

    class Net(nn.Linear):
        def forward(self, x, share):
            {body}
            return super().forward(x)

    net = Net(64, 1024).cuda()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for share in {shares}:
        net(torch.ones(32, 64, device="cuda"), share).sum().backward()
        optimizer.step()
"""
SHARES = "(step / 40 for step in range(1, 40))"
AT_ONE_STEP = {
    "a test": "x = x.repeat(2**14 if 0.54 < share < 0.56 else 1, 1)",
    "a count": "x = x.repeat(1 + 2**14 * (int(share * 40.01) == 22), 1)",
    "a function of Python's": "x = x.repeat(2**14 if math.sin(share * math.pi / 1.1) > 0.9999 else 1, 1)",
    "a function of NumPy's": "x = x.repeat(2**14 if np.abs(share - 0.55) < 0.01 else 1, 1)",
    "a tensor": "x = x.repeat(2**14 if abs((torch.ones(1).cuda() * share).item() - 0.55) < 0.01 else 1, 1)",
    "a test of its type": "x = x.repeat(2**14 if isinstance(share, float) and self.weight.grad is not None else 1, 1)",
    "a text": "x = x.repeat(2**14 if f'{share:.2f}' == '0.55' else 1, 1)",
    "an attribute": "x, self.last = x.repeat(2**14 if getattr(self, 'last', 0) == 0.55 else 1, 1), share",
}


@pytest.mark.parametrize("shares", [SHARES, "np.linspace(0.1, 0.9, 40)"])
def test_a_float_that_only_scales_tensors_needs_no_new_trace(check_script, shares):
    code = WITH_A_FLOAT.format(body="x = x * share + (1 - share) * x.mul(share**2)", shares=shares)
    result, traced = check_script(code), check_script(code, hollow_calls=False)
    assert result.peak_allocated_bytes == traced.peak_allocated_bytes and result.loop.batches_traced < 6


@pytest.mark.parametrize("kind", AT_ONE_STEP)
def test_a_float_that_decides_a_size_is_followed(check_script, kind):
    result = check_script(WITH_A_FLOAT.format(body=AT_ONE_STEP[kind], shares=SHARES))
    assert result.peak_allocated_bytes > 2 * GIB and not result.doubts


@pytest.mark.parametrize("twice", ["2 * share", "torch.full((), 2.0, dtype=torch.float64, device='cuda') * share"])
def test_a_float_that_the_model_gives_back_is_its_own(check_script, twice):
    code = WITH_A_FLOAT.format(body=f"return super().forward(x), {twice}", shares=SHARES)
    call = 'net(torch.ones(32, 64, device="cuda"), share)'
    code = code.replace(f"{call}.sum()", f"out, twice = {call}\n        assert twice == 2 * share\n        out.sum()")
    assert check_script(code).verdict == "fits"


@pytest.mark.skipif(not torch.backends.cuda.is_built() or torch.__version__ < "2.14", reason="it runs uncompiled")
def test_a_compiled_model_takes_a_float_that_changes_and_reads_a_variable(check_script):
    body = "with torch.autocast('cuda', torch.float16): return super().forward(x * share * int(environ.get('N', 1)))"
    code = "\n    from os import environ" + WITH_A_FLOAT.format(body=body, shares="(0.1, 0.2, 0.3, 0.4)")
    result = check_script(code.replace(".cuda()\n", ".cuda()\n    net = torch.compile(net)\n"))
    assert result.verdict == "fits" and not any("concrete" in each for each in result.assumptions)
    assert result.loop.precision == "fp16-mixed"
