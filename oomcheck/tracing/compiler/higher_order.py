"""Higher-order operators, such as flex attention and users' Triton kernels, which have a dispatcher of their own."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import DispatchKey
from torch._subclasses import FakeTensorMode

from oomcheck.errors import TraceError
from oomcheck.meta.state import slot
from oomcheck.meta.values.recipes import AUTOCAST_KEY
from oomcheck.patching import require, wrap
from oomcheck.tracing.compiler.unpatched import is_unpatched, unpatched
from oomcheck.tracing.dispatch.mode import MemoryMode


def _on_fake_tensors(prepare: Callable[[], Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs a function on fake tensors, with torch unpatched.

    Flex attention works out its backward with the compiler's tools, even where nothing is compiled.
    """
    if slot.tracing is None or is_unpatched():
        return function(*args, **kwargs)
    if reason := prepare():
        raise TraceError(f"Flex attention cannot be traced, since {reason}.", "Use a CUDA build of torch 2.14.")
    with unpatched(), FakeTensorMode(allow_non_fake_inputs=True):
        return function(*args, **kwargs)


def _in_plain_operators(operator: Any, mode: MemoryMode, *args: Any, **kwargs: Any) -> Any:
    with mode:
        return operator.py_kernels[DispatchKey.CompositeExplicitAutograd](*args, **kwargs)


def install(prepare_compiler: Callable[[], Any]) -> None:
    flex = import_module("torch._higher_order_ops.flex_attention")
    wrap(flex, "create_fw_bw_graph", partial(_on_fake_tensors, prepare_compiler))
    for name in ("flex_attention", "flex_attention_backward"):
        operator = require(flex, name)
        operator.py_impl(MemoryMode)(partial(_in_plain_operators, operator))
    # They have no kernel for the key of our autocast.
    require(torch._ops, "_HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS").append(AUTOCAST_KEY)
    for operator in torch._ops._higher_order_ops.values():
        if AUTOCAST_KEY not in operator.py_kernels:
            operator.fallthrough(AUTOCAST_KEY)
