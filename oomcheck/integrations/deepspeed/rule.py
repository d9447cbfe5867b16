"""What DeepSpeed's ZeRO allocates on one rank. The job's own optimizer steps on flat fp32 partitions, as it does there.

Nothing is communicated, and no weight is updated.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oomcheck.config.settings import DistributedSettings
from oomcheck.errors import InputError
from oomcheck.guesses import stated
from oomcheck.trace.labels import Category
from oomcheck.tracing.annotator import annotator

STRATEGIES = ("zero1", "zero2", "zero3")
_SUB_GROUP = 10**9
_PERSISTENT_BELOW = 10**5
_PREFETCHED = 5 * 10**7
"""DeepSpeed's `sub_group_size`, `stage3_param_persistence_threshold` and `stage3_prefetch_bucket_size`, in elements."""


def _buffer(count: int, dtype: torch.dtype, category: Category, name: str) -> Tensor:
    tensor = torch.zeros(count, dtype=dtype, device="cuda")
    annotator().label(tensor, category, name)
    return tensor


def _point_at(parameter: Tensor, flat: Tensor, offset: int = 0) -> None:
    view = flat[offset : offset + parameter.numel()].view(parameter.shape)
    torch.utils.swap_tensors(parameter, nn.Parameter(view, parameter.requires_grad))


