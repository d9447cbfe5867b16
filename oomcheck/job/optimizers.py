"""Builds the optimizer."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from oomcheck.config.references import resolve
from oomcheck.config.settings import OptimizerSettings
from oomcheck.config.suggest import suggest
from oomcheck.errors import InputError


def _kind(name: str) -> Any:
    if ":" in name:
        return resolve(name, "optimizer.name")
    known = {key.lower(): kind for key, kind in vars(torch.optim).items() if inspect.isclass(kind) and kind is not Optimizer}
    if name.lower() not in known:
        raise InputError(f"there is no optimizer {name!r}", suggest(name.lower(), known, "optimizers"), key="optimizer.name")
    return known[name.lower()]


def for_parameters(spec: OptimizerSettings, parameters: list[Any]) -> Optimizer:
    if not parameters:
        raise InputError("no parameter is left to train", "Freeze less of the model.", key="model.frozen")
    kind = _kind(spec.name)
    try:
        return kind(parameters, **spec.args)
    except (TypeError, ValueError) as error:
        raise InputError(str(error), f"Give the arguments of {kind.__name__}.", key="optimizer.args") from None


def build(spec: OptimizerSettings, model: nn.Module) -> Optimizer:
    if spec.factory:
        return resolve(spec.factory, "optimizer.factory")(model, **spec.args)
    return for_parameters(spec, [parameter for parameter in model.parameters() if parameter.requires_grad])
