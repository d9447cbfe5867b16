"""Several GPUs, seen from rank 0 of a process group that does no communication."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from oomcheck.config.settings import DistributedSettings
from oomcheck.job.models import modules_of_classes
from oomcheck.standins import deepspeed
from oomcheck.standins.annotator import annotator

SHARDED = ("fsdp", "zero3")
_KEYS = {
    "ddp": {"gradient_as_bucket_view", "find_unused_parameters", "bucket_cap_mb"},
    "fsdp": {"wrap", "reshard_after_forward", "cpu_offload", "param_dtype", "reduce_dtype"},
    "zero1": {"deepspeed", "cpu_offload", "reduce_bucket_size", "overlap_comm"},
    "zero2": {"deepspeed", "cpu_offload", "reduce_bucket_size", "overlap_comm"},
    "zero3": {"deepspeed", "cpu_offload", "offload_parameters", "reduce_bucket_size", "max_live_parameters"},
}


def _join(world_size: int) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())


def _replicate(model: nn.Module, spec: DistributedSettings) -> nn.Module:
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    wrapped = nn.parallel.DistributedDataParallel(
        model,
        init_sync=False,
        bucket_cap_mb=spec.bucket_cap_mb,  # type: ignore[arg-type]
        find_unused_parameters=spec.find_unused_parameters,
        gradient_as_bucket_view=spec.gradient_as_bucket_view,
    )
    wrapped.register_comm_hook(None, noop_hook)
    return wrapped


def _units(model: nn.Module, spec: DistributedSettings) -> list[nn.Module]:
    if spec.wrap:
        return modules_of_classes(model, spec.wrap, "distributed.wrap")
    names = set(getattr(model, "_no_split_modules", None) or ())
    units = [module for module in model.modules() if type(module).__name__ in names]
    chosen = ", ".join(sorted({type(unit).__name__ for unit in units})) or "the whole model"
    annotator().assume(f"`distributed.wrap` is not set, so the unit of sharding is {chosen}.")
    return units


def _shard(model: nn.Module, spec: DistributedSettings) -> nn.Module:
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    dtypes = {name: getattr(torch, dtype) for name in ("param_dtype", "reduce_dtype") if (dtype := getattr(spec, name))}
    options: dict[str, Any] = {
        "mesh": dist.init_device_mesh("cuda", (spec.world_size,)),
        "mp_policy": MixedPrecisionPolicy(**dtypes),
    }
    if spec.reshard_after_forward is not None:
        options["reshard_after_forward"] = spec.reshard_after_forward
    if spec.cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy()
    for unit in (*reversed(_units(model, spec)), model):
        fully_shard(unit, **options)
    model.to_empty(device="cpu" if spec.cpu_offload else "cuda")
    for module in model.modules() if spec.cpu_offload else ():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.cuda())
    return model


def distribute(model: nn.Module, spec: DistributedSettings | None) -> nn.Module:
    """ZeRO leaves the model as it is here, and takes it over together with the optimizer."""
    if spec is None:
        return model
    for key in sorted(
        spec.model_dump(exclude_defaults=True).keys() - {"strategy", "world_size", *_KEYS[spec.strategy]}
    ):
        annotator().assume(f"`distributed.{key}` has no effect under {spec.strategy}.")
    _join(spec.world_size)
    if spec.strategy in deepspeed.STRATEGIES:
        return model
    return _shard(model, spec) if spec.strategy == "fsdp" else _replicate(model, spec)
