"""Ties each compiled graph to the trace: which of its sizes are fixed, where it holds, and which model it runs."""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor, nn
from torch._C import TensorBase
from torch._dynamo import guards, output_graph, pgo
from torch._dynamo.variables import builder
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from oomcheck.meta.backward import in_backward
from oomcheck.meta.state import current
from oomcheck.meta.symbolic.sym_nodes import Integer, Real, Truth
from oomcheck.meta.values.recipes import symbols_in
from oomcheck.patching import wrap
from oomcheck.trace.symbols import BATCH
from oomcheck.tracing.annotator import annotator
from oomcheck.tracing.compiler.state import compilation
from oomcheck.tracing.compiler.unpatched import traced_storage
from oomcheck.tracing.observer import Observer

_MODEL = "oomcheck_model"
"""The attribute of a graph that Dynamo is building, for the first module with weights that it met."""


def _varies(size: Any) -> bool:
    """Whether a size is to be compiled for any value, as it differs between batches or a search asks for that."""
    state = compilation()
    dims = {name.partition("@")[0] for name in symbols_in(size)}  # a script's symbols also hold their value
    return (state.any_size and BATCH in dims) or not dims.isdisjoint(state.varying)


def _sizes_seen(record: Callable[..., Any], translator: Any, name: str, tensor: Tensor) -> Any:
    """Marks the sizes and strides that vary as dynamic.

    Dynamo compiles for any value of a size once it has seen two. A pass sees one, so it is told of the others.
    """
    seen = record(translator, name, tensor)
    if traced_storage(tensor) and isinstance(seen.size, tuple) and isinstance(seen.stride, tuple):
        seen = copy.copy(seen)
        sizes = zip(seen.size, TensorBase.size(tensor), strict=True)
        seen.size = tuple(pgo.auto_dynamic if _varies(size) else known for known, size in sizes)
        strides = zip(seen.stride, TensorBase.stride(tensor), strict=True)
        seen.stride = tuple(
            pgo.auto_dynamic if isinstance(known, int) and _varies(stride) else known for known, stride in strides
        )
    return seen


def _wrap_value(build: Callable[..., Any], maker: Any, value: Any) -> Any:
    """Notes the first module with weights that Dynamo meets, and refuses a symbolic size given as a number."""
    if type(value) in (SymInt, SymFloat, SymBool) and isinstance(value.node, Integer | Real | Truth):
        compilation().needs_plain_numbers = True
        raise RuntimeError("compiled code takes a size as a number")
    graph = maker.tx.output
    if issubclass(type(value), nn.Module) and not hasattr(graph, _MODEL) and any(True for _ in value.parameters()):
        setattr(graph, _MODEL, weakref.ref(value))
    return build(maker, value)


def _unrecorded(test: Callable[[], Any]) -> bool:
    """The outcome of a test, with any guards that it adds taken out of the trace again."""
    recorded = current().algebra.guards
    count = len(recorded)
    try:
        return bool(test())
    finally:
        while len(recorded) > count:
            recorded.popitem()


def _add_guard(add: Callable[..., Any], guard: Any, parts: list[str], verbose: Any, *args: Any, **kwargs: Any) -> Any:
    """Adds one of Dynamo's guards so that it decides when Dynamo compiles again, but does not narrow the trace.

    Most guards on sizes are Inductor's choices of kernel, such as `length % 8 == 0`, and hardly change memory. `_Graph`
    records those that matter.
    """
    if kwargs.get("closure_vars") is None:
        return add(guard, parts, verbose, *args, **kwargs)
    kwargs["closure_vars"] = {**kwargs["closure_vars"], "___unrecorded": _unrecorded}
    return add(guard, [f"___unrecorded(lambda: {part})" for part in parts], verbose, *args, **kwargs)


def _is_fixed(size: Any) -> bool:
    return not isinstance(size, SymInt) or bool(size.node.expr.is_number)


class _Graph:
    def __init__(self, output: Any, module: Any) -> None:
        """Made before the backend runs, when the only guards are those of the job's own code."""
        inputs: list[Any] = [node.meta.get("example_value") for node in module.graph.nodes if node.op == "placeholder"]
        self._numbers = [index for index, value in enumerate(inputs) if isinstance(value, SymInt)]
        self._sizes: list[tuple[Any, ...]] = [
            tuple(value.shape) if isinstance(value, Tensor) else ((value,) if isinstance(value, SymInt) else ())
            for value in inputs
        ]
        numbers = [inputs[index] for index in self._numbers]
        self._condition = output.shape_env.produce_guards_expression(numbers) if numbers else None
        self._model = getattr(output, _MODEL, None)
        axes = {
            size.node.expr: (index, axis)
            for index, value in enumerate(inputs)
            for axis, size in enumerate(self._sizes[index] if isinstance(value, Tensor) else ())
            if isinstance(size, SymInt)
        }
        self._axes = {index: axes[expr] for index in self._numbers if (expr := inputs[index].node.expr) in axes}
        """The arguments that are the size of another, each with that one's index and axis."""

    def confine(self, args: Sequence[Any]) -> None:
        """Records the shapes for which the graph stands: its fixed sizes, and the branches that the job took."""
        for value, compiled_for in zip(args, self._sizes, strict=True):
            for size, fake in zip(value.shape if isinstance(value, Tensor) else [value], compiled_for, strict=False):
                if type(size) is SymInt:
                    compilation().ran_on_symbols = True
                    if _is_fixed(fake):
                        int(size)
        if self._condition:
            given = {f"t{place}": args[index] for place, index in enumerate(self._numbers)}
            bool(eval(self._condition, dict(SYMPY_INTERP), {"L": given}))

    def run(self, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Runs the compiled graph as a call of its model, since Dynamo inlines that call and the observer misses it."""
        observer, model = annotator(), self._model and self._model()
        if model is None or not isinstance(observer, Observer) or len(observer.recorder.modules) > 1 or in_backward():
            return self._confined(compiled, args)
        batch = [value for value in args if isinstance(value, Tensor) and not isinstance(value, nn.Parameter)]
        others = [value for at, value in enumerate(args) if not isinstance(value, Tensor) and at not in self._axes]

        def call(*_: Any, **__: Any) -> Any:
            """Runs the graph with its sizes read anew: Dynamo read them before a script's tensors got their symbols."""
            sizes = {at: args[index].shape[axis] for at, (index, axis) in self._axes.items()}
            return self._confined(compiled, [sizes.get(at, value) for at, value in enumerate(args)])

        return observer.call_module(call, model, batch, {"graph": id(self), "others": others})

    def _confined(self, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        self.confine(args)
        current().recorder.mark_forward()
        return compiled(*args)


def _compile_graph(compile_: Callable[..., Any], output: Any, module: Any, *args: Any) -> Callable[..., Any]:
    graph = _Graph(output, module)
    compiled = compile_(output, module, *args)
    compilation().graphs += 1
    for node in module.graph.find_nodes(op="call_function", target=torch.amp.autocast_mode._enter_autocast):
        _, dtype, is_enabled, *_ = node.args
        compilation().autocast = dtype if is_enabled else compilation().autocast
    return lambda *inputs: graph.run(compiled, inputs)


def install() -> None:
    wrap(builder, "record_automatic_dynamic", _sizes_seen)
    wrap(builder.VariableBuilder, "_wrap", _wrap_value)
    wrap(guards.GuardBuilder, "add_python_lambda_leaf_guard_to_root", _add_guard)
    wrap(output_graph.OutputGraph, "call_user_compiler", _compile_graph)
