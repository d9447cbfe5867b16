"""Imports, once, what nearly every job would import in its own fork."""

import gc
import importlib
import warnings

MODULES = (
    "torch._dynamo",
    "torch.distributed.tensor",
    "torchvision",
    "timm",
    "transformers.models.llama.modeling_llama",
    "transformers.models.bart.modeling_bart",
    "transformers.models.auto.modeling_auto",
)


def preload(*more: str) -> None:
    warnings.simplefilter("ignore")
    for module in (*MODULES, *more):
        importlib.import_module(module)
    gc.freeze()
