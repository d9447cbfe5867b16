"""Loads every rule and puts the composite ones into PyTorch's dispatcher."""

import pkgutil
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import DispatchKey
from torch._ops import OpOverload

from oomcheck.cuda import autocast, kernels
from oomcheck.cuda.names import operator_named, require_operators
from oomcheck.cuda.plain import PLAIN
from oomcheck.cuda.rules import COMPOSITES, KERNELS, on_gpu

_libraries: list[Any] = []


def _choosing(operator: OpOverload, rule: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        first = args[0][0] if isinstance(args[0], list) else args[0]
        if on_gpu(first) and (result := rule(*args, **kwargs)) is not NotImplemented:
            return result
        return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    return kernel


def _is_decomposed_on_meta(name: str) -> bool:
    """Such an operator has a CUDA kernel, and reaches its rule in one piece only once it has a meta kernel too."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    return (
        name.startswith("aten::")
        and bool(operator_named(name))
        and has("CompositeImplicitAutograd")
        and not has("Meta")
    )


def require_names() -> None:
    """Raises if an operator that a table names is gone."""
    require_operators([*KERNELS, *COMPOSITES, *PLAIN, *" ".join(autocast.POLICIES).split()])


def install() -> None:
    for module in pkgutil.iter_modules(kernels.__path__):
        import_module(f"{kernels.__name__}.{module.name}")
    require_names()
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, rule in COMPOSITES.items():
            if operator := operator_named(name):
                library.impl(operator, _choosing(operator, rule), "AutogradMeta")
        for name in filter(_is_decomposed_on_meta, KERNELS):
            decomposed = partial(operator_named(name)._op_dk, DispatchKey.CompositeImplicitAutograd)
            # `Library.impl` refuses these.
            library.m.impl(name.removeprefix("aten::"), "Meta", decomposed)  # type: ignore[union-attr]
        autocast.install(library)
    import_module("oomcheck.cuda.kernels.recurrent").install()
    import_module("oomcheck.cuda.attention_order").install()
