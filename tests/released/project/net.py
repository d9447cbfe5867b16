"""A model that can be made to leak, to ask for the free memory (which is a doubt), or to fail."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, leaks=False, asks=False, fails=False):
        super().__init__()
        self.leaks, self.asks, self.fails, self.kept = leaks, asks, fails, []
        self.layers = nn.Sequential(nn.Linear(256, 2048), nn.ReLU(), nn.Linear(2048, 256))

    def forward(self, x):
        if self.fails:
            raise RuntimeError("this model does not run")
        y = self.layers(x)
        if self.leaks:
            self.kept.append(y.detach())
        if self.asks:
            torch.cuda.mem_get_info()
        return y
