"""The training loop that a config means."""

import copy
from typing import Any

import torch

from tools.mockcuda.values import true_values
from tools.reference.real.batches import Sizes, evaluation_batches, evaluation_dims, training_epochs
from tools.reference.real.case import Case
from tools.reference.real.distributed import distribute
from tools.reference.real.losses import chosen_output, compute_loss
from tools.reference.real.model import build_model, make_optimizer
from tools.reference.real.tensors import HALF, make_tensors


class Run:
    def __init__(self, case: Case) -> None:
        self.case, self.training = case, case.section("training")
        if fraction := case.config["gpu"].get("memory_fraction"):
            torch.cuda.set_per_process_memory_fraction(float(fraction))
        model = build_model(case)
        self.ema = copy.deepcopy(model).requires_grad_(False) if self.training.get("ema") else None
        self.model = distribute(case, model)
        self.optimizer = make_optimizer(case, self.model)
        self.precision = self.training.get("precision", "fp32")
        self.scaler = torch.amp.GradScaler(enabled=self.precision == "fp16-mixed")
        self.accumulation = self.training.get("gradient_accumulation", 1)
        self.output: Any = None
        self.updated = False

    def train(self, position: dict[str, int]) -> None:
        """Keeps `position` at the epoch and step that is running."""
        evaluation, steps = self.case.config.get("evaluation"), 0
        every = (evaluation or {}).get("every")
        with true_values():
            for epoch, batches in enumerate(training_epochs(self.case), 1):
                for number, sizes in enumerate(batches, 1):
                    position.update(epoch=epoch, step=number)
                    self.step(sizes, update=number % self.accumulation == 0)
                    steps += 1
                    last = steps == self.training.get("max_steps")
                    if evaluation is not None and (steps % every == 0 if every else last or number == len(batches)):
                        self.evaluate()
                    if last:
                        return

    def autocast(self) -> torch.autocast:
        mixed = self.precision.endswith("-mixed")
        return torch.autocast("cuda", HALF[self.precision[:4]] if mixed else None, enabled=mixed)

    def zero_grad(self, moment: str) -> None:
        if self.updated and self.training.get("zero_grad", "after_step") == moment:
            self.optimizer.zero_grad(set_to_none=self.training.get("set_to_none", True))
            self.updated = False

    def step(self, sizes: Sizes, update: bool) -> None:
        keep_output, dims = self.training.get("keep_output", "until_next_forward"), self.case.section("dims")
        self.zero_grad("before_forward")
        inputs = make_tensors(self.case, "inputs", sizes, dims)
        targets = make_tensors(self.case, "targets", sizes, dims)
        with self.autocast():
            self.output = self.model(**inputs)
            loss = compute_loss(self.case, self.output, targets)
        if keep_output == "until_loss":
            self.output = None
        self.zero_grad("before_backward")
        self.scaler.scale(loss / self.accumulation if self.accumulation > 1 else loss).backward()
        if update:
            self.update()
        if keep_output == "until_step_end":
            self.output = None

    def update(self) -> None:
        if "clip_grad_norm" in self.training:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.training["clip_grad_norm"])
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if not self.optimizer.state and not isinstance(self.optimizer, torch.optim.SGD):
            raise RuntimeError("the optimizer did not step")
        self.updated = True
        self.zero_grad("after_step")
        if self.ema is not None:
            with torch.no_grad():
                torch._foreach_lerp_(list(self.ema.parameters()), list(self.model.parameters()), 0.001)

    def evaluate(self) -> None:
        kept: dict[str, torch.Tensor] = {}
        self.model.eval()
        with torch.set_grad_enabled(not self.case.section("evaluation").get("no_grad", True)):
            for sizes in evaluation_batches(self.case):
                self.evaluate_batch(sizes, kept)
        self.model.train()

    def evaluate_batch(self, sizes: Sizes, kept: dict[str, torch.Tensor]) -> None:
        dims = evaluation_dims(self.case)
        inputs = make_tensors(self.case, "inputs", sizes, dims)
        targets = make_tensors(self.case, "targets", sizes, dims)
        with self.autocast():
            output = self.model(**inputs)
            if self.case.section("evaluation").get("keep_outputs") and self.precision.endswith("-mixed"):
                from accelerate.utils import convert_to_fp32  # what the Trainer wraps around the model's forward

                output = convert_to_fp32(output)
            loss = compute_loss(self.case, output, targets)
        if self.case.section("evaluation").get("keep_outputs"):
            logits = output.logits if hasattr(output, "logits") else chosen_output(self.case, output)
            for name, tensor in (("logits", logits), ("labels", {**inputs, **targets}["labels"])):
                kept[name] = concatenate(kept[name], tensor.detach()) if name in kept else tensor.detach()
        del loss


def concatenate(kept: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Pads the second dimension to the longer of the two, as the Hugging Face Trainer does."""
    if kept.ndim == 1 or kept.shape[1] == new.shape[1]:
        return torch.cat((kept, new))
    both = kept.new_full((len(kept) + len(new), max(kept.shape[1], new.shape[1]), *kept.shape[2:]), -100)
    both[: len(kept), : kept.shape[1]] = kept
    both[len(kept) :, : new.shape[1]] = new
    return both
