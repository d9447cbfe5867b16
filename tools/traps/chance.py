"""Random draws that decide a branch or a size."""

import random

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tools.traps.base import WIDTH, Net, attend, trap


def resized(h: Tensor, length: int) -> Tensor:
    return attend(functional.interpolate(h.mT, size=length).mT)


@trap(40)
class ChoiceOfSizes(Net):
    def then(self, h: Tensor) -> Tensor:
        return resized(h, random.choice([512, 3072, 1024]))


@trap(40)
class IndexIntoSizes(Net):
    def then(self, h: Tensor) -> Tensor:
        return resized(h, [512, 3072, 1024, 256][random.randint(0, 3)])


@trap(40)
class OwnRandom(Net):
    def prepare(self) -> None:
        self.random = random.Random()

    def then(self, h: Tensor) -> Tensor:
        return attend(h) if self.random.random() < 0.3 else h


@trap(60)
class MiddleOfAChain(Net):
    def then(self, h: Tensor) -> Tensor:
        draw = random.random()
        if draw < 0.3:
            return h
        elif draw < 0.6:
            return attend(h)
        return h.relu()


@trap(40)
class NumpyGenerator(Net):
    def prepare(self) -> None:
        self.generator = np.random.default_rng()

    def then(self, h: Tensor) -> Tensor:
        return resized(h, 1024 * int(self.generator.integers(1, 4)))


@trap(40)
class NumpyChoice(Net):
    def then(self, h: Tensor) -> Tensor:
        return resized(h, int(np.random.choice([512, 3072], p=[0.7, 0.3])))


@trap(60)
class NumpyLayerDrop(Net):
    def then(self, h: Tensor) -> Tensor:
        for dropped in np.random.rand(2) > 0.3:
            h = h if dropped else attend(h)
        return h


@trap(40)
class TorchRandint(Net):
    def then(self, h: Tensor) -> Tensor:
        for _ in range(torch.randint(1, 4, (1,)).item()):
            h = attend(h)
        return h


@trap(60)
class TorchUniformInPlace(Net):
    def then(self, h: Tensor) -> Tensor:
        for draw in torch.empty(2).uniform_():
            h = attend(h) if draw < 0.6 else h
        return h


@trap(40)
class TorchMultinomial(Net):
    def then(self, h: Tensor) -> Tensor:
        return resized(h, [512, 3072, 1024][torch.multinomial(torch.ones(3), 1).item()])


@trap(40)
class TorchPermutation(Net):
    def then(self, h: Tensor) -> Tensor:
        return resized(h, [512, 3072, 1024][int(torch.randperm(3)[0])])


@trap(40)
class DrawOnTheCard(Net):
    def then(self, h: Tensor) -> Tensor:
        return attend(h) if torch.rand(1).to(h.device) < 0.3 else h


@trap(200)
class ScaleFactor(Net):
    def then(self, h: Tensor) -> Tensor:
        return attend(functional.interpolate(h.mT, scale_factor=1 / random.uniform(1, 1.3)).mT)


@trap([64] * 300)
class RandomCrop(Net):
    def then(self, h: Tensor) -> Tensor:
        return attend(h.repeat(1, 32, 1)[:, 32 * random.randint(0, h.shape[1] // 2) :])


@trap(60, "over")
class PoissonRounds(Net):
    def then(self, h: Tensor) -> Tensor:
        for _ in range(np.random.poisson(1)):
            h = attend(h)
        return h


@trap(40)
class ShuffledBranches(Net):
    def then(self, h: Tensor) -> Tensor:
        ways = [torch.relu, attend, torch.tanh]
        random.shuffle(ways)
        return ways[0](h)


@trap(40)
class StateOfEveryHead(Net):
    def prepare(self) -> None:
        self.heads = nn.ModuleList(nn.Linear(WIDTH, 65536) for _ in range(3))

    def then(self, h: Tensor) -> Tensor:
        return random.choice(self.heads)(h.mean(1))


@trap(200)
class TwoRareDraws(Net):
    def then(self, h: Tensor) -> Tensor:
        if random.random() < 0.5 and random.random() > 0.5:
            return attend(h)
        return h


@trap()
class WaitsForAnotherDraw(Net):
    def then(self, h: Tensor) -> Tensor:
        first = second = random.randrange(100)
        while second == first:
            second = random.randrange(100)
        return h
