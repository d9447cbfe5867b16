"""flash-attn's own functions, with or without the package. PyTorch ships the same kernel, so that one is called."""

import ast
import re
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor

from oomcheck.cuda.kernels.attention import flash
from oomcheck.errors import TraceError
from oomcheck.guesses import doubt, stated
from oomcheck.integrations.flash_attn import in_transformers
from oomcheck.locations import PACKAGE, is_users
from oomcheck.patching import patch_all, patch_on_import, when_imported
from oomcheck.tracing.annotator import annotator

_PACKAGE, _INTERFACE = "flash_attn", "flash_attn.flash_attn_interface"
_VERSION = "2.8.3"


def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, *args: Any, **options: Any) -> Tensor:
    """Attends with PyTorch's flash kernel.

    Tensors are [batch, length, heads, width]. Scales, causality, windows and ALiBi change no allocation.
    """
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if torch.cuda.get_device_capability() < (8, 0):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer")
    if options.get("return_attn_probs") or options.get("block_table") is not None:
        raise TraceError("flash-attn's probabilities and paged caches are not modelled.", "Declare it as an extension.")
    if options.get("deterministic"):
        annotator().guess(
            doubt(
                "flash-attn's deterministic backward takes larger buffers than are counted.",
                "Leave `deterministic` off.",
            )
        )
    annotator().guess(stated("flash-attn is counted as PyTorch's own build of the same kernel."))
    return flash(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), dropout_p, False).transpose(1, 2)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Tensor:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> Tensor:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    *args: Any,
    **options: Any,
) -> Tensor:
    """Attends over packed sequences as over one long one, since the buffers follow the total length."""
    return flash_attn_func(q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0), *args, **options).squeeze(0)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Tensor:
    return flash_attn_varlen_func(q, *kv.unbind(1), *args, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: Any, *args: Any, **options: Any
) -> Tensor:
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **options)


_FUNCTIONS = {name: value for name, value in globals().items() if name.startswith("flash_attn_")}


def _unmodelled(*args: Any, **kwargs: Any) -> None:
    raise TraceError("flash-attn's padding and rotary functions are not modelled.", "Use sdpa.")


_MODULES: dict[str, dict[str, Any]] = {
    _PACKAGE: {**_FUNCTIONS, "__version__": _VERSION},
    _INTERFACE: _FUNCTIONS,
    # transformers imports these before 4.54, whether or not it calls them.
    "flash_attn.bert_padding": dict.fromkeys(("index_first_axis", "pad_input", "unpad_input"), _unmodelled),
    "flash_attn.layers": {},
    "flash_attn.layers.rotary": {"apply_rotary_emb": _unmodelled},
}


def _is_required_by_the_user() -> bool:
    """Whether the running import is a statement of the user's, outside any `try` or `with`.

    An import in a `try`, or a library's, has another path for a missing package, which the real run may take.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith((PACKAGE, "<frozen importlib._bootstrap")):
        frame = frame.f_back
    if frame is None or not is_users(frame.f_code.co_filename):
        return False
    tree, line = ast.parse(Path(frame.f_code.co_filename).read_bytes()), frame.f_lineno
    around = [
        node for node in ast.walk(tree) if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    imports = any(isinstance(node, ast.Import | ast.ImportFrom) for node in around)
    return imports and not any(isinstance(node, ast.Try | ast.With) for node in around)


class _Missing(MetaPathFinder, Loader):
    """Supplies the package's modules. It is asked last, and so only where the package is not installed."""

    is_for_all = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        supplied = name in _MODULES and (self.is_for_all or _is_required_by_the_user())
        return ModuleSpec(name, self, is_package=True) if supplied else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_MODULES[module.__name__])


def is_missed_in(output: str) -> bool:
    """Whether a script that failed with these last words may have tested for the package, and not found it."""
    return bool(re.search(r"flash.?att", output, re.IGNORECASE)) and find_spec(_PACKAGE) is None


def supply_to_all() -> None:
    """Lets every import find the package, for the rest of this process.

    Libraries then take the path that they take where the package is installed.
    """
    _Missing.is_for_all = True
    for module in ("transformers.utils.import_utils", "transformers.utils"):
        patch_on_import(module, "is_flash_attn_2_available", lambda *_, **__: True)


def install() -> None:
    in_transformers.install()
    sys.meta_path.append(_Missing())
    when_imported(_INTERFACE, lambda module: patch_all(module, _FUNCTIONS))
