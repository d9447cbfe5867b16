"""ZeRO by an installed DeepSpeed. `integrations/deepspeed/rule.py` has the rule for where there is none."""

import os
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oomcheck.config import deepspeed_file
from oomcheck.config.settings import DistributedSettings, TrainingSettings
from oomcheck.integrations.deepspeed import rule as deepspeed
from oomcheck.trace.labels import Category
from oomcheck.tracing.annotator import annotator
from oomcheck.tracing.patches import process_group

_HALVES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def _from_file(model: nn.Module, path: str) -> dict[str, Any]:
    """The file's ZeRO section.

    `auto` is filled in as by transformers' `HfTrainerDeepSpeedConfig.trainer_config_finalize`.
    """
    given = deepspeed_file.read(path)["zero_optimization"]
    if "auto" not in given.values():
        return given
    size = deepspeed.hidden_size(model)
    automatic = {"stage3_prefetch_bucket_size": int(0.9 * size * size), "stage3_param_persistence_threshold": 10 * size}
    return {key: automatic.get(key, value) for key, value in given.items() if value != "auto" or key in automatic}


def _zero_section(model: nn.Module, spec: DistributedSettings) -> dict[str, Any]:
    stage, on_cpu = int(spec.strategy[-1]), {"device": "cpu"}
    section = _from_file(model, spec.deepspeed) if spec.deepspeed else {}
    section |= {"stage": stage, "reduce_bucket_size": deepspeed.bucket_size(model, spec)}
    section["offload_optimizer"] = on_cpu if spec.cpu_offload else None
    if stage < 3:
        return {**section, "overlap_comm": spec.overlap_comm}
    limits = {f"stage3_max_{name}": int(spec.max_live_parameters) for name in ("live_parameters", "reuse_distance")}
    limits = {key: min(section.get(key, limit), limit) for key, limit in limits.items()}
    return {**section, **limits, "offload_param": on_cpu if spec.cpu_offload and spec.offload_parameters else None}


class ZeroEngine:
    """Takes the optimizer's place in the loop, as `deepspeed.Zero` does. For stage 3 the model comes on the CPU."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        spec: DistributedSettings,
        training: TrainingSettings,
        dtype: torch.dtype,
    ) -> None:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(spec.world_size))
        process_group.install()
        library = import_module("deepspeed")
        library.init_distributed(dist_init_required=False)
        config = {
            "train_micro_batch_size_per_gpu": 1,  # it only goes into the log
            "gradient_accumulation_steps": min(training.gradient_accumulation, 2),  # `backward` says when to update
            "gradient_clipping": training.clip_grad_norm or 0,
            "zero_optimization": _zero_section(model, spec),
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            **({_HALVES[dtype]: {"enabled": True}} if dtype in _HALVES else {}),
        }
        if spec.strategy == "zero3":
            library.zero.Init(module=model, config_dict_or_path=config, dtype=dtype)
        self.model, *_ = library.initialize(model=model, optimizer=optimizer, config=config)
        wrapper = self.model.optimizer
        flat = getattr(wrapper, "single_partition_of_fp32_groups", None) or wrapper.fp32_partitioned_groups_flat
        self.masters: list[Tensor] = [master for master in flat if master.is_cuda]
        for master in self.masters:
            annotator().label(master, Category.OPTIMIZER, "fp32 master weights")
        for parameter in model.parameters():
            annotator().label(getattr(parameter, "ds_tensor", parameter), Category.PARAMETERS, "flat weights")

    def backward(self, loss: Tensor, update: bool) -> None:
        self.model.set_gradient_accumulation_boundary(update)
        self.model.backward(loss)
        if not update:
            self.model.step()  # it only counts the batch

    def step(self) -> None:
        self.model.step()
