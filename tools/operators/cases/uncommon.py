"""Operators that few models use, and common ones in an uncommon setting. Each has temporaries that a trace lacks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tools.operators.case import Case, constant, floats, function, images, indices, layer, mask

ROWS, POINTS, TOKENS = floats(256, 4000), floats(4, 256, 64), constant(8, 256, 256)


class Frozen(nn.Module):
    """Runs a module in evaluation and without gradients, which is when PyTorch takes its fast path."""

    def __init__(self, inner: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.inner, self.call = inner.eval(), call

    def forward(self, *operands: Tensor) -> Any:
        with torch.no_grad():
            return self.call(self.inner, *operands)


def encoder(call: Callable[..., Any], *operands: Any, heads: int = 8, **options: Any) -> Case:
    def build() -> nn.Module:
        block = nn.TransformerEncoderLayer(256, heads, 1024, batch_first=True, **options)
        return Frozen(nn.TransformerEncoder(block, 2, enable_nested_tensor=False), call)

    return layer(build, *operands)._replace(true_values=False)


def attention(call: Callable[..., Any], *operands: Any) -> Case:
    case = layer(lambda: Frozen(nn.MultiheadAttention(256, 8, batch_first=True), call), *operands)
    return case._replace(true_values=False)


def under(setting: Callable[[], AbstractContextManager[Any]], case: Case) -> Case:
    return case._replace(setting=setting)


class deterministic(AbstractContextManager[None]):
    def __enter__(self) -> None:
        torch._C._set_deterministic_algorithms(True, warn_only=True)

    def __exit__(self, *_: object) -> None:
        torch._C._set_deterministic_algorithms(False)


def without_cudnn(build: Callable[[], nn.Module], *shape: int) -> Case:
    return under(partial(torch.backends.cudnn.flags, enabled=False), layer(build, images(*shape)))


def tangent(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return torch.func.jvp(lambda z: F.linear(z, weight).tanh(), (x,), (torch.ones_like(x),))


CASES = {
    "cdist": function(partial(torch.cdist, p=1), POINTS, POINTS),
    "pdist": function(F.pdist, floats(256, 64)),
    "jvp": function(tangent, POINTS, floats(64, 64))._replace(true_values=False),
    "topk_many": function(lambda x: x.topk(50000), floats(16, 262144)),
    "topk_of_all": function(lambda x: x.topk(5000), floats(1000000)),
    "sort_few_rows": function(torch.sort, floats(16, 50000)),
    "sort_columns": function(lambda x: x.sort(0), floats(5000, 200)),
    "median": function(lambda x: x.median(0), ROWS),
    "multinomial": function(lambda x: x.multinomial(5), constant(256, 4000)),
    "multinomial_replaced": function(lambda x: x.multinomial(5, True), constant(256, 4000)),
    "sampler_gamma": function(torch._standard_gamma, ROWS),
    "sampler_dirichlet": function(torch._sample_dirichlet, constant(256, 4000)),
    "sampler_dirichlet_gradient": function(lambda x: torch._dirichlet_grad(x, x, x), constant(256, 4000)),
    "sampler_binomial": function(lambda x: torch.binomial(x, x), constant(256, 4000)),
    "count_nonzero": function(torch.count_nonzero, ROWS),
    "isinf": function(torch.isinf, ROWS),
    "isin": function(torch.isin, indices(256, 512), indices(8)),
    "index_grid": function(lambda x, i, j: x[i, j], ROWS, indices(300, 1), indices(500)),
    "slice_scatter": function(lambda x, y: x[:128].slice_scatter(y, 0, 0, 64), ROWS, floats(64, 4000)),
    "scatter_mean": function(lambda x, i, y: x.scatter_reduce(0, i, y, "mean"), ROWS, indices(256, 4000), ROWS),
    "gather_deterministic": under(deterministic, function(lambda x, i: x.gather(1, i), ROWS, indices(256, 2000))),
    "select_deterministic": under(deterministic, function(lambda x, i: x.index_select(0, i), ROWS, indices(3000))),
    "unpool": function(lambda x, i: F.max_unpool2d(x, i, 2), images(8, 32, 28, 28), indices(8, 32, 28, 28)),
    "upsample_few_channels": function(partial(F.interpolate, scale_factor=2), images(8, 3, 64, 64)),
    "solve_triangular": function(
        partial(torch.linalg.solve_triangular, upper=True), floats(64, 64, 64), floats(64, 64, 8)
    ),
    "conv1d_without_cudnn": without_cudnn(lambda: nn.Conv1d(32, 64, 5), 4, 32, 1000),
    "conv2d_without_cudnn": without_cudnn(lambda: nn.Conv2d(32, 64, 3, padding=1), 4, 32, 56, 56),
    "conv3d_without_cudnn": without_cudnn(lambda: nn.Conv3d(8, 16, 3), 2, 8, 16, 32, 32),
    "pointwise_without_cudnn": without_cudnn(lambda: nn.Conv2d(32, 64, 1), 4, 32, 56, 56),
    "dilated_without_cudnn": without_cudnn(lambda: nn.Conv2d(32, 64, 3, dilation=2), 4, 32, 56, 56),
    "grouped_without_cudnn": without_cudnn(lambda: nn.Conv2d(32, 64, 3, groups=4), 4, 32, 56, 56),
    "depthwise_without_cudnn": without_cudnn(lambda: nn.Conv2d(32, 32, 3, groups=32), 4, 32, 56, 56),
    "transposed_without_cudnn": without_cudnn(lambda: nn.ConvTranspose2d(32, 16, 4, 2, 1), 4, 32, 28, 28),
    "batch_norm_without_cudnn": without_cudnn(lambda: nn.BatchNorm2d(32), 4, 32, 56, 56),
    "lstm_without_cudnn": without_cudnn(lambda: nn.LSTM(64, 128), 6, 32, 64),
    "gru_without_cudnn": without_cudnn(lambda: nn.GRU(64, 128, batch_first=True), 32, 6, 64),
    "frozen_encoder": encoder(lambda net, x: net(x), TOKENS),
    "frozen_encoder_norm_first": encoder(lambda net, x: net(x), TOKENS, norm_first=True, activation="gelu"),
    "frozen_encoder_narrow_heads": encoder(lambda net, x: net(x), TOKENS, heads=64),
    "frozen_encoder_padding": encoder(lambda net, x, m: net(x, src_key_padding_mask=m), TOKENS, mask(8, 256)),
    "frozen_encoder_long_mask": encoder(
        lambda net, x, m: net(x, m, is_causal=False), constant(2, 1100, 256), mask(1100, 1100)
    ),
    "frozen_attention": attention(lambda net, x: net(x, x, x, need_weights=False), TOKENS),
    "frozen_attention_weights": attention(lambda net, x: net(x, x, x), TOKENS),
}
