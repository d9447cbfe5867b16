"""Jobs that do something else at a later step."""

import itertools

import torch
from torch import Tensor, nn

from tools.traps.base import LENGTH, WIDTH, Net, attend, trap

calls = 0


@trap(40)
class EverySixteenth(Net):
    def prepare(self) -> None:
        self.step = 0

    def then(self, h: Tensor) -> Tensor:
        self.step += 1
        return attend(h) if self.step % 16 == 0 else h


@trap(100)
class RareHeadWithState(Net):
    def prepare(self) -> None:
        self.step, self.head = 0, nn.Linear(WIDTH, 131072)

    def then(self, h: Tensor) -> Tensor:
        self.step += 1
        return self.head(h.mean(1)) if self.step % 20 == 0 else h


@trap(80)
class TwoPeriodsAtOnce(Net):
    def prepare(self) -> None:
        self.step = 0

    def then(self, h: Tensor) -> Tensor:
        self.step += 1
        if self.step % 7 == 0:
            h = attend(h)
        if self.step % 10 == 0:
            h = attend(h)
        return h


@trap([512] * 20 + [4096] + [512] * 426 + [3072] + [512] * 300)
class RareStepMeetsLongBatch(Net):
    def prepare(self) -> None:
        self.step = 0

    def then(self, h: Tensor) -> Tensor:
        self.step += 1
        return attend(h) if self.step % 64 == 0 else h


@trap(10)
class Alternating(Net):
    def prepare(self) -> None:
        self.step = 0

    def then(self, h: Tensor) -> Tensor:
        self.step += 1
        return attend(h) if self.step % 2 else h.relu()


@trap(50)
class AfterTheRunsEnd(Net):
    def prepare(self) -> None:
        self.step = 0

    def then(self, h: Tensor) -> Tensor:
        self.step += 1
        return attend(h) if self.step > 5000 else h


@trap(140)
class GradualUnfreezing(Net):
    def prepare(self) -> None:
        self.step = 0
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 2048), nn.ReLU(), nn.Linear(2048, WIDTH)) for _ in range(8)
        )

    def then(self, h: Tensor) -> Tensor:
        self.step += 1
        for index, block in enumerate(self.blocks):
            with torch.set_grad_enabled(self.step > 15 * (8 - index)):
                h = block(h)
        return self.layer(h)


@trap(30)
class CounterInABuffer(Net):
    def prepare(self) -> None:
        self.register_buffer("step", torch.zeros((), dtype=torch.long))

    def then(self, h: Tensor) -> Tensor:
        self.step += 1
        return attend(h) if self.step > 20 else h


@trap(30)
class CounterOnTheCpu(Net):
    def prepare(self) -> None:
        self.step = torch.tensor(0)

    def then(self, h: Tensor) -> Tensor:
        self.step += 1
        return attend(h) if self.step > 20 else h


@trap(40)
class GlobalCounter(Net):
    def then(self, h: Tensor) -> Tensor:
        global calls
        calls += 1
        return attend(h) if calls == 33 else h


@trap(40)
class IteratorCounter(Net):
    def prepare(self) -> None:
        self.steps = itertools.count()

    def then(self, h: Tensor) -> Tensor:
        return attend(h) if next(self.steps) in (25, 90) else h


@trap([512] * 59 + [2048] + [512] * 10)
class CounterThatRestarts(Net):
    def prepare(self) -> None:
        self.since = 0

    def then(self, h: Tensor) -> Tensor:
        self.since += 1
        if self.since >= 12:
            self.since = 0
            return attend(h)
        return h


@trap(300)
class Curriculum(Net):
    def prepare(self) -> None:
        self.step = 0

    def then(self, h: Tensor) -> Tensor:
        self.step += 1
        return attend(h[:, : min(256 * (1 + self.step // 20), LENGTH)])


@trap(60)
class RampedWeight(Net):
    def prepare(self) -> None:
        self.step = 0

    def then(self, h: Tensor) -> Tensor:
        self.step += 1
        weight = max(0.0, (self.step - 40) / 100)
        return h + weight * attend(h) if weight > 0 else h


@trap(80)
class DecayingTemperature(Net):
    def prepare(self) -> None:
        self.temperature = 1.0

    def then(self, h: Tensor) -> Tensor:
        self.temperature *= 0.98
        return attend(h) if self.temperature < 0.3 else h


@trap(410)
class Snapshots(Net):
    def prepare(self) -> None:
        self.step, self.snapshots = 0, []

    def then(self, h: Tensor) -> Tensor:
        self.step += 1
        if self.step % 10 == 0:
            self.snapshots.append(h.detach())
        return h


@trap(128, training={"gradient_accumulation": 8})
class LateUnderAccumulation(Net):
    def prepare(self) -> None:
        self.step = 0

    def then(self, h: Tensor) -> Tensor:
        self.step += 1
        return attend(h) if self.step == 101 else h


@trap(70)
class PhaseFromDivision(Net):
    def prepare(self) -> None:
        self.step = 0

    def then(self, h: Tensor) -> Tensor:
        self.step += 1
        return [torch.relu, attend, torch.tanh][min(self.step // 25, 2)](h)
