"""The training loop that a config means."""

import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from oomcheck.config.references import resolve
from oomcheck.config.settings import Settings
from oomcheck.errors import InputError
from oomcheck.guesses import stated
from oomcheck.integrations.deepspeed import rule as deepspeed
from oomcheck.model_script import distributed, generation, losses, models, optimizers
from oomcheck.model_script.batches import BatchMaker
from oomcheck.model_script.deepspeed_engine import ZeroEngine
from oomcheck.model_script.libraries import DEEPSPEED
from oomcheck.model_script.task_inputs import usual_inputs
from oomcheck.tracing.annotator import SymbolValues, annotator


def _as_deepspeed_runs_it(settings: Settings) -> Settings:
    """The settings with mixed precision turned into half-precision weights and no autocast."""
    precision = settings.training.precision
    if not precision.endswith("-mixed"):
        return settings
    annotator().guess(
        stated(
            f"DeepSpeed's mixed precision is taken to be {precision[:4]} weights with fp32 masters, and no autocast."
        )
    )
    return settings.model_copy(update={"training": settings.training.model_copy(update={"precision": precision[:4]})})


def _as_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in models.HALF.values() else tensor


class ModelJob:
    def __init__(self, settings: Settings, libraries: Collection[str] = ()) -> None:
        """The `libraries` that are given run their own code, and the others are counted by rules."""
        strategy = settings.distributed and settings.distributed.strategy
        if strategy in deepspeed.STRATEGIES:
            settings = _as_deepspeed_runs_it(settings)
        self.settings, self.training = settings, settings.training
        torch.backends.cudnn.benchmark = self.training.cudnn_benchmark
        sharded, dtype = strategy in distributed.SHARDED, models.weights_dtype(settings.model, self.training)
        self.models = self._build_models(sharded, libraries)
        model, unwrapped = self.models["model"], list(self.models.values())
        self.batches = BatchMaker(
            settings, usual_inputs(settings, model) if settings.inputs is None else settings.inputs, dtype
        )
        self.ema = copy.deepcopy(model).requires_grad_(False) if self.training.ema and not sharded else None
        self.model = self.models["model"] = distributed.distribute(model, settings.distributed)
        self.optimizers = optimizers.build(settings.optimizer, model, libraries)
        self.zero: deepspeed.Zero | ZeroEngine | None = None
        if settings.distributed and strategy in deepspeed.STRATEGIES:
            if len(self.optimizers) > 1:
                remedy = "Return one, with a parameter group for each part."
                raise InputError("DeepSpeed takes only one optimizer", remedy, key="optimizer.factory")
            if DEEPSPEED in libraries:
                self.zero = ZeroEngine(model, self.optimizers[0], settings.distributed, self.training, dtype)
                self.model = self.zero.model
            else:
                self.zero = deepspeed.wrap(model, self.optimizers[0], settings.distributed, dtype)
        self.models |= {name: models.compiled(self.models[name], False) for name in settings.models}
        self.model = self.models["model"] = models.compiled(self.model, self.training.compile)
        self._followed: list[Tensor] = self.zero.masters if self.zero and sharded else [*self.model.parameters()]
        self._average = self._averaged_weights()
        self.scaler = torch.amp.GradScaler(enabled=self.training.precision == "fp16-mixed")
        self._loss = losses.loss_function(settings.loss)
        step = self.training.step_function
        self._step_function = resolve(step, "training.step_function") if step else None
        own_optimizers = [each for each in self.optimizers if optimizers.is_own(settings.optimizer, each)]
        self.own_parts = [*unwrapped, *own_optimizers, self._loss, self._step_function, self.batches.function]
        """All that may hold state of the user's from one step to the next."""
        self._output: Any = None
        self._updated = False

    def _build_models(self, sharded: bool, libraries: Collection[str]) -> dict[str, nn.Module]:
        settings = self.settings
        built = {"model": models.build_main(settings, libraries, sharded=sharded)}
        built |= {name: models.build_other(name, settings, libraries) for name in settings.models}
        annotator().built(built)
        models.quantize(built["model"], settings.model, self.training, "model")
        for name, spec in settings.models.items():
            models.quantize(built[name], spec, self.training, f"models.{name}")
            if sharded:
                annotator().guess(stated(f"`models.{name}` is not sharded: every card holds all of it."))
        return built

    def _averaged_weights(self) -> list[Tensor]:
        if self.ema is not None:
            return list(self.ema.parameters())
        return [weight.detach().clone() for weight in self._followed] if self.training.ema else []

    def _autocast(self) -> torch.autocast:
        precision = self.training.precision
        mixed = precision.endswith("-mixed")
        return torch.autocast("cuda", models.HALF[precision[:4]] if mixed else None, enabled=mixed)

    def _forward(self, inputs: Any, targets: Mapping[str, Tensor]) -> Any:
        if self._step_function:
            return self._step_function(self.models, {**inputs, **targets} if targets else inputs)
        if isinstance(inputs, Mapping):
            return self.model(**inputs)
        return self.model(*inputs) if isinstance(inputs, tuple) else self.model(inputs)

    def _loss_of(self, output: Any, targets: Mapping[str, Tensor]) -> Tensor:
        if not self._step_function:
            output = self._loss(losses.choose_output(output, self.settings.model.output), **targets)
        return losses.own_loss(output)

    def _zero_grad(self, when: str) -> None:
        if self._updated and self.training.zero_grad == when:
            for optimizer in self.optimizers:
                optimizer.zero_grad(set_to_none=self.training.set_to_none)
            self._updated = False

    def _fetch(self, sizes: SymbolValues) -> tuple[Any, dict[str, Tensor]]:
        with annotator().fetching():
            return self.batches.inputs(sizes), self.batches.targets(sizes)

    def step(self, sizes: SymbolValues, *, update: bool) -> None:
        training = self.training
        self._zero_grad("before_forward")
        inputs, targets = self._fetch(sizes)
        with self._autocast():
            self._output = self._forward(inputs, targets)
            loss = self._loss_of(self._output, targets)
        if training.keep_output == "until_loss":
            self._output = None
        self._zero_grad("before_backward")
        accumulation = training.gradient_accumulation
        if isinstance(self.zero, ZeroEngine):
            self.zero.backward(loss, update)
        else:
            self.scaler.scale(loss / accumulation if accumulation > 1 else loss).backward()
        if isinstance(self.zero, deepspeed.Zero):
            self.zero.after_backward(update)
        if update:
            self._update()
        if training.keep_output == "until_step_end":
            self._output = None

    def _step_optimizer(self) -> None:
        if self.training.clip_grad_norm:
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            distributed.clip_gradients(self.model, self.training.clip_grad_norm)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        self._updated = True
        self._zero_grad("after_step")

    def _update(self) -> None:
        """Steps the optimizer, and then the average of the weights.

        ZeRO clips, steps and drops the gradients by itself.
        """
        (self.zero.step if self.zero else self._step_optimizer)()
        if self._average:
            with torch.no_grad():
                torch._foreach_lerp_(self._average, self._followed, 0.001)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        evaluation = self.settings.evaluation
        self.model.eval()
        with torch.set_grad_enabled(evaluation is not None and not evaluation.no_grad):
            yield
        self.model.train()

    def evaluate(self, sizes: SymbolValues, keep: Any) -> None:
        """Evaluates one batch. `keep` is handed the name and value of each tensor that metrics need."""
        inputs, targets = self._fetch(sizes)
        keeps = self.settings.evaluation is not None and self.settings.evaluation.keep_outputs
        generated = self._generate(inputs)
        with self._autocast():
            output = self._forward(inputs, targets)
            if keeps and self.training.precision.endswith("-mixed"):  # accelerate's `convert_outputs_to_fp32`
                output = tree_map_only(Tensor, _as_fp32, output)
            _loss = self._loss_of(output, targets)
        if keeps:
            given = {**inputs, **targets} if isinstance(inputs, Mapping) else targets
            for name, tensor in (
                ("scores", self._scores(output) if generated is None else generated),
                ("labels", given.get("labels")),
            ):
                if isinstance(tensor, Tensor):
                    keep(name, tensor.detach())

    def _generate(self, inputs: Any) -> Tensor | None:
        """The generated tokens, if the config asks for any.

        As in `Seq2SeqTrainer.prediction_step`, this comes before the forward pass for the loss, and outside autocast.
        """
        arguments = self.settings.evaluation.generate if self.settings.evaluation else None
        if arguments is None:
            return None
        return generation.generate(self.model, inputs, arguments)

    def _scores(self, output: Any) -> Tensor | None:
        """The logits, or else the largest tensor that forward returned."""
        if hasattr(output, "logits"):
            return output.logits
        tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(output) if isinstance(leaf, Tensor) and leaf.dim()]
        return max(tensors, key=Tensor.numel, default=None)
