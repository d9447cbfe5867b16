"""Memory that grows, with and without a cap, and tensors that are kept for a length."""

import collections
import functools

import torch
from torch import Tensor

from tools.traps.base import WIDTH, Net, attend, trap

RISING = [512, 512, 600, 4096, 700, 1024, 5000, 512]
MANY = [1024 + 8 * step for step in range(40)]


@trap([256, 2048, 512, 1024] * 100)
class CatOfVaryingLengths(Net):
    def prepare(self) -> None:
        self.seen = torch.zeros(0, WIDTH, device="cuda")

    def then(self, h: Tensor) -> Tensor:
        self.seen = torch.cat([self.seen, h.detach().flatten(0, 1)])
        return h


@trap([32] * 400)
class SquareOfABank(Net):
    def prepare(self) -> None:
        self.bank = torch.zeros(0, WIDTH, device="cuda")

    def then(self, h: Tensor) -> Tensor:
        self.bank = torch.cat([self.bank, h.detach()[0]])
        return h + (self.bank @ self.bank.T).mean()


@trap([256] * 500)
class StackOfAList(Net):
    def prepare(self) -> None:
        self.seen = []

    def then(self, h: Tensor) -> Tensor:
        self.seen.append(h.detach())
        return h + torch.stack(self.seen).mean()


@trap(80)
class ListWithPop(Net):
    def prepare(self) -> None:
        self.recent = []

    def then(self, h: Tensor) -> Tensor:
        self.recent.append(h.detach())
        if len(self.recent) > 50:
            self.recent.pop(0)
        return h


@trap([64] * 1500)
class LongListWithPop(Net):
    def prepare(self) -> None:
        self.recent = []

    def then(self, h: Tensor) -> Tensor:
        self.recent.append(h.detach())
        if len(self.recent) > 1000:
            self.recent.pop(0)
        return h


@trap(60)
class SlicedList(Net):
    def prepare(self) -> None:
        self.recent = []

    def then(self, h: Tensor) -> Tensor:
        self.recent = [*self.recent, h.detach()][-20:]
        return h + torch.cat(self.recent).mean()


@trap([64] * 1500)
class LongDeque(Net):
    def prepare(self) -> None:
        self.recent = collections.deque(maxlen=1000)

    def then(self, h: Tensor) -> Tensor:
        self.recent.append(h.detach())
        return h


@trap([16] * 1500)
class LongCappedBank(Net):
    def prepare(self) -> None:
        self.bank = torch.zeros(0, WIDTH, device="cuda")

    def then(self, h: Tensor) -> Tensor:
        self.bank = torch.cat([h.detach().flatten(0, 1), self.bank])[:65536]
        return h.mean(1) @ self.bank.T


@trap(96, training={"gradient_accumulation": 8})
class DequeUnderAccumulation(Net):
    def prepare(self) -> None:
        self.recent = collections.deque(maxlen=30)

    def then(self, h: Tensor) -> Tensor:
        self.recent.append(h.detach())
        return h


@trap(100)
class EmptiedPile(Net):
    def prepare(self) -> None:
        self.pile = []

    def then(self, h: Tensor) -> Tensor:
        self.pile.append(h.detach())
        if len(self.pile) == 25:
            self.last, self.pile = torch.cat(self.pile).std(), []
        return h


@trap(60)
class RingOfSlots(Net):
    def prepare(self) -> None:
        self.slots, self.step = {}, 0

    def then(self, h: Tensor) -> Tensor:
        self.step += 1
        self.slots[self.step % 24] = h.detach()
        return h


@trap(40)
class GraphKeptInASum(Net):
    def prepare(self) -> None:
        self.total = 0

    def then(self, h: Tensor) -> Tensor:
        self.total = self.total + attend(h).mean()
        return h


@trap(MANY, "over")
class MaskForEachLength(Net):
    def prepare(self) -> None:
        self.masks = {}

    def then(self, h: Tensor) -> Tensor:
        length = h.shape[1]
        if length not in self.masks:
            self.masks[length] = torch.ones(length, length, device=h.device)
        return self.masks[length] @ h


@trap(MANY)
class FourMasks(Net):
    def prepare(self) -> None:
        self.mask = functools.lru_cache(4)(lambda length: torch.ones(length, length, device="cuda"))

    def then(self, h: Tensor) -> Tensor:
        return self.mask(h.shape[1]) @ h


@trap(RISING)
class MaskOfTheLastLength(Net):
    def prepare(self) -> None:
        self.mask = torch.zeros(0, 0)

    def then(self, h: Tensor) -> Tensor:
        if self.mask.shape[0] != h.shape[1]:
            self.mask = torch.ones(h.shape[1], h.shape[1], device=h.device).triu()
        return self.mask @ h


@trap(RISING, "over")
class TableWithRoomToSpare(Net):
    def prepare(self) -> None:
        self.table = torch.zeros(0, 0)

    def then(self, h: Tensor) -> Tensor:
        length = h.shape[1]
        if length > self.table.shape[0]:
            self.table = torch.ones(2 * length, 8192, device=h.device)
        return h + self.table[:length, :WIDTH]


@trap(RISING)
class TableFromSetUp(Net):
    def prepare(self) -> None:
        self.register_buffer("table", torch.ones(1024, 1024))

    def then(self, h: Tensor) -> Tensor:
        length = h.shape[1]
        if length > self.table.shape[0]:
            self.table = torch.ones(length, length, device=h.device).triu()
        return self.table[:length, :length] @ h


@trap(evaluation={"dims": {"t": 8192}, "steps": 2})
class TableInEvaluation(Net):
    def prepare(self) -> None:
        self.table = torch.zeros(0, 0)

    def then(self, h: Tensor) -> Tensor:
        length = h.shape[1]
        if length > self.table.shape[0]:
            self.table = torch.ones(length, length, device=h.device)
        return h + self.table[0, 0]
