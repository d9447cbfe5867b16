"""Reductions, scans and sorting."""

import torch

from tools.operators.case import floats, function, images, indices, mask

X = floats(16, 512, 768)
TALL, WIDE = floats(65536, 256), floats(256, 32000)

CASES = {
    "sum": function(torch.sum, X),
    "sum_rows": function(lambda x: x.sum(0), TALL),
    "sum_last": function(lambda x: x.sum(-1), X),
    "sum_channels": function(lambda x: x.sum((0, 2, 3)), images(32, 64, 56, 56)),
    "sum_to_fp32": function(lambda x: x.sum(1, dtype=torch.float32), X),
    "sum_mask": function(lambda x: x.sum(-1), mask(64, 512, 512)),
    "mean": function(torch.mean, X),
    "mean_pixels": function(lambda x: x.mean((2, 3), keepdim=True), images(32, 64, 56, 56)),
    "var": function(lambda x: x.var(-1), X),
    "var_mean": function(lambda x: torch.var_mean(x, 0), TALL),
    "std": function(torch.std, X),
    "norm": function(torch.linalg.vector_norm, X),
    "norm_last": function(lambda x: x.norm(dim=-1), X),
    "max": function(torch.max, X),
    "max_last": function(lambda x: x.max(-1), X),
    "max_rows": function(lambda x: x.max(0), TALL),
    "amax": function(lambda x: x.amax(1), X),
    "argmax": function(lambda x: x.argmax(-1), WIDE),
    "any": function(torch.any, mask(64, 512, 512)),
    "logsumexp": function(lambda x: x.logsumexp(-1), WIDE),
    "cumsum": function(lambda x: x.cumsum(1), X),
    "cumsum_flat": function(lambda x: x.cumsum(0), floats(4_000_000)),
    "cumsum_mask": function(lambda x: x.cumsum(-1), mask(256, 4096)),
    "sort": function(lambda x: x.sort(-1), X),
    "sort_long": function(lambda x: x.sort(-1), WIDE),
    "argsort": function(torch.argsort, indices(200_000)),
    "topk": function(lambda x: x.topk(50), WIDE),
    "topk_experts": function(lambda x: x.topk(2), floats(16384, 64)),
}
