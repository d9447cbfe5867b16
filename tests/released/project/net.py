"""A model that can be made to leak, to loop until a value says stop (which is a doubt), or to fail."""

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
        while self.asks and y.mean() > 0.5:
            y = y / 2
        return y
