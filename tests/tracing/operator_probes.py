"""What test_operator_rules.py runs in the process that traces."""

import torch
from torch import nn
from tracing import jobs

from oomcheck.errors import TraceError
from oomcheck.trace.schedule import StepKind


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def trace(name, gpu="t4", batch=8):
    """The bytes of each allocation of a function below, and the trace; or why there is none."""
    try:
        traced = jobs.tracer_module().trace_function(globals()[name], jobs.card(gpu), {"batch": batch})
    except TraceError as error:
        return f"{error.reason} {error.remedy}"
    return [size for size in jobs.sizes(traced, traced.program(StepKind.UPDATE), traced.example) if size > 0], traced


def install_with(table, name):
    """Why the rules cannot be installed with one more name in a table."""
    jobs.tracer_module().install.for_tracing()
    from oomcheck.cuda import autocast, install, rules
    from oomcheck.tracing.dispatch import registry, value_dependent

    tables = {
        "KERNELS": rules.KERNELS,
        "COMPOSITES": rules.COMPOSITES,
        "SPECIAL": value_dependent.SPECIAL,
        "autocast": autocast.POLICIES,
    }
    tables[table][name] = print
    try:
        install.require_names()
        registry.install()
    except TraceError as error:
        return f"{type(error).__name__}: {error.reason}"
    finally:
        del tables[table][name]


def factorised(measure, batch):
    matrices = ones(batch, 64, 64)
    with measure():
        torch.linalg.cholesky_ex(matrices)


def sorted_into(measure, batch):
    rows, values, indices = ones(200, 5000), ones(200, 5000), ones(200, 5000, dtype=torch.int64)
    with measure():
        torch.sort(rows, out=(values, indices))


def switches(measure, batch):
    images, weight, rows, index = ones(2, 8, 32, 32), ones(8, 8, 3, 3), ones(100, 50), ones(70, dtype=torch.int64)
    with measure():
        for flags in ({"enabled": True}, {"enabled": False}, {"enabled": True, "benchmark": True}):
            with torch.backends.cudnn.flags(**flags):
                torch.conv2d(images, weight)
        for deterministic in (True, False):
            torch._C._set_deterministic_algorithms(deterministic)
            rows.index_add(0, index, rows[:70])
        for dtype in (torch.float64, torch.float32):
            torch.set_default_dtype(dtype)
            ones(1001)


def placeholders(measure, batch):
    words, patches = ones(batch, 40, 64, requires_grad=True), ones(batch, 16, 64, requires_grad=True)
    slots = (torch.arange(40, device="cuda") < 16)[None, :, None]
    total = words.masked_scatter(slots, patches).sum()
    with measure():
        total.backward()


def padded_encoder(measure, batch):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 1).cuda().eval()
    tokens, padding = ones(batch, 512, 64), (torch.arange(512, device="cuda") >= 500).expand(batch, 512)
    with measure(), torch.no_grad():
        assert encoder(tokens, src_key_padding_mask=padding).shape == tokens.shape


def strided_nested(measure, batch):
    with measure():
        torch.nested.as_nested_tensor([ones(3, 8), ones(5, 8)])


def jagged(measure, batch):
    with measure():
        torch.nested.nested_tensor([ones(3, 8), ones(5, 8)], layout=torch.jagged)