class Zero:
    """What the stages share. It takes the optimizer's place in the loop."""

    def __init__(self, optimizer: Optimizer, spec: DistributedSettings, dtype: torch.dtype) -> None:
        self._optimizer, self._spec, self._dtype = optimizer, spec, dtype
        self._bucket_size, self._filled = int(spec.reduce_bucket_size), 0
        self._groups = [[p for p in group["params"] if p.requires_grad] for group in optimizer.param_groups]
        self._trained = [parameter for group in self._groups for parameter in group]
        self.masters: list[Tensor] = []
        self._owners: list[dict[str, Any]] = []
        for group in optimizer.param_groups:
            group["params"] = []
        place = "; the masters and the optimizer are on the CPU" if spec.cpu_offload else ""
        annotator().guess(
            stated(
                f"{spec.strategy} is counted by a rule that follows DeepSpeed's buffers: flat partitions, fp32 master "
                f"weights, and a reduce bucket of {self._bucket_size:,} elements "
                f"(`distributed.reduce_bucket_size`){place}."
            )
        )

    def after_backward(self, update: bool) -> None:
        """Finishes the reduction of gradients once backward is over. With `update`, a step follows."""

    def step(self) -> None:
        raise NotImplementedError

    def _share(self, count: int) -> int:
        return -(-count // self._spec.world_size)

    def _add_master(self, count: int, group: dict[str, Any]) -> None:
        if count and not self._spec.cpu_offload:
            self.masters.append(
                _buffer(count, torch.float32, Category.OPTIMIZER, "fp32 master weights").requires_grad_()
            )
            self._owners.append(group)

    def _widen_gradient(self, master: Tensor) -> None:
        """Gives a master its gradient: the partition's gradients are joined, and then cast to fp32."""
        master.grad = _buffer(master.numel(), self._dtype, Category.GRADIENTS, "flat gradients").float()
        annotator().label(master.grad, Category.GRADIENTS, "fp32 gradients")

    def _step_on(self, master: Tensor, group: dict[str, Any]) -> None:
        group["params"] = [master]
        self._optimizer.step()
        group["params"], master.grad = [], None

    def _take_norm(self, largest: int) -> None:
        """Allocates and frees the workspace of the gradient norm, which is taken in fp64, one tensor at a time."""
        if self.masters:
            _buffer(largest, torch.float64, Category.WORKSPACE, "gradient norm")


class PartitionedOptimizer(Zero):
    """Stages 1 and 2. Stage 1 reduces whole gradients before a step; stage 2 reduces and frees each as it arrives."""

    def __init__(self, optimizer: Optimizer, spec: DistributedSettings, dtype: torch.dtype) -> None:
        super().__init__(optimizer, spec, dtype)
        self._sizes = [sum(parameter.numel() for parameter in group) for group in self._groups]
        self._largest = max(parameter.numel() for parameter in self._trained)
        for parameters, size, group in zip(self._groups, self._sizes, optimizer.param_groups, strict=True):
            self._flatten(parameters, size)
            self._add_master(self._share(size), group)
        staged = self._largest if spec.cpu_offload else 0
        self._staging = _buffer(staged, dtype, Category.GRADIENTS, "offload buffer")
        self._buckets: list[Tensor] = []
        self._largest_waiting = 0
        self._arriving: Tensor | None = None
        self._reduced: Tensor | None = None
        for parameter in self._trained if spec.strategy == "zero2" else ():
            parameter.register_post_accumulate_grad_hook(self._to_bucket)

    def _flatten(self, parameters: Sequence[Tensor], size: int) -> None:
        """Moves the weights into one flat buffer. They are joined on the CPU, so the card never holds them twice."""
        for parameter in parameters:
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.new_empty(()).expand(parameter.shape)))
        torch.cuda.empty_cache()
        flat, offset = _buffer(size, self._dtype, Category.PARAMETERS, "flat weights"), 0
        for parameter in parameters:
            _point_at(parameter, flat, offset)
            offset += parameter.numel()

    def _to_bucket(self, parameter: Tensor) -> None:
        if parameter.grad is None:
            return
        annotator().label(parameter.grad, Category.GRADIENTS, "gradient before reduction")
        if not self._buckets:  # made for the first gradient, when the loss's buffers are gone
            count = 2 if self._spec.overlap_comm else 1
            self._buckets = [
                _buffer(self._bucket_size, self._dtype, Category.GRADIENTS, "reduce bucket") for _ in range(count)
            ]
        if self._filled + parameter.numel() > self._bucket_size:
            self._reduce()
        self._filled += parameter.numel()
        self._largest_waiting = max(self._largest_waiting, parameter.numel())
        if self._filled > self._bucket_size:
            self._reduce()
        parameter.grad = None

    def _reduce(self) -> None:
        """Empties the bucket: its slices are joined for one all-reduce, and the rank keeps its own partition's."""
        if not self._filled:
            return
        _buffer(self._filled, self._dtype, Category.GRADIENTS, "copy of the reduce bucket")
        if self._spec.cpu_offload:  # `set_norm_for_param_grad_in_gpu` widens each gradient's slice on the card
            widened = min(self._largest_waiting, self._share(max(self._sizes)))
            _buffer(widened, torch.float64, Category.WORKSPACE, "gradient norm")
        self._filled = self._largest_waiting = 0
        if self._arriving is None and self.masters:
            size = sum(master.numel() for master in self.masters)
            self._arriving = _buffer(size, self._dtype, Category.GRADIENTS, "gradient partition")

    def after_backward(self, update: bool) -> None:
        for parameter in self._trained if update else ():
            self._to_bucket(parameter)
        self._reduce()
        if self._reduced is None:
            self._reduced = self._arriving
        self._arriving, self._buckets = None, []

    def step(self) -> None:
        self._take_norm(min(self._largest, self._share(max(self._sizes))))
        for master, group in zip(self.masters, self._owners, strict=True):
            self._widen_gradient(master)
            if master is self.masters[-1]:
                self._reduced = None
            self._step_on(master, group)


