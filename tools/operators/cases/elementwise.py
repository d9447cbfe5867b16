"""Activations, arithmetic and dropout."""

import torch
import torch.nn.functional as F
from torch import nn

from tools.operators.case import Operand, floats, function, images, layer, mask

X = floats(16, 512, 768)
ROW = floats(768)
UNARY = (
    F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.gelu, F.silu, F.mish, F.hardswish, F.hardsigmoid, F.softplus,
    F.glu, torch.sigmoid, torch.tanh, torch.exp, torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.abs,
    torch.erf, torch.sin, torch.reciprocal, torch.nan_to_num,
)  # fmt: skip

CASES = {
    **{call.__name__: function(call, X) for call in UNARY},
    "logsigmoid": function(F.logsigmoid, X),
    "gelu_tanh": function(lambda x: F.gelu(x, approximate="tanh"), X),
    "gelu_by_hand": function(lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.045 * torch.pow(x, 3.0)))), X),
    "relu_in_place": function(lambda x: (x + 1).relu_(), X),
    "hardtanh_in_place": function(lambda x: F.hardtanh(x + 1, 0, 20, inplace=True), X),
    "prelu": layer(lambda: nn.PReLU(64), images(32, 64, 56, 56)),
    "swiglu": function(lambda gate, up: F.silu(gate) * up, X, X),
    "add": function(torch.add, X, X),
    "add_row": function(torch.add, X, ROW),
    "add_fp32": function(torch.add, X, Operand(X.shape, torch.float32)),
    "add_outer": function(torch.add, floats(8, 200, 1, 512), floats(8, 1, 40, 512)),
    "subtract_from_scalar": function(lambda x: 1 - x, X),
    "multiply": function(torch.mul, X, X),
    "multiply_row": function(torch.mul, X, ROW),
    "multiply_mask": function(torch.mul, X, mask(16, 512, 1)),
    "divide": function(torch.div, X, X),
    "square": function(lambda x: x**2, X),
    "power": function(torch.pow, X, X),
    "clamp": function(lambda x: x.clamp(-1, 1), X),
    "maximum": function(torch.maximum, X, X),
    "lerp": function(lambda a, b: torch.lerp(a, b, 0.1), X, X),
    "addcmul": function(torch.addcmul, X, X, ROW),
    "where": function(torch.where, mask(16, 512, 768), X, X),
    "masked_fill": function(lambda x, hidden: x.masked_fill(hidden, -1e4), X, mask(16, 1, 768)),
    "cast": function(lambda x: x.double().to(x.dtype), X),
    "fan_in": function(lambda x: (y := x.sin()).cos() + y.tanh() + y, X),
    "dropout": function(lambda x: F.dropout(x, 0.1), X),
    "dropout_in_place": function(lambda x: F.dropout(x + 1, 0.1, inplace=True), X),
    "dropout_channels": function(lambda x: F.dropout2d(x, 0.1), images(32, 64, 56, 56)),
    "drop_path": function(lambda x: x * x.new_empty(16, 1, 1).bernoulli_(0.9).div_(0.9), X),
}
