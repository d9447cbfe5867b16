"""Branches and sizes that follow values."""

import math

import numpy as np
import torch
from torch import Tensor

from tools.traps.base import Net, attend, trap, truly

INTEGERS = {"shape": ["batch"], "dtype": "int64"}
IDS = {"shape": ["batch", "t"], "dtype": "int64"}


def measure(h: Tensor, value: float) -> Tensor:
    return truly(h.detach().mean(), value)


@trap()
class FloatOfATensor(Net):
    def then(self, h: Tensor) -> Tensor:
        return attend(h) if float(measure(h, 0.1)) < 0.5 else h


@trap()
class RunningMean(Net):
    def prepare(self) -> None:
        self.mean = 0.0

    def then(self, h: Tensor) -> Tensor:
        self.mean = 0.9 * self.mean + 0.1 * measure(h, 100).item()
        return attend(h) if self.mean > 5 else h


@trap()
class Perplexity(Net):
    def then(self, h: Tensor) -> Tensor:
        return attend(h) if math.exp(measure(h, 5).item()) > 20 else h


@trap()
class MeanOfRecentLosses(Net):
    def prepare(self) -> None:
        self.losses = []

    def then(self, h: Tensor) -> Tensor:
        self.losses.append(measure(h, 9).item())
        return attend(h) if np.mean(self.losses[-3:]) > 4 else h


@trap()
class ThroughNumpy(Net):
    def then(self, h: Tensor) -> Tensor:
        return attend(h) if measure(h, 0.1).cpu().numpy() < 0.5 else h


@trap()
class TwoTestsOnALine(Net):
    def then(self, h: Tensor) -> Tensor:
        return attend(h) if measure(h, 3).item() > 2 and measure(h, 0.7).item() > 0.5 else h


@trap()
class BehindALighterSide(Net):
    def then(self, h: Tensor) -> Tensor:
        if measure(h, 3) > 2:
            if measure(h, 3) > 1:
                return attend(h)
            return h
        return h.relu()


@trap()
class ListOfFloats(Net):
    def then(self, h: Tensor) -> Tensor:
        return attend(h) if max(measure(h, 7)[None].tolist()) > 5 else h


@trap()
class CountAboveALimit(Net):
    def then(self, h: Tensor) -> Tensor:
        return attend(h) if truly((h > 0).sum(), 5000).item() > 100 else h


@trap(expected="doubt")
class LoopUntilSmall(Net):
    def then(self, h: Tensor) -> Tensor:
        rounds = 0
        while measure(h, 12 - rounds).item() > 0.5:
            h, rounds = attend(h), rounds + 1
        return h


@trap(expected="doubt")
class RoundsFromAFloat(Net):
    def then(self, h: Tensor) -> Tensor:
        for _ in range(int(measure(h, 3).item())):
            h = attend(h)
        return h


@trap(inputs={"labels": INTEGERS})
class LabelOfZero(Net):
    def then(self, h: Tensor, labels: Tensor) -> Tensor:
        return attend(h) if 0 in truly(labels, 0).tolist() else h


@trap(value=9, inputs={"labels": INTEGERS})
class HighestLabel(Net):
    def then(self, h: Tensor, labels: Tensor) -> Tensor:
        return attend(h) if truly(labels, 9).max().item() >= 5 else h


@trap(expected="doubt", value=20, inputs={"counts": INTEGERS})
class BoxesUnbounded(Net):
    def then(self, h: Tensor, counts: Tensor) -> Tensor:
        return h[:, :, None].repeat(1, 1, int(truly(counts, 20).max()), 1).relu()


@trap(value=20, inputs={"counts": {**INTEGERS, "max": 20}})
class BoxesBounded(Net):
    def then(self, h: Tensor, counts: Tensor) -> Tensor:
        return h[:, :, None].repeat(1, 1, int(truly(counts, 20).max()), 1).relu()


@trap(expected="doubt", value=9, inputs={"counts": INTEGERS})
class RepeatedByCounts(Net):
    def then(self, h: Tensor, counts: Tensor) -> Tensor:
        return torch.cat([each.expand(count, -1, -1) for each, count in zip(h, truly(counts, 9).tolist(), strict=True)])


@trap(expected="doubt", value=5000, inputs={"ids": IDS})
class OneHotOfLabels(Net):
    def then(self, h: Tensor, ids: Tensor) -> Tensor:
        return h + h.new_zeros(*ids.shape, truly(ids, 5000).max().item() + 1).sum()


@trap(inputs={"ids": IDS})
class CountOfPadding(Net):
    def then(self, h: Tensor, ids: Tensor) -> Tensor:
        return attend(h) if (truly(ids, 0) == 0).sum() > 0 else h


@trap(value=5, inputs={"ids": IDS})
class PadIdOfOne(Net):
    def then(self, h: Tensor, ids: Tensor) -> Tensor:
        return attend(h) if (truly(ids, 5) != 1).all() else h


@trap(expected="doubt", value=2, inputs={"tasks": INTEGERS})
class TaskFromInputs(Net):
    def then(self, h: Tensor, tasks: Tensor) -> Tensor:
        return [torch.relu, torch.tanh, attend][int(truly(tasks, 2)[0])](h)


@trap(inputs={"labels": INTEGERS})
class LoggedAccuracy(Net):
    def then(self, h: Tensor, labels: Tensor) -> Tensor:
        self.correct = int((h[:, 0].argmax(-1) == labels).sum())
        self.text = f"{h.mean().item():.3f}"
        return h
