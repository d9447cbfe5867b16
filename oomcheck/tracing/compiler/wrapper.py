"""Runs the wrapper that Inductor writes on the tracer's tensors. It makes and drops every buffer of a compiled graph.

Its kernels do nothing, and its calls of `mm`, convolution and attention reach the usual rules.
"""

import ast
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._inductor import codecache
from torch._inductor.codegen.wrapper import PythonWrapperCodegen

from oomcheck.cuda import rules
from oomcheck.meta.layouts import Layout
from oomcheck.meta.state import current
from oomcheck.meta.storage import Device, Storage, is_meta, new_tensor
from oomcheck.meta.symbolic.sizes import Size, hint
from oomcheck.patching import patch
from oomcheck.tracing.compiler.triton_kernels import forget_values

_ALIGNMENT = 16
"""Inductor's `GPU_ALIGN_BYTES`."""


class _Kernel:
    """A kernel that does nothing.

    Its first launch makes what Inductor's autotuner does: a buffer that flushes L2, and copies of what the kernel
    writes.
    """

    def __init__(self, source: str) -> None:
        signature = re.search(r"^def \w+\((.*)\):", source, re.MULTILINE)
        names = [part.partition(":")[0].strip() for part in signature[1].split(",")] if signature else []
        written = re.search(r"'mutated_arg_names': \[(.*?)\]", source)
        self._written = [names.index(name) for name in re.findall(r"\w+", written[1] if written else "")]
        # In backward and in inference, the autotuner copies only what fits under the peak so far.
        self._copied = self._written if "'optimize_mem': False" in source else []
        self._users = "user_autotune" in source
        self._tuned = False

    def run(self, *args: Any, **kwargs: Any) -> None:
        forget_values(args if self._users else [args[index] for index in self._written])
        if not self._tuned:
            self._tuned, current().recorder.operator = True, "Inductor's autotuner"
            self._copies(args)
            _flush = rules.scratch(torch.cuda.get_device_properties().L2_cache_size)
            self._copies(args)

    def _copies(self, args: Sequence[Any]) -> list[Tensor]:
        return [rules.scratch(Layout.of(args[index]).nbytes) for index in self._copied]


class _Builder:
    """Stands for `AsyncCompile`."""

    def triton(self, name: str, source: str, device_str: str = "cuda") -> _Kernel:
        return _Kernel(source)

    def cpp_pybinding(self, *args: Any) -> Any:
        return lambda *tensors: forget_values(tensors)

    def wait(self, scope: dict[str, Any]) -> None:
        pass


def _on_card(size: Sequence[Size], stride: Sequence[Size], dtype: torch.dtype) -> Tensor:
    current().recorder.operator = "compiled kernel"
    return rules.allocate(Layout(tuple(size), tuple(stride), 0, dtype))


def _on_host(size: Sequence[Size], stride: Sequence[Size], dtype: torch.dtype) -> Tensor:
    with torch._C._DisableTorchDispatch():
        return new_tensor(Layout(tuple(size), tuple(stride), 0, dtype), Storage(None, None, Device.CPU), False)


def _reinterpret(tensor: Tensor, size: Sequence[Size], stride: Sequence[Size], offset: Size = 0) -> Tensor:
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        return tensor.as_strided(size, stride, tensor.storage_offset() + offset)


def _aligned(tensor: Tensor) -> Tensor:
    misaligned = is_meta(tensor) and hint(tensor.storage_offset()) * tensor.dtype.itemsize % _ALIGNMENT
    return _on_card(tensor.shape, tensor.stride(), tensor.dtype) if misaligned else tensor


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


_SUPPLIED: dict[str, Any] = {
    "AsyncCompile": _Builder,
    "empty_strided_cuda": _on_card,
    "empty_strided_cpu": _on_host,
    "empty_strided_cpu_pinned": _on_host,
    "reinterpret_tensor": _reinterpret,
    "copy_if_misaligned": _aligned,
    "get_raw_stream": _nothing,
    "assert_size_stride": _nothing,
    "assert_alignment": _nothing,
    **dict.fromkeys(("triton", "tl", "start_graph", "end_graph", "empty_strided_p2p")),
}
"""Names that the wrapper would import or define for itself."""


def _is_supplied(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return all((alias.asname or alias.name) in _SUPPLIED for alias in statement.names)
    return isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) in _SUPPLIED


def _load(key: str, path: str, set_sys_modules: bool = True) -> ModuleType:
    """Stands for `_reload_python_module`: loads a wrapper, with the names of `_SUPPLIED` in place of its own.

    Under the file name `<compiled graph>`, allocations are put down to the user's line that called.
    """
    source = Path(path).read_bytes()
    tree = ast.parse(source)
    tree.body = [statement for statement in tree.body if not _is_supplied(statement)]
    module = ModuleType(f"torch._inductor.runtime.compile_tasks.{key}")
    vars(module).update(_SUPPLIED, __file__=path, key=key)
    # The other files hold one kernel each, such as flex attention's, and are loaded only to be timed.
    if b"def call(" in source:
        exec(compile(tree, "<compiled graph>", "exec", dont_inherit=True), vars(module))
    if set_sys_modules:
        sys.modules[module.__name__] = module
    return module


def install() -> None:
    patch(codecache, "_reload_python_module", _load)
    if rules.TORCH >= (2, 16):  # the kernels stay strings, which `_Builder` is handed
        patch(PythonWrapperCodegen, "defines_triton_kernels_as_code", lambda self: False)
