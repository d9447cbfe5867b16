"""cuDNN's recurrent reserve and workspace, which oomcheck/cuda/kernels/recurrent.py estimates."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tools.measure_card.allocations import both_passes, operand, over_grid
from tools.measure_card.isolation import Row


def _reserve(output: Tensor) -> Row:
    """It is the fourth result of `_cudnn_rnn`."""
    reserve = getattr(output.grad_fn, "_saved_result3", None)
    return {"reserve_bytes": None if reserve is None else reserve.nbytes}


def _layer(cell: str, dtype: str, layers: int, bidirectional: bool, size: Row) -> Row:
    settings = {"bidirectional": bidirectional, "device": "cuda", "dtype": getattr(torch, dtype)}
    module = getattr(torch.nn, cell)(size["features"], size["hidden"], layers, **settings)
    data = operand(size["steps"], size["batch"], size["features"], dtype=dtype)
    return both_passes(lambda: module(data)[0], _reserve)


def measure() -> Iterator[Row]:
    """Each size but the last differs from the first in one number, so that each one's part can be told."""
    base = {"steps": 100, "batch": 16, "features": 256, "hidden": 256}
    changes = [{}, {"steps": 800}, {"batch": 128}, {"features": 1024}, {"hidden": 1024}, {"steps": 500, "hidden": 800}]
    return over_grid(
        _layer,
        cell=["LSTM", "GRU", "RNN"],
        dtype=["float32", "float16"],
        layers=[1, 3],
        bidirectional=[False, True],
        size=[base | change for change in changes],
    )
