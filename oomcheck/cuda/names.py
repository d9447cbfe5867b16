"""Finds operators by name. A rule whose operator was renamed would never run, so a name that is gone is an error."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from oomcheck.cuda.rules import TORCH
from oomcheck.patching import MissingTarget, when_imported

SINCE: dict[str, tuple[int, int]] = {
    **dict.fromkeys(("mm.dtype", "bmm.dtype", "addmm.dtype_out", "baddbmm.dtype_out", "_grouped_mm"), (2, 9)),
    **dict.fromkeys(("hash_tensor", "_fused_rms_norm", "_fused_rms_norm_backward"), (2, 9)),
    "fsdp::record_grad_output_stream": (2, 16),
}
"""The operators that older releases of torch lack, with the first release that is known to have each."""
_DEFINED_BY = {"torchvision": "torchvision", "fsdp": "torch.distributed.fsdp"}
"""The module whose import defines the operators of a namespace."""


def operator_named(name: str) -> Any:
    """The operator `aten::sum.dim_IntList`, or `sum.dim_IntList`. None only if `SINCE` says that it came later."""
    namespace, _, rest = name.rpartition("::")
    base, _, overload = rest.partition(".")
    operator = getattr(getattr(getattr(torch.ops, namespace or "aten"), base, None), overload or "default", None)
    if operator is None and SINCE.get(name.removeprefix("aten::"), TORCH) <= TORCH:
        raise MissingTarget(f"torch {torch.__version__} has no operator `{name}`, for which oomcheck has a rule.")
    return operator


def require_operators(names: Iterable[str]) -> None:
    """Those of another library are looked for when the job imports it."""
    for name in names:
        if module := _DEFINED_BY.get(name.rpartition("::")[0]):
            when_imported(module, partial(_require, name))
        else:
            operator_named(name)


def _require(name: str, module: object) -> None:
    operator_named(name)
