"""What the traps share: a small network, a hungry detour, and the decorator that lists a trap with its config."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

KINDS = ("chance", "values", "hidden", "growth", "later")
WIDTH, BATCH, LENGTH = 256, 4, 2048
GPU = {"name": "a100-40gb", "memory": "16GiB", "cudnn_scratch_scale": 0}
on_mock = False


@dataclass(frozen=True)
class Trap:
    factory: str
    lengths: Sequence[int]
    """One for each step."""
    keys: dict[str, Any] = field(default_factory=dict)
    expected: str = "close"
    """`close`; `over`, where the figure is an upper bound; or `doubt`."""
    value: int = 0
    """What its integer inputs hold in a script, which has real data: the value that `truly` gives them."""

    def config(self, folder: Path) -> dict[str, Any]:
        file = folder / f"{self.factory.rpartition(':')[2]}.csv"
        file.write_text("t\n" + "".join(f"{length}\n" * BATCH for length in self.lengths))
        return {
            "model": {"factory": self.factory},
            "batch_size": BATCH,
            "dims": {"t": {"column": "t"}},
            "data": {"file": str(file), "sampler": "sequential"},
            "gpu": GPU,
            **self.keys,
            "inputs": {"x": {"shape": ["batch", "t", WIDTH]}, **self.keys.get("inputs", {})},
        }


_traps: dict[str, Trap] = {}


def trap(
    steps: int | Sequence[int] = 4, expected: str = "close", value: int = 0, **keys: Any
) -> Callable[[type], type]:
    """`steps` is their number, or the length at each. `keys` go into the config."""

    def listed(model: type) -> type:
        lengths = [LENGTH] * steps if isinstance(steps, int) else steps
        _traps[model.__name__] = Trap(f"{model.__module__}:{model.__name__}", lengths, keys, expected, value)
        return model

    return listed


def every_trap() -> dict[str, Trap]:
    for kind in KINDS:
        importlib.import_module(f"tools.traps.{kind}")
    return _traps


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)
        self.prepare()

    def prepare(self) -> None:
        pass

    def forward(self, x: Tensor, **inputs: Tensor) -> Tensor:
        return self.then(self.layer(x), **inputs).mean()

    def then(self, h: Tensor) -> Tensor:
        return h


def attend(h: Tensor) -> Tensor:
    """Needs several times what the rest of a step does."""
    return (h @ h.mT).softmax(-1) @ h


def truly(tensor: Tensor, value: float) -> Tensor:
    """The mock GPU computes nothing, so there the tensor gets a value that it could have. oomcheck is not told."""
    return torch.full_like(tensor, value) if on_mock else tensor.clone()
