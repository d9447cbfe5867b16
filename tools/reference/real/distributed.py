"""DDP and FSDP, as rank 0 of a fake process group."""

from typing import Any

import torch
from torch import nn

from tools.reference.real.case import Case

DDP_OPTIONS = ("gradient_as_bucket_view", "find_unused_parameters", "bucket_cap_mb")


def distribute(case: Case, model: nn.Module) -> nn.Module:
    spec = case.section("distributed")
    if not spec:
        return model
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=spec["world_size"], store=FakeStore())
    return replicate(model, spec) if spec["strategy"] == "ddp" else shard(model, spec)


def replicate(model: nn.Module, spec: dict[str, Any]) -> nn.Module:
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    options = {key: spec[key] for key in DDP_OPTIONS if key in spec}
    wrapped = nn.parallel.DistributedDataParallel(model, init_sync=False, **options)
    wrapped.register_comm_hook(None, noop_hook)
    return wrapped


def shard(model: nn.Module, spec: dict[str, Any]) -> nn.Module:
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    dtypes = {key: getattr(torch, spec[key]) for key in ("param_dtype", "reduce_dtype") if key in spec}
    options: dict[str, Any] = {
        "mesh": torch.distributed.init_device_mesh("cuda", (spec["world_size"],)),
        "mp_policy": MixedPrecisionPolicy(**dtypes),
    }
    if "reshard_after_forward" in spec:
        options["reshard_after_forward"] = spec["reshard_after_forward"]
    if spec.get("cpu_offload"):
        options["offload_policy"] = CPUOffloadPolicy()
    for module in reversed(list(model.modules())):
        if type(module).__name__ in spec["wrap"]:
            fully_shard(module, **options)
    fully_shard(model, **options)
    if not spec.get("cpu_offload"):
        return model.to_empty(device="cuda")
    model.to_empty(device="cpu")
    for module in model.modules():  # only parameters are offloaded
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.cuda())
    return model
