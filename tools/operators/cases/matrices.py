"""Matrix products."""

import torch
from torch import nn

from tools.operators.case import floats, function, heads, layer

X = floats(16, 512, 768)

CASES = {
    "linear": layer(lambda: nn.Linear(768, 3072), X),
    "linear_rows": layer(lambda: nn.Linear(768, 3072), floats(8192, 768)),
    "linear_no_bias": layer(lambda: nn.Linear(768, 3072, bias=False), X),
    "linear_one_output": layer(lambda: nn.Linear(768, 1), X),
    "linear_odd": layer(lambda: nn.Linear(768, 50257), floats(2, 511, 768)),
    "linear_weight_norm": layer(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(768, 3072)), X),
    "bilinear": layer(lambda: nn.Bilinear(128, 128, 16), floats(2048, 128), floats(2048, 128)),
    "mm": function(torch.mm, floats(4096, 1024), floats(1024, 2048)),
    "mm_then_sum": function(lambda a, b: (a @ b).sum(), floats(4096, 1024), floats(1024, 2048)),
    "mm_strided": function(lambda a, b: a[:, ::2] @ b, floats(4096, 2048), floats(1024, 2048)),
    "mv": function(torch.mv, floats(8192, 1024), floats(1024)),
    "addmm": function(torch.addmm, floats(2048), floats(4096, 1024), floats(1024, 2048)),
    "bmm": function(torch.bmm, floats(96, 512, 64), floats(96, 64, 512)),
    "baddbmm": function(torch.baddbmm, floats(96, 1, 512), floats(96, 512, 64), floats(96, 64, 512)),
    "matmul_heads": function(lambda q, k: q @ k.mT, heads(8, 12, 512, 64), heads(8, 12, 512, 64)),
    "matmul_broadcast": function(torch.matmul, floats(8, 12, 512, 64), floats(12, 64, 256)),
    "matmul_matrix": function(torch.matmul, X, floats(768, 768)),
    "matmul_matrix_first": function(torch.matmul, floats(256, 512), X),
    "matmul_one_batch": function(torch.matmul, floats(1, 1024, 512), floats(8, 512, 256)),
    "einsum": function(lambda q, k: torch.einsum("bqhd,bkhd->bhqk", q, k), *(floats(8, 512, 12, 64),) * 2),
    "outer": function(torch.outer, floats(4096), floats(1024)),
    "cdist": function(torch.cdist, floats(8, 1024, 64), floats(8, 512, 64)),
}
