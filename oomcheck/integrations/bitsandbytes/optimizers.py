"""The state that bitsandbytes' 8-bit and paged AdamW keep. Their kernels work in place; these update nothing."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from oomcheck.guesses import stated
from oomcheck.tracing.annotator import annotator

_BLOCK = 256
_LEAST_QUANTISED = 4096
_LEAST_PAGED = 100_000
PAGED = (
    "A paged optimizer's state is not counted: the driver moves it to host memory when the card fills, "
    "which slows the step. nvidia-smi shows it while there is room."
)


class SmallAdamW(Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        bits: int,
        paged: bool,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "bits": bits})
        self.paged = paged
        if bits == 8:
            annotator().guess(
                stated(
                    "8-bit AdamW is counted by a rule that follows bitsandbytes: two bytes a parameter, and eight for "
                    "small tensors and, as the Hugging Face Trainer has it, for embeddings."
                )
            )
        if paged:
            annotator().guess(stated(PAGED))

    def _moment(self, weight: Tensor, bits: int) -> list[Tensor]:
        """The values and the block scales of one of a weight's moments. Paged values take no room."""
        count = weight.numel()
        quantised = bits == 8 and count >= _LEAST_QUANTISED
        resident = 0 if self.paged and count >= _LEAST_PAGED else count
        values = weight.new_zeros((resident,), dtype=torch.uint8 if quantised else torch.float32)
        return [values, weight.new_zeros((-(-count // _BLOCK) if quantised else 0,), dtype=torch.float32)]

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and not self.state[parameter]:
                    local = getattr(parameter, "_local_tensor", parameter)
                    self.state[parameter] = {name: self._moment(local, group["bits"]) for name in ("mean", "square")}


KINDS: dict[str, dict[str, Any]] = {
    "adamw_8bit": {"bits": 8, "paged": False},
    "paged_adamw": {"bits": 32, "paged": True},
    "paged_adamw_8bit": {"bits": 8, "paged": True},
}
