"""DeepSpeech2: two convolutions over a spectrogram, a stack of bidirectional recurrent layers, and a CTC head."""

from torch import Tensor, nn


class RecurrentBlock(nn.Module):
    """Takes and gives [time, batch, width]. The two directions are summed.

    The `rnn` cell is the paper's: a normalised projection, a ReLU RNN and a clamp. The other is `lstm`.
    """

    def __init__(self, cell: str, width: int, hidden: int, normalise: bool) -> None:
        super().__init__()
        self.before = nn.Sequential(nn.BatchNorm1d(width) if normalise else nn.Identity())
        self.rnn: nn.RNNBase
        if cell == "rnn":
            self.before.extend([nn.Linear(width, hidden, bias=False), nn.BatchNorm1d(hidden)])
            self.rnn = nn.RNN(hidden, hidden, nonlinearity="relu", bidirectional=True, bias=False)
        else:
            self.rnn = nn.LSTM(width, hidden, bidirectional=True, bias=False)
        self.after = nn.Hardtanh(0, 20) if cell == "rnn" else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x, _ = self.rnn(self.before(x.flatten(0, 1)).unflatten(0, x.shape[:2]))
        return self.after(x).unflatten(2, (2, -1)).sum(2)


class DeepSpeech2(nn.Module):
    def __init__(
        self,
        bins: int = 161,
        cell: str = "rnn",
        layers: int = 7,
        hidden: int = 1760,
        second_stride: tuple[int, int] = (1, 2),
        classes: int = 29,
    ) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(1, 32, (41, 11), stride=2),
            nn.BatchNorm2d(32),
            nn.Hardtanh(0, 20, inplace=True),
            nn.Conv2d(32, 32, (21, 11), stride=second_stride),
            nn.BatchNorm2d(32),
            nn.Hardtanh(0, 20, inplace=True),
        )
        bins = ((bins - 41) // 2 + 1 - 21) // second_stride[0] + 1
        widths = [32 * bins] + [hidden] * (layers - 1)
        self.blocks = nn.Sequential(*(RecurrentBlock(cell, width, hidden, i > 0) for i, width in enumerate(widths)))
        self.head = nn.Sequential(nn.BatchNorm1d(hidden), nn.Linear(hidden, classes, bias=False))

    def forward(self, spectrogram: Tensor) -> Tensor:
        """From [batch, 1, bins, frames] to [batch, time, classes]."""
        x = self.blocks(self.convolutions(spectrogram).flatten(1, 2).permute(2, 0, 1).contiguous())
        return self.head(x.flatten(0, 1)).unflatten(0, x.shape[:2]).transpose(0, 1)
