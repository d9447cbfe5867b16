"""cuDNN's recurrent reserve and workspace, which oomcheck/cuda/kernels/recurrent.py estimates."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

from tools.measure_card.allocations import both_passes, operand, over_grid, recorded
from tools.measure_card.isolation import Row

_BASE = {"steps": 100, "batch": 16, "features": 256, "hidden": 256}
_CHANGES = [
    {},
    {"steps": 800},
    {"batch": 128},
    {"features": 1024},
    {"hidden": 1024},
    {"steps": 500, "hidden": 800},
    {"steps": 35, "batch": 20, "features": 650, "hidden": 650},
    {"steps": 301, "batch": 7, "features": 81, "hidden": 123},
    {"steps": 1, "batch": 64},
    {"steps": 24, "batch": 1024, "features": 8, "hidden": 64},
]
"""The first few differ from the base in one number, so that each one's part can be told."""


def _reserve(output: Tensor) -> Row:
    """It is the fourth result of `_cudnn_rnn`."""
    reserve = getattr(output.grad_fn, "_saved_result3", None)
    return {"reserve_bytes": None if reserve is None else reserve.nbytes}


def _layer(cell: str, dtype: str, layers: int, bidirectional: bool, size: Row, form: str) -> Row:
    if (form == "projected" and cell != "LSTM") or (form == "dropout" and layers == 1):
        return {"skipped": "there is no such layer"}
    settings = {"bidirectional": bidirectional, "device": "cuda", "dtype": getattr(torch, dtype)}
    settings |= {"projected": {"proj_size": size["hidden"] // 2}, "dropout": {"dropout": 0.1}}.get(form, {})
    module = getattr(torch.nn, cell)(size["features"], size["hidden"], layers, **settings)
    data = operand(size["steps"], size["batch"], size["features"], dtype=dtype)
    if form == "inference":
        with torch.no_grad():
            return {"forward": recorded(lambda: module.eval()(data))[1]}
    if form == "packed":
        lengths = [max(size["steps"] * count // size["batch"], 1) for count in range(size["batch"], 0, -1)]
        packed = pack_padded_sequence(data.detach(), lengths)
        packed.data.requires_grad_()
        return {"positions": sum(lengths), **both_passes(lambda: module(packed)[0].data, _reserve)}
    return both_passes(lambda: module(data)[0], _reserve)


def measure(share: slice) -> Iterator[Row]:
    return over_grid(
        _layer,
        share,
        cell=["LSTM", "GRU", "RNN"],
        dtype=["float32", "float16", "bfloat16"],
        layers=[1, 2, 5],
        bidirectional=[False, True],
        size=[_BASE | change for change in _CHANGES],
        form=["plain", "dropout", "projected", "packed", "inference"],
    )
