"""Recurrent layers and cells."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tools.operators.case import floats, layer

SEQUENCE, ROWS = floats(50, 32, 512), floats(256, 512)


class Packed(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn = nn.LSTM(512, 256, bidirectional=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        packed = pack_padded_sequence(x, torch.arange(19, 51), enforce_sorted=False)
        return pad_packed_sequence(self.rnn(packed)[0])[0]


CASES = {
    "lstm": layer(lambda: nn.LSTM(512, 512, 2), SEQUENCE),
    "lstm_bidirectional": layer(lambda: nn.LSTM(512, 512, bidirectional=True), SEQUENCE),
    "lstm_batch_first": layer(lambda: nn.LSTM(512, 512, batch_first=True), SEQUENCE),
    "lstm_projection": layer(lambda: nn.LSTM(512, 1024, proj_size=256), SEQUENCE),
    "lstm_no_bias": layer(lambda: nn.LSTM(512, 512, bias=False), SEQUENCE),
    "lstm_packed": layer(Packed, SEQUENCE),
    "gru": layer(lambda: nn.GRU(512, 512, 2), SEQUENCE),
    "rnn": layer(lambda: nn.RNN(512, 512, 2), SEQUENCE),
    "lstm_cell": layer(lambda: nn.LSTMCell(512, 1024), ROWS),
    "gru_cell": layer(lambda: nn.GRUCell(512, 1024), ROWS),
    "rnn_cell": layer(lambda: nn.RNNCell(512, 1024), ROWS),
}
