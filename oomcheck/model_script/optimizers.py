"""Builds the optimizers."""

import functools
import inspect
from collections.abc import Collection
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from oomcheck.config.references import resolve
from oomcheck.config.settings import OptimizerSettings
from oomcheck.errors import InputError
from oomcheck.integrations.bitsandbytes.optimizers import KINDS, SmallAdamW
from oomcheck.model_script.libraries import BITSANDBYTES
from oomcheck.model_script.tensor_parallel import by_mesh
from oomcheck.suggest import suggest


def _kind(name: str) -> Any:
    """What makes the optimizer of this name: the user's class, PyTorch's, or the rule for one of bitsandbytes'."""
    if ":" in name:
        return resolve(name, "optimizer.name")
    known: dict[str, Any] = {key.lower(): kind for key, kind in vars(torch.optim).items() if inspect.isclass(kind)}
    known |= {key: functools.partial(SmallAdamW, **options) for key, options in KINDS.items()}
    del known["optimizer"]
    if name not in known:
        raise InputError(f"there is no optimizer {name!r}", suggest(name, known, "optimizers"), key="optimizer.name")
    return known[name]


def _with_embeddings_apart(model: nn.Module, parameters: list[Any]) -> list[dict[str, Any]]:
    """Parameter groups in which the embeddings keep 32 bits of state."""
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in parameters if id(parameter) not in embeddings]},
        {"params": [parameter for parameter in parameters if id(parameter) in embeddings], "bits": 32},
    ]
    return [group for group in groups if group["params"]]


def _from_factory(reference: str, spec: OptimizerSettings, model: nn.Module) -> list[Optimizer]:
    made = resolve(reference, "optimizer.factory")(model, **spec.args)
    several = list(made.values()) if isinstance(made, dict) else list(made) if isinstance(made, list | tuple) else []
    for optimizer in several or [made]:
        if not (hasattr(optimizer, "step") and hasattr(optimizer, "param_groups")):
            remedy = "Make it return an optimizer or a list of them, with no scheduler."
            raise InputError(f"it returned a {type(optimizer).__name__}", remedy, key="optimizer.factory")
    return several or [made]


def _of_bitsandbytes(model: nn.Module, parameters: list[Any], *, bits: int, paged: bool, **arguments: Any) -> Any:
    """bitsandbytes' AdamW as the Hugging Face Trainer makes it, with 32 bits for embeddings."""
    optim = import_module("bitsandbytes.optim")
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            optim.GlobalOptimManager.get_instance().register_module_override(module, "weight", {"optim_bits": 32})
    return optim.AdamW(parameters, optim_bits=bits, is_paged=paged, **arguments)


def is_own(spec: OptimizerSettings, optimizer: Optimizer) -> bool:
    """Whether the optimizer's code is the user's. PyTorch's and bitsandbytes' count steps, but do the same in each."""
    is_named = bool(spec.factory) or ":" in spec.name
    return is_named and not type(optimizer).__module__.startswith(("torch.optim.", "bitsandbytes."))


def build(spec: OptimizerSettings, model: nn.Module, libraries: Collection[str]) -> list[Optimizer]:
    if spec.factory:
        return _from_factory(spec.factory, spec, model)
    parameters: list[Any] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise InputError("no parameter is left to train", "Freeze less of the model.", key="model.frozen")
    name = spec.name if ":" in spec.name else spec.name.lower()
    kind = _kind(name)
    if len(meshes := by_mesh(parameters)) > 1 and name not in KINDS:
        parameters = [{"params": group} for group in meshes]
    try:
        if name in KINDS and BITSANDBYTES in libraries:
            return [_of_bitsandbytes(model, parameters, **KINDS[name], **spec.args)]
        return [kind(_with_embeddings_apart(model, parameters) if name in KINDS else parameters, **spec.args)]
    except (TypeError, ValueError) as error:
        raise InputError(str(error), f"Give the arguments of {spec.name}.", key="optimizer.args") from None
