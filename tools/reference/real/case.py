"""A config as the real run reads it, and the mock card that it asks for. Nothing here imports torch."""

import csv
import importlib
import os
import runpy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from tools.reference import lengths

CARDS = Path(__file__).resolve().parents[3] / "oomcheck" / "gpus" / "cards.csv"
CASES = Path(__file__).resolve().parents[1] / "cases"
UNLIMITED_MIB = 2**21
DATA_KEYS = "file sampler seed epochs exact_order drop_last"
KNOWN = {
    "": "model batch_size dims data inputs targets loss optimizer training evaluation distributed gpu",
    "model": "factory args huggingface task attention lora frozen output",
    "data": DATA_KEYS,
    "optimizer": "name args",
    "training": "precision gradient_accumulation gradient_checkpointing reentrant_checkpointing clip_grad_norm "
    "keep_output zero_grad set_to_none ema channels_last max_steps",
    "evaluation": "batch_size dims data steps every no_grad keep_outputs",
    "distributed": "strategy world_size wrap gradient_as_bucket_view find_unused_parameters bucket_cap_mb "
    "reshard_after_forward cpu_offload param_dtype reduce_dtype",
    "gpu": "name memory overhead margin allocator memory_fraction cudnn_scratch_scale",
}


@dataclass(frozen=True)
class Case:
    config: dict[str, Any]
    folder: Path

    @classmethod
    def load(cls, path: Path) -> "Case":
        case = cls(yaml.safe_load(path.read_text()), path.resolve().parent)
        case.refuse_unknown_keys()
        if borrowed := lengths.borrowed_file(case.config):
            case.config["data"]["file"] = str(borrowed)
        return case

    def section(self, name: str) -> dict[str, Any]:
        return self.config.get(name) or {}

    def with_batch_size(self, size: int) -> "Case":
        return replace(self, config={**self.config, "batch_size": size})

    def resolve(self, reference: str) -> Any:
        where, name = reference.rsplit(":", 1)
        if where.endswith(".py"):
            return runpy.run_path(str(self.folder / where))[name]
        return getattr(importlib.import_module(where), name)

    def missing_files(self) -> list[Path]:
        sections = (self.section("data"), self.section("evaluation").get("data") or {})
        paths = [self.folder / section["file"] for section in sections if "file" in section]
        return [Path(os.path.normpath(path)) for path in paths if not path.exists()]

    def refuse_unknown_keys(self) -> None:
        training, evaluation = self.section("training"), self.section("evaluation")
        for name, keys in KNOWN.items():
            require(self.section(name) if name else self.config, keys)
        for part in (self.config, evaluation):
            require(part.get("data", {}), DATA_KEYS)
            require([part.get("data", {}).get("sampler")], "sequential sorted shuffled sortagrad group_by_length")
            for dim in part.get("dims", {}).values():
                require(dim if isinstance(dim, dict) else (), "column scale add truncate_to")
        require([training.get("precision")], "fp32 bf16 fp16 bf16-mixed fp16-mixed")
        require([training.get("keep_output")], "until_loss until_step_end until_next_forward")
        require([training.get("zero_grad")], "after_step before_forward before_backward")
        require([self.section("distributed").get("strategy")], "ddp fsdp")
        if "factory" in self.config["model"]:
            require(self.config["model"], "factory args frozen output")

    def card(self) -> dict[str, str]:
        with CARDS.open() as file:
            return next(row for row in csv.DictReader(file) if row["key"] == self.config["gpu"]["name"])

    def capacity_mib(self) -> int:
        return mebibytes(self.config["gpu"].get("memory", self.card()["cuda_total_mib"]))

    def margin_mib(self) -> float:
        margin = self.config["gpu"].get("margin", 0.05)
        return mebibytes(margin) if isinstance(margin, str) else margin * self.capacity_mib()

    def set_up_mock(self, capacity_mib: int | None = None) -> None:
        """The allocator's settings count only if torch is not imported yet, and the rest until CUDA starts."""
        gpu, card = self.config["gpu"], self.card()
        os.environ.update(
            MOCKCUDA_MIB=str(capacity_mib or self.capacity_mib()),
            MOCKCUDA_CONTEXT_MIB=str(mebibytes(gpu.get("overhead", 0))),
            MOCKCUDA_CC=card["capability"].replace(".", ""),
            MOCKCUDA_SMS=card["multiprocessors"],
            PYTORCH_CUDA_ALLOC_CONF=gpu.get("allocator", ""),
            PYTORCH_NVML_BASED_CUDA_CHECK="1",  # so that importing a library does not rule out a fork
        )


def case_named(name: str) -> Path:
    """The first word of a name is its family, and its folder."""
    return CASES / name.partition("-")[0] / f"{name}.yaml"


def require(given: Iterable[str | None], allowed: str) -> None:
    if unknown := {key for key in given if key} - set(allowed.split()):
        raise SystemExit(f"the real run does not implement {sorted(unknown)}")


def mebibytes(size: int | str) -> int:
    text = str(size)
    return int(text.removesuffix("GiB")) * 1024 if text.endswith("GiB") else int(text.removesuffix("MiB"))


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / name
