"""Speech and recurrent models written as people write their own."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class ConformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.attention = nn.MultiheadAttention(width, 4, dropout=0.1, batch_first=True)
        self.convolution = nn.Sequential(
            nn.Conv1d(width, 2 * width, 1),
            nn.GLU(1),
            nn.Conv1d(width, width, 31, padding=15, groups=width),
            nn.BatchNorm1d(width),
            nn.SiLU(),
            nn.Conv1d(width, width, 1),
        )
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.SiLU(), nn.Dropout(0.1), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norms[0](x)
        x = x + self.attention(normed, normed, normed)[0]
        x = x + self.convolution(self.norms[1](x).transpose(1, 2)).transpose(1, 2)
        return x + 0.5 * self.mlp(self.norms[2](x))


class Conformer(nn.Module):
    """Takes `[batch, frames, 80]`."""

    def __init__(self, width: int = 256, layers: int = 4, classes: int = 500) -> None:
        super().__init__()
        self.subsample = nn.Sequential(nn.Conv2d(1, 64, 3, 2), nn.ReLU(), nn.Conv2d(64, 64, 3, 2), nn.ReLU())
        self.project, self.head = nn.Linear(64 * 19, width), nn.Linear(width, classes)
        self.blocks = nn.Sequential(*(ConformerBlock(width) for _ in range(layers)))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        x = self.subsample(features.unsqueeze(1)).transpose(1, 2).flatten(2)
        return self.head(self.blocks(self.project(x)))


class PackedListener(nn.Module):
    """Bidirectional LSTMs with projections over packed features."""

    def __init__(self, hidden: int = 640, classes: int = 1000) -> None:
        super().__init__()
        self.rnn = nn.LSTM(80, hidden, 3, batch_first=True, bidirectional=True, proj_size=hidden // 2)
        self.head = nn.Linear(hidden, classes)

    def forward(self, features: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        packed = pack_padded_sequence(features, lengths, batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0])


class WordModel(nn.Module):
    """A language model on any of cuDNN's recurrent layers, with tied weights."""

    def __init__(self, kind: str, hidden: int = 1024, vocabulary: int = 33278) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, hidden), nn.Linear(hidden, vocabulary)
        self.rnn = getattr(nn, kind)(hidden, hidden, 2, batch_first=True, dropout=0.2)
        self.head.weight = self.embedding.weight

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        return self.head(F.dropout(self.rnn(self.embedding(words))[0], 0.2, self.training))


class Speller(nn.Module):
    """A GRU cell that attends to the encoder's frames once for each token."""

    def __init__(self, hidden: int = 512, classes: int = 5000) -> None:
        super().__init__()
        self.encoder = nn.GRU(80, hidden, 2, batch_first=True)
        self.embedding, self.cell = nn.Embedding(classes, hidden), nn.GRUCell(2 * hidden, hidden)
        self.score, self.head = nn.Linear(hidden, 1), nn.Linear(hidden, classes)

    def forward(self, features: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        memory = self.encoder(features)[0]
        state, states = memory[:, -1], []
        for embedded in self.embedding(tokens).unbind(1):
            weights = self.score(torch.tanh(memory + state[:, None])).softmax(1)
            state = self.cell(torch.cat((embedded, (weights * memory).sum(1)), 1), state)
            states.append(state)
        return self.head(torch.stack(states, 1))
