"""Small models, each with one trait that the analysis must notice in a real trace."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


class Stack(nn.Module):
    def __init__(self, width=256, layers=4, classes=32):
        super().__init__()
        self.first = nn.Linear(80, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.last = nn.Linear(width, classes)

    def forward(self, x):
        return self.last(self.blocks(self.first(x)))


class Leaky(Stack):
    def __init__(self):
        super().__init__(layers=1)
        self.seen = []

    def forward(self, x):
        self.seen.append(x * 2)  # the leak
        return super().forward(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.last = nn.LSTM(80, 512, 2, batch_first=True), nn.Linear(512, 32)

    def forward(self, x):
        return self.last(self.lstm(x)[0])


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(nn.Conv2d(1, 32, 3, padding=1), nn.Conv2d(32, 1, 3, padding=1))

    def forward(self, x):
        return self.convolutions(x[:, None])[:, 0]


class Mismatched(Stack):
    def forward(self, x):
        return torch.cat([x, x[0]])  # the mistake
