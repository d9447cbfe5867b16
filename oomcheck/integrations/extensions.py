"""Declares the memory of native code that cannot be traced."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from oomcheck.config.references import import_file
from oomcheck.guesses import stated
from oomcheck.trace.labels import Category
from oomcheck.tracing.annotator import annotator

Declaration = TypeVar("Declaration", bound=Callable[..., Any])
_declared: dict[str, Callable[..., Any]] = {}
_libraries: dict[str, Any] = {}


class Memory:
    """What one call of an extension allocates. Sizes may be computed from the shapes of its arguments."""

    def __init__(self) -> None:
        self.saved: list[Tensor] = []
        self.backward_bytes: list[Any] = []
        self._temporaries: list[Tensor] = []

    def tensor(self, shape: Sequence[Any], dtype: torch.dtype = torch.float32) -> Tensor:
        """A new tensor on the GPU, to return or to save."""
        return torch.empty(tuple(shape), dtype=dtype, device="cuda")

    def save(self, *tensors: Tensor) -> None:
        """Keeps arguments or new tensors until backward has run."""
        self.saved += tensors

    def scratch(self, size: Any, *, backward: bool = False) -> None:
        """Takes so many bytes until the call, or its backward, returns."""
        if backward:
            self.backward_bytes.append(size)
        else:
            self._temporaries.append(self.tensor((size,), torch.uint8))


class _Call(torch.autograd.Function):
    """Runs a declaration under autograd. Backward makes a gradient for each argument that needs one."""

    @staticmethod
    def forward(context: Any, declaration: Any, structure: Any, *leaves: Any) -> Any:
        memory = Memory()
        args, kwargs = tree_unflatten(leaves, structure)
        result = declaration(memory, *args, **kwargs)
        context.save_for_backward(*memory.saved)
        context.set_materialize_grads(False)
        context.backward_bytes = memory.backward_bytes
        context.like = [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else None for leaf in leaves]
        return tuple(result) if isinstance(result, list) else result

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        memory = Memory()
        wanted = zip(context.like, context.needs_input_grad[2:], strict=True)
        gradients = [memory.tensor(*like) if needed else None for like, needed in wanted]
        for size in context.backward_bytes:
            memory.scratch(size)
        return None, None, *gradients


def extension(target: str, *, loss: bool = False) -> Callable[[Declaration], Declaration]:
    """Declares what `package.module:function`, or the operator `namespace::name`, allocates.

    The decorated function is called in its place, with a `Memory` and then the same arguments, and returns what it
    would return. The package need not be installed. With `loss`, the memory is counted as the loss's.
    """

    def declare(declaration: Declaration) -> Declaration:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            annotator().guess(stated(f"{target} is counted as its declaration says."))
            leaves, structure = tree_flatten((args, kwargs))
            with annotator().section(target, Category.LOSS if loss else None):
                return _Call.apply(declaration, structure, *leaves)

        _declared[target] = stand_in
        return declaration

    return declare


def _module(name: str) -> ModuleType:
    """The module, or an empty one in its place if it cannot be imported."""
    try:
        return import_module(name)
    except (ImportError, OSError):
        parent, _, last = name.rpartition(".")
        module = sys.modules[name] = ModuleType(name)
        module.__path__ = []
        if parent:
            setattr(_module(parent), last, module)
        return module


def _replace_function(target: str, stand_in: Callable[..., Any]) -> None:
    module, _, attribute = target.partition(":")
    *path, last = attribute.split(".")
    setattr(functools.reduce(getattr, path, _module(module)), last, stand_in)


def _replace_operator(target: str, stand_in: Callable[..., Any]) -> None:
    namespace, _, name = target.partition("::")
    if not torch._C._jit_get_schemas_for_operator(target.partition(".")[0]):
        setattr(getattr(torch.ops, namespace), name, stand_in)
    elif target not in _libraries:
        _libraries[target] = torch.library.Library(namespace, "IMPL")
        for key in ("AutogradMeta", "Meta"):
            if not torch._C._dispatch_has_kernel_for_dispatch_key(target, key):
                _libraries[target].impl(name, lambda *args, **kwargs: _declared[target](*args, **kwargs), key)


def _exists(target: str) -> bool:
    if "::" in target:
        return bool(torch._C._jit_get_schemas_for_operator(target.partition(".")[0]))
    module, _, attribute = target.partition(":")
    return hasattr(_module(module), attribute.partition(".")[0])


def load(files: Sequence[str]) -> None:
    """Imports a config's `extensions`, and puts what they declare in place."""
    for file in files:
        import_file(file)
    apply_declarations()


def apply_declarations(*, only_missing: bool = False) -> None:
    """Puts each declared stand-in in its target's place.

    Call it before the models are built, and again after, since their imports may define operators.
    """
    for target, stand_in in _declared.items():
        if not (only_missing and _exists(target)):
            (_replace_operator if "::" in target else _replace_function)(target, stand_in)