class PartitionedWeights(Zero):
    """Stage 3, for a model on the meta device.

    Which weights are gathered at a moment depends on DeepSpeed's prefetcher, so one window stands for the most that
    it may hold, and every parameter is a view of that window.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, spec: DistributedSettings, dtype: torch.dtype) -> None:
        super().__init__(optimizer, spec, dtype)
        parameters = list(model.parameters())
        shards = (
            0
            if spec.cpu_offload and spec.offload_parameters
            else sum(self._share(p.numel()) * p.element_size() for p in parameters)
        )
        self._shards = _buffer(shards, torch.uint8, Category.PARAMETERS, "weight partition")
        # Gathers and reductions have streams of their own, whose free blocks nothing else can use.
        self._gathering, self._reducing = torch.cuda.Stream(), torch.cuda.Stream()
        with torch.cuda.stream(self._gathering):
            self._window = _buffer(self._window_bytes(parameters), torch.uint8, Category.PARAMETERS, "gathered weights")
        for parameter in parameters:
            _point_at(parameter, self._window.view(parameter.dtype))
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype, device="cuda"))
        for trained, group in zip(self._groups, optimizer.param_groups, strict=True):
            self._add_sub_groups(trained, group)
        self._bucket = _buffer(self._bucket_size, dtype, Category.GRADIENTS, "reduce bucket")
        self._gradients = _buffer(sum(m.numel() for m in self.masters), dtype, Category.GRADIENTS, "gradient partition")
        for parameter in self._trained:
            parameter.register_post_accumulate_grad_hook(self._scatter)
        annotator().guess(
            stated(
                f"Gathered weights are counted at their limit throughout forward and backward: "
                f"{self._window.numel() >> 20:,} MiB, for `distributed.max_live_parameters`, the largest tensor "
                "and the small ones that stay whole."
            )
        )

    def _window_bytes(self, parameters: Sequence[Tensor]) -> int:
        """The most bytes of weights that may be gathered at once, rounded up to 8 so that any dtype can view them."""
        sizes = [parameter.numel() * parameter.element_size() for parameter in parameters]
        whole = sum(size for size, p in zip(sizes, parameters, strict=True) if p.numel() < _PERSISTENT_BELOW)
        live = int(self._spec.max_live_parameters) * self._dtype.itemsize
        return -(-min(sum(sizes), whole + max(sizes) + live) // 8) * 8

    def _add_sub_groups(self, parameters: Sequence[Tensor], group: dict[str, Any]) -> None:
        count = 0
        for parameter in parameters:
            count += self._share(parameter.numel())
            if count >= _SUB_GROUP or parameter is parameters[-1]:
                self._add_master(count, group)
                count = 0

    def _scatter(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            annotator().label(parameter.grad, Category.GRADIENTS, "gradient before reduction")
        if self._filled + parameter.numel() > self._bucket_size:
            self._reduce()
        self._filled += parameter.numel()
        if self._filled > self._bucket_size:
            self._reduce()
        parameter.grad = None

    def _reduce(self) -> None:
        """Empties the bucket through a copy, as `__reduce_and_partition_ipg_grads` in stage3.py does."""
        with torch.cuda.stream(self._reducing):
            _buffer(self._filled, self._dtype, Category.GRADIENTS, "copy of the reduce bucket")
        self._filled = 0

    def after_backward(self, update: bool) -> None:
        self._reduce()

    def step(self) -> None:
        window = self._window.untyped_storage()
        window.resize_(0)
        self._take_norm(self._share(max(parameter.numel() for parameter in self._trained)))
        for master, group in zip(self.masters, self._owners, strict=True):
            self._widen_gradient(master)
            self._step_on(master, group)
        with torch.cuda.stream(self._gathering):
            window.resize_(self._window.numel())
            # `all_gather_coalesced` in partition_parameters.py takes the prefetched weights in one piece first.
            prefetched = min(
                _PREFETCHED, int(self._spec.max_live_parameters), len(self._window) // self._dtype.itemsize
            )
            _buffer(prefetched, self._dtype, Category.PARAMETERS, "prefetched weights")


def hidden_size(model: nn.Module) -> int:
    """The model's hidden size, as transformers' `HfTrainerDeepSpeedConfig.trainer_config_finalize` finds it."""
    config = getattr(model, "config", None)
    parts = (config, getattr(config, "text_config", None))
    sizes = (getattr(part, "hidden_size", None) or max(getattr(part, "hidden_sizes", [0])) for part in parts)
    if not (size := next(filter(None, sizes), 0)):
        problem = "`auto` needs a model whose config has a hidden size"
        raise InputError(problem, "Give a number of elements.", key="distributed.reduce_bucket_size")
    return size


def bucket_size(model: nn.Module, spec: DistributedSettings) -> int:
    return hidden_size(model) ** 2 if spec.reduce_bucket_size == "auto" else int(spec.reduce_bucket_size)


def wrap(model: nn.Module, optimizer: Optimizer, spec: DistributedSettings, dtype: torch.dtype) -> Zero:
    spec = spec.model_copy(update={"reduce_bucket_size": bucket_size(model, spec)})
    if spec.strategy == "zero3":
        return PartitionedWeights(model, optimizer, spec, dtype)
    return PartitionedOptimizer(optimizer, spec, dtype)
