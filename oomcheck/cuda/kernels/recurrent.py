"""Recurrent layers as cuDNN runs them, one operator for the whole sequence, and the fused cells."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from oomcheck.cuda import autocast
from oomcheck.cuda.kernels import native_recurrent, packing
from oomcheck.cuda.rules import aten, composite, empty, empty_like, kernel, multiprocessors, on_gpu, scratch
from oomcheck.guesses import doubt, stated
from oomcheck.meta.state import current
from oomcheck.meta.storage import adopt, storage_of
from oomcheck.meta.symbolic.sizes import Size
from oomcheck.patching import patch, require
from oomcheck.trace.format import Certainty

ESTIMATED = (
    "cuDNN's recurrent reserve and workspace are estimated from published measurements: the reserve may be 10% larger, "
    "and the workspace twice as large."
)
_PACKED_WITHOUT_CUDNN = doubt(
    "A recurrent layer runs on a packed sequence with cuDNN switched off, and is counted as cuDNN would run it, which "
    "may be less.",
    "Switch cuDNN on, or pad the sequences.",
)
_LSTM = 2
_RESERVE_SPREAD, _WORKSPACE_SPREAD = 1.1, 2.0
"""Estimates of how far the true sizes may lie above ours."""
_WORKSPACE_FLOOR, _WORKSPACE_COPIES = 8 << 20, 7
"""A fit to published measurements of cuDNN's workspace: bytes, and copies of one layer's gates."""


class Cell(NamedTuple):
    mode: int
    gates: int
    kept: int
    """Vectors of the hidden size that the reserve holds for each position and layer. A fit to measurements."""


_CELLS = {"rnn_relu": Cell(0, 1, 1), "rnn_tanh": Cell(1, 1, 1), "lstm": Cell(2, 4, 5), "gru": Cell(3, 3, 6)}
_BY_MODE = {cell.mode: cell for cell in _CELLS.values()}


def _flat_size(weights: Sequence[Tensor], group: int) -> Size:
    """The elements of cuDNN's weight buffer, which has room for biases even where the layer has none.

    `group` is the number of weights in one layer and direction.
    """
    missing = 2 * sum(weight.shape[0] for weight in weights[::group]) if group < 4 else 0
    return sum(weight.numel() for weight in weights) + missing


def _carve(flat: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """A view of the flat buffer for each weight."""
    views, start = [], 0
    for weight in weights:
        views.append(flat[start : start + weight.numel()].view(weight.shape))
        start += weight.numel()
    return views


def _flatten_parameters(module: Any) -> None:
    """Moves the weights into one buffer. Follows copy_weights_to_flat_buf_views in cudnn/RNN.cpp."""
    weights = module._flat_weights
    if len(weights) != len(module._flat_weights_names) or not all(map(on_gpu, weights)):
        return
    if any(weight.dtype != weights[0].dtype for weight in weights) or weights[0].dtype == torch.bfloat16:
        return
    group = len(weights) // module.num_layers // (1 + module.bidirectional)
    with torch.no_grad():
        flat = weights[0].new_empty((_flat_size(weights, group),))
        for weight, view in zip(weights, _carve(flat, weights), strict=True):
            adopt(weight, view)
    storage_of(flat).flat_weights = True


def _flat_buffer(weights: Sequence[Tensor], group: int) -> Tensor | None:
    """The buffer that the weights share, if they still do. Follows try_get_weight_buf in cudnn/RNN.cpp."""
    buffer = storage_of(weights[0])
    if buffer.flat_weights and all(storage_of(weight) is buffer for weight in weights):
        return weights[0].detach().as_strided((_flat_size(weights, group),), (1,), 0)
    return None


def _keep_dropout_state() -> None:
    """Follows get_dropout_state in cudnn/RNN.cpp. The size is an estimate."""
    kept = current().kept
    if "dropout state" not in kept:
        # One 48-byte generator for each thread that the card can run.
        kept["dropout state"] = scratch(multiprocessors() * 2048 * 48, Certainty.ESTIMATE, _WORKSPACE_SPREAD)


def _run(
    cell: Cell, data: Tensor, batch: Size, states: Any, weights: Sequence[Tensor], *settings: Any
) -> tuple[Tensor, ...]:
    """Calls cuDNN's operator.

    `batch` is None unless the data is packed. Follows _cudnn_impl in cudnn/RNN.cpp and _cudnn_rnn_cast_reflatten in
    ../cudnn/AutocastRNN.cpp.
    """
    _, layers, dropout, train, bidirectional, batch_first = settings
    hidden, memory = states if cell.mode == _LSTM else (states, None)
    width = (hidden if memory is None else memory).shape[2]
    group = len(weights) // layers // (1 + bidirectional)
    if data.shape[-1] != weights[0].shape[1]:
        raise RuntimeError(f"input.size(-1) must be equal to input_size: {data.shape[-1]} and {weights[0].shape[1]}")
    flat = _flat_buffer(weights, group)
    if train and dropout:
        _keep_dropout_state()
    if autocast.is_on():
        # The copy is fp16 whatever dtype autocast was asked for.
        if flat is None or flat.dtype != torch.float16:
            flat = data.new_empty((_flat_size(weights, group),), dtype=torch.float16)
            weights = [view.detach().copy_(weight) for view, weight in zip(_carve(flat, weights), weights, strict=True)]
        memory, hidden, data = (autocast.cast(each, torch.float16) for each in (memory, hidden, data))
    projection = hidden.shape[2] if hidden.shape[2] != width else 0
    sizes = (
        cell.mode,
        width,
        projection,
        layers,
        batch_first,
        dropout,
        train,
        bidirectional,
        [] if batch is None else [batch],
    )
    results = aten._cudnn_rnn.default(data, weights, group, flat, hidden, memory, *sizes, None)
    return results[: 3 if cell.mode == _LSTM else 2]


def _register(name: str, cell: Cell) -> None:
    @composite(f"{name}.input")
    def padded(data: Tensor, states: Any, weights: Sequence[Tensor], *settings: Any) -> Any:
        """Follows lstm in RNN.cpp, and its twins."""
        if torch.backends.cudnn.enabled:
            return _run(cell, data, None, states, weights, *settings)
        if cell.gates == 1:
            return NotImplemented
        return native_recurrent.run(data, tuple(states) if cell.mode == _LSTM else (states,), weights, *settings)

    @composite(f"{name}.data")
    def packed(
        data: Tensor, batch_sizes: Tensor, states: Any, weights: Sequence[Tensor], *settings: Any
    ) -> tuple[Tensor, ...]:
        """Follows lstm in RNN.cpp, and its twins."""
        if not torch.backends.cudnn.enabled:
            current().guess(_PACKED_WITHOUT_CUDNN)
        return _run(cell, data, batch_sizes[0].item(), states, weights, *settings, False)


for _name, _cell in _CELLS.items():
    _register(_name, _cell)


def _time_major(tensor: Tensor, batch_first: bool) -> Tensor:
    return tensor.transpose(0, 1) if batch_first and tensor.dim() == 3 else tensor


def _workspace(data: Tensor, mode: int, width: Size) -> Tensor:
    gates = data.numel() // data.shape[-1] * _BY_MODE[mode].gates * width * data.dtype.itemsize
    return scratch(_WORKSPACE_FLOOR + _WORKSPACE_COPIES * gates, Certainty.ESTIMATE, _WORKSPACE_SPREAD)


@kernel("_cudnn_rnn")
def _cudnn_rnn(
    data: Tensor,
    weights: Sequence[Tensor],
    group: int,
    flat: Tensor | None,
    hidden: Tensor,
    memory: Any,
    *settings: Any,
) -> tuple[Tensor, ...]:
    """Follows _cudnn_rnn in cudnn/RNN.cpp. The workspace and the reserve are estimates."""
    mode, width, projection, layers, batch_first, _, train, bidirectional, *_ = settings
    current().guess(stated(ESTIMATED))
    data, directions = _time_major(data, batch_first).contiguous(), 1 + bidirectional
    output = empty((*data.shape[:-1], directions * (projection or width)), data.dtype)
    finals = empty_like(hidden), empty((0,), data.dtype) if memory is None else empty_like(memory)
    flat = empty((_flat_size(weights, group),), data.dtype) if flat is None else flat
    _held = _workspace(data, mode, width)
    vectors = data.numel() // data.shape[-1] * directions * (_BY_MODE[mode].kept * layers + layers - 1) if train else 0
    reserve = scratch(vectors * width * data.dtype.itemsize, Certainty.ESTIMATE, _RESERVE_SPREAD, category=None)
    return _time_major(output, batch_first), *finals, reserve, flat


@kernel("_cudnn_rnn_backward")
def _cudnn_rnn_backward(
    data: Tensor,
    weights: Sequence[Tensor],
    group: int,
    flat: Tensor,
    hidden: Tensor,
    memory: Any,
    output: Tensor,
    *rest: Any,
) -> Any:
    """Follows _cudnn_rnn_backward_input and _cudnn_rnn_backward_weight in cudnn/RNN.cpp."""
    *gradients, mode, width, _, _, batch_first, _, train, _, _, _, _, wanted = rest
    if not train:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    gradients = [
        empty(like.shape, like.dtype) if given is None and like is not None else given
        for given, like in zip(gradients, (output, hidden, memory), strict=True)
    ]
    data = _time_major(data, batch_first)
    dense = [data.contiguous(), _time_major(gradients[0], batch_first).contiguous()]
    of_data = empty(data.shape, data.dtype)
    dense += [each.contiguous() for each in gradients[1:] if each is not None]
    of_states = empty_like(hidden), None if memory is None else empty_like(memory)
    _workspace(data, mode, width)
    del dense
    of_weights = []
    if wanted[3]:
        _data, of_weights = data.contiguous(), _carve(empty_like(flat), weights)
        _workspace(data, mode, width)
        if group < 4:
            of_weights = [empty_like(each) for each in of_weights]
    return _time_major(of_data, batch_first), *of_states, of_weights


@composite("lstm_cell")
def _lstm_cell(
    data: Tensor, states: Sequence[Tensor], from_input: Tensor, from_hidden: Tensor, *biases: Any
) -> tuple[Tensor, ...]:
    """A GPU gets the fused cell. Follows lstm_cell in RNN.cpp."""
    gates = linear(data, from_input), linear(states[0], from_hidden)
    return aten._thnn_fused_lstm_cell.default(*gates, states[1], *biases)[:2]


@kernel("_thnn_fused_lstm_cell")
def _fused_lstm_cell(input_gates: Tensor, hidden_gates: Tensor, memory: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """Follows _thnn_fused_lstm_cell_cuda in cuda/RNN.cu."""
    kept = empty_like(input_gates)
    return empty(memory.shape, memory.dtype), empty(memory.shape, memory.dtype), kept


@kernel("_thnn_fused_lstm_cell_backward_impl")
def _fused_lstm_cell_backward(
    of_hidden: Tensor | None, of_memory: Tensor | None, memory: Tensor, _: Tensor, kept: Tensor, biased: bool
) -> tuple[Tensor | None, ...]:
    """Follows _thnn_fused_lstm_cell_backward_impl_cuda in cuda/RNN.cu."""
    of_gates = empty_like(kept)
    return of_gates, empty(memory.shape, memory.dtype), of_gates.sum(0) if biased else None


@composite("gru_cell")
def _gru_cell(data: Tensor, hidden: Tensor, from_input: Tensor, from_hidden: Tensor, *biases: Any) -> Tensor:
    """A GPU gets the fused cell. Follows gru_cell in RNN.cpp."""
    return aten._thnn_fused_gru_cell.default(linear(data, from_input), linear(hidden, from_hidden), hidden, *biases)[0]


@kernel("_thnn_fused_gru_cell")
def _fused_gru_cell(input_gates: Tensor, hidden_gates: Tensor, hidden: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """Follows _thnn_fused_gru_cell_cuda in cuda/RNN.cu, whose GRU_WORKSPACE_MULTIPLIER is 5."""
    kept = empty((hidden.shape[0], 5 * hidden.shape[1]), hidden.dtype)
    return empty(hidden.shape, hidden.dtype), kept


@kernel("_thnn_fused_gru_cell_backward")
def _fused_gru_cell_backward(of_hidden: Tensor, kept: Tensor, biased: bool) -> tuple[Tensor | None, ...]:
    """Follows _thnn_fused_gru_cell_backward_cuda in cuda/RNN.cu."""
    batch, width = of_hidden.shape
    of_gates = [empty((batch, 3 * width), kept.dtype) for _ in range(2)]
    return *of_gates, empty((batch, width), kept.dtype), *(each.sum(0) if biased else None for each in of_gates)


def _checked_unless_packed(check: Any) -> Any:
    """Wraps a layer's check of its arguments to skip a packed sequence's states, which would pin the batch size."""

    def checked(module: Any, data: Tensor, states: Any, batch_sizes: Tensor | None) -> None:
        return check(module, data, states, None) if batch_sizes is None else module.check_input(data, batch_sizes)

    return checked


def install() -> None:
    for kind in (torch.nn.RNNBase, torch.nn.LSTM):
        patch(kind, "check_forward_args", _checked_unless_packed(require(kind, "check_forward_args")))
    patch(torch.nn.RNNBase, "flatten_parameters", _flatten_parameters)
    packing.install()
