"""Loads every rule and puts the composite ones into PyTorch's dispatcher."""

import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import DispatchKey

from oomcheck.cuda import autocast
from oomcheck.cuda.rules import COMPOSITES, on_gpu, operator_named

_RULES = "attention blas convolution creation indexing losses normalization pooling recurrent reductions sorting"
_libraries: list[Any] = []


def _choosing(operator: Any, rule: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        first = args[0][0] if isinstance(args[0], list) else args[0]
        if on_gpu(first) and (result := rule(*args, **kwargs)) is not NotImplemented:
            return result
        return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    return kernel


def install() -> None:
    for name in _RULES.split():
        import_module(f"oomcheck.cuda.{name}")
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, rule in COMPOSITES.items():
            if operator := operator_named(name):
                library.impl(operator, _choosing(operator, rule), "AutogradMeta")
        autocast.install(library)
    import_module("oomcheck.cuda.recurrent").install()
