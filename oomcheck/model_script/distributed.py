"""Several GPUs, seen from rank 0 of a process group that does no communication."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from oomcheck.config.settings import DistributedSettings
from oomcheck.guesses import stated
from oomcheck.integrations.deepspeed import rule as deepspeed
from oomcheck.model_script.models import modules_of_classes
from oomcheck.model_script.tensor_parallel import by_mesh, split_layers
from oomcheck.patching import patch
from oomcheck.tracing.annotator import annotator

SHARDED = ("fsdp", "fsdp1", "zero3")
_OF_FSDP = {"wrap", "cpu_offload", "param_dtype", "reduce_dtype", "replicas"}
_KEYS = {
    "ddp": {"gradient_as_bucket_view", "find_unused_parameters", "bucket_cap_mb"},
    "fsdp": {*_OF_FSDP, "reshard_after_forward", "tensor_parallel", "tensor_parallel_plan", "sequence_parallel"},
    "fsdp1": {*_OF_FSDP, "wrap_min_parameters", "sharding", "use_orig_params"},
    "zero1": {"deepspeed", "cpu_offload", "reduce_bucket_size", "overlap_comm"},
    "zero2": {"deepspeed", "cpu_offload", "reduce_bucket_size", "overlap_comm"},
    "zero3": {"deepspeed", "cpu_offload", "offload_parameters", "reduce_bucket_size", "max_live_parameters"},
}
_HYBRID = {"full_shard": "HYBRID_SHARD", "shard_grad_op": "_HYBRID_SHARD_ZERO2"}


def _join(world_size: int) -> None:
    """Makes this process rank 0 of a new fake process group."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())


def _replicate(model: nn.Module, spec: DistributedSettings) -> nn.Module:
    """Wraps the model in DDP, with no communication."""
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    for name in ("_verify_param_shape_across_processes", "_sync_module_states"):  # `init_sync=False`, from torch 2.7
        patch(nn.parallel.distributed, name, lambda *_, **__: None)
    wrapped = nn.parallel.DistributedDataParallel(
        model,
        bucket_cap_mb=spec.bucket_cap_mb,  # type: ignore[arg-type]
        find_unused_parameters=spec.find_unused_parameters,
        gradient_as_bucket_view=spec.gradient_as_bucket_view,
    )
    wrapped.register_comm_hook(None, noop_hook)
    return wrapped


def _units(model: nn.Module, spec: DistributedSettings) -> list[nn.Module]:
    """The modules that FSDP shards as units: those of `distributed.wrap`, or else of `_no_split_modules`."""
    if spec.wrap:
        return modules_of_classes(model, spec.wrap, "distributed.wrap")
    names = set(getattr(model, "_no_split_modules", None) or ())
    units = [module for module in model.modules() if type(module).__name__ in names]
    chosen = ", ".join(sorted({type(unit).__name__ for unit in units})) or "the whole model"
    annotator().guess(stated(f"`distributed.wrap` is not set, so the unit of sharding is {chosen}."))
    return units


def _dtypes(spec: DistributedSettings) -> dict[str, Any]:
    return {name: getattr(torch, dtype) for name in ("param_dtype", "reduce_dtype") if (dtype := getattr(spec, name))}


def _mesh(spec: DistributedSettings) -> Any:
    sizes = {"replicas": spec.replicas, "shards": spec.data_shards // spec.replicas, "layers": spec.tensor_parallel}
    used = {name: size for name, size in sizes.items() if size > 1 or name == "shards"}
    return dist.init_device_mesh("cuda", tuple(used.values()), mesh_dim_names=tuple(used))


def _flatten_and_shard(model: nn.Module, spec: DistributedSettings) -> nn.Module:
    """Wraps the model in FSDP1.

    Each unit in turn is made whole on the card, flattened and cut, as when it comes from the CPU.
    """
    from torch.distributed import fsdp

    policy: Any = functools.partial(fsdp.wrap.size_based_auto_wrap_policy, min_num_params=spec.wrap_min_parameters or 0)
    if spec.wrap_min_parameters is None:
        policy = fsdp.wrap.ModuleWrapPolicy({type(unit) for unit in _units(model, spec)})
    hybrid = _HYBRID.get(spec.sharding) if spec.replicas > 1 else None
    return fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=policy,
        sharding_strategy=fsdp.ShardingStrategy[hybrid or spec.sharding.upper()],
        device_mesh=_mesh(spec) if hybrid else None,
        mixed_precision=fsdp.MixedPrecision(**_dtypes(spec)),
        cpu_offload=fsdp.CPUOffload(spec.cpu_offload),
        use_orig_params=spec.use_orig_params,
        device_id=0,
    )


def _shard(model: nn.Module, spec: DistributedSettings) -> nn.Module:
    """Shards the model with `fully_shard`, after any tensor parallelism."""
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    mesh = _mesh(spec)
    if spec.tensor_parallel > 1:
        split_layers(model, mesh["layers"], spec)
        mesh = mesh[mesh.mesh_dim_names[:-1]]
    options: dict[str, Any] = {"mesh": mesh, "mp_policy": MixedPrecisionPolicy(**_dtypes(spec))}
    if spec.reshard_after_forward is not None:
        options["reshard_after_forward"] = spec.reshard_after_forward
    if spec.cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy()
    for unit in (*reversed(_units(model, spec)), model):
        fully_shard(unit, **options)
    model.to_empty(device="cpu" if spec.cpu_offload else "cuda")
    if spec.cpu_offload:
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.cuda())
    return model


def clip_gradients(model: nn.Module, norm: float) -> None:
    """Clips by FSDP1's own method, or else mesh by mesh, since only DTensors of one mesh can be stacked."""
    if hasattr(type(model), "clip_grad_norm_"):
        model.clip_grad_norm_(norm)  # type: ignore[operator]
        return
    for parameters in by_mesh(model.parameters()):
        nn.utils.clip_grad_norm_(parameters, norm)


def distribute(model: nn.Module, spec: DistributedSettings | None) -> nn.Module:
    """Wraps or shards the model as `spec` asks.

    ZeRO leaves it as it is here, and takes it over together with the optimizer.
    """
    if spec is None:
        return model
    for key in sorted(
        spec.model_dump(exclude_defaults=True).keys() - {"strategy", "world_size", *_KEYS[spec.strategy]}
    ):
        annotator().guess(stated(f"`distributed.{key}` has no effect under {spec.strategy}."))
    _join(spec.world_size)
    if spec.strategy in deepspeed.STRATEGIES:
        return model
    return {"ddp": _replicate, "fsdp": _shard, "fsdp1": _flatten_and_shard}[spec.strategy](model, spec)
