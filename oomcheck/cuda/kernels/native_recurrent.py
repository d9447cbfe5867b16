"""An LSTM or GRU with cuDNN switched off: one fused cell for each step. Meta tensors would get unfused ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

from oomcheck.cuda.rules import aten

State = tuple[Tensor, ...]
"""The hidden state, and for an LSTM the memory."""


def _step(data: Tensor, state: State, weights: Sequence[Tensor], biased: bool) -> State:
    """Follows LSTMCell and GRUCell in RNN.cpp."""
    gates = data @ weights[0].t(), state[0] @ weights[1].t()
    biases = weights[2:4] if biased else ()
    if len(state) == 1:
        return aten._thnn_fused_gru_cell.default(*gates, state[0], *biases)[:1]
    hidden, memory = aten._thnn_fused_lstm_cell.default(*gates, state[1], *biases)[:2]
    return hidden @ weights[-1].t() if len(weights) % 2 else hidden, memory


def _direction(steps: Sequence[Tensor], state: State, weights: Sequence[Tensor], biased: bool) -> tuple[Tensor, State]:
    """Follows FullLayer in RNN.cpp. Running backward in time takes the same memory."""
    outputs = []
    for data in steps:
        state = _step(data, state, weights, biased)
        outputs.append(state[0])
    return torch.stack(outputs), state


def run(
    data: Tensor,
    initial: State,
    weights: Sequence[Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """The output and the final states. Follows apply_layer_stack in RNN.cpp."""
    data, directions = data.transpose(0, 1) if batch_first else data, 1 + bidirectional
    states = list(zip(*(each.unbind() for each in initial), strict=True))
    group = len(weights) // len(states)
    for layer in range(layers):
        steps, outputs = data.unbind(), []
        for index in range(layer * directions, (layer + 1) * directions):
            output, states[index] = _direction(steps, states[index], weights[index * group :][:group], biased)
            outputs.append(output)
        data = torch.cat(outputs, -1) if bidirectional else output
        del steps, outputs, output
        if layer < layers - 1:
            data = torch.dropout(data, dropout, train)
    return data.transpose(0, 1) if batch_first else data, *map(torch.stack, zip(*states, strict=True))
