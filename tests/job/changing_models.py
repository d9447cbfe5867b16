"""Models that do not stay as they were after an update."""

import collections
import itertools

import torch
from torch import nn

GIB = 2**30


class Block(nn.Linear):
    pass


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = Block(64, 256), Block(256, 64)

    def forward(self, x):
        hidden = self.first(x)
        self.also(hidden)
        return self.last(hidden).float().square().mean()

    def also(self, hidden):
        pass


def spike(hidden):
    hidden.new_empty(GIB, dtype=torch.uint8)


class OwnCounter(Base):
    step = 0

    def also(self, hidden):
        self.step += 1
        if self.step == 3000:
            spike(hidden)


class ClassCounter(Base):
    step = 0

    def also(self, hidden):
        type(self).step += 1
        if type(self).step == 3000:
            spike(hidden)


class ClosureCounter(Base):
    def __init__(self):
        super().__init__()
        step = 0

        def also(hidden):
            nonlocal step
            step += 1
            if step == 3000:
                spike(hidden)

        self.also = also


class IteratorCounter(Base):
    def __init__(self):
        super().__init__()
        self.steps = itertools.count(1)

    def also(self, hidden):
        if next(self.steps) == 3000:
            spike(hidden)


class Keeps(Base):
    def __init__(self, most=None, when="training"):
        super().__init__()
        self.kept, self.when = collections.deque(maxlen=most), when

    def also(self, hidden):
        if self.training == (self.when == "training"):
            self.kept.append(hidden.new_empty(2**20, dtype=torch.uint8))  # the leak
