"""Normalisation and softmax."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from tools.operators.case import floats, function, images, layer

X = floats(16, 512, 768)
MAPS = images(32, 64, 56, 56)
SCORES = floats(8, 12, 512, 512)


def rms_by_hand(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class OverRanks(torch.autograd.Function):
    """The kernels of `SyncBatchNorm`, with no process group."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        own, counts = torch.batch_norm_stats(x, 1e-5), torch.ones(1, device=x.device)
        mean, scale = torch.batch_norm_gather_stats_with_counts(
            x, own[0][None], own[1][None], weight.detach(), bias.detach(), 0.1, 1e-5, counts.to(weight.dtype)
        )
        context.save_for_backward(x, mean, scale, weight, counts.int())
        return torch.batch_norm_elemt(x, weight, bias, mean, scale, 1e-5)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:  # type: ignore[override]
        x, mean, scale, weight, counts = context.saved_tensors
        first, second, *affine = torch.batch_norm_backward_reduce(gradient, x, mean, scale, weight, True, True, True)
        wide = weight.to(mean.dtype)
        return torch.batch_norm_backward_elemt(gradient, x, mean, scale, wide, first, second, counts), *affine


def fake_quantized(x: torch.Tensor) -> torch.Tensor:
    scales, zeros = torch.ones(x.shape[1], device=x.device), torch.zeros(x.shape[1], dtype=torch.int32, device=x.device)
    whole = torch.fake_quantize_per_tensor_affine(
        torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255), scales[:1], zeros[:1], 0, 255
    )
    return torch.fake_quantize_per_channel_affine(whole, scales, zeros, 1, 0, 255)


CASES = {
    "layer": layer(lambda: nn.LayerNorm(768), X),
    "layer_plain": layer(lambda: nn.LayerNorm(768, elementwise_affine=False), X),
    "layer_many_rows": layer(lambda: nn.LayerNorm(96), floats(64, 56, 56, 96)),
    "rms": layer(lambda: nn.RMSNorm(768), X),
    "rms_by_hand": function(rms_by_hand, X, floats(768)),
    "batch_rows": layer(lambda: nn.BatchNorm1d(800), floats(16000, 800)),
    "batch_1d": layer(lambda: nn.BatchNorm1d(512), floats(16, 512, 800)),
    "batch_2d": layer(lambda: nn.BatchNorm2d(64), MAPS),
    "batch_2d_frozen": layer(lambda: nn.BatchNorm2d(64).eval(), MAPS),
    "batch_2d_plain": layer(lambda: nn.BatchNorm2d(64, affine=False), MAPS),
    "batch_3d": layer(lambda: nn.BatchNorm3d(32), images(4, 32, 32, 56, 56)),
    "batch_over_ranks": function(OverRanks.apply, MAPS, floats(64), floats(64)),
    "batch_rows_over_ranks": function(OverRanks.apply, floats(16000, 800), floats(800), floats(800)),
    "fake_quantized": function(fake_quantized, MAPS),
    "group": layer(lambda: nn.GroupNorm(32, 64), MAPS),
    "instance": layer(lambda: nn.InstanceNorm2d(64, affine=True), MAPS),
    "local_response": layer(lambda: nn.LocalResponseNorm(5), MAPS),
    "normalize": function(lambda x: F.normalize(x, dim=-1), X),
    "softmax": function(lambda x: x.softmax(-1), SCORES),
    "softmax_middle": function(lambda x: x.softmax(1), SCORES),
    "softmax_to_fp32": function(lambda x: x.softmax(-1, dtype=torch.float32), SCORES),
    "log_softmax": function(lambda x: x.log_softmax(-1), floats(8, 256, 32000)),
    "log_softmax_to_fp32": function(lambda x: x.log_softmax(-1, dtype=torch.float32), floats(8, 256, 32000)),
}
