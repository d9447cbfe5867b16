"""The dispatch mode that sees every operator below autograd and runs its memory rule in place of a kernel."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import DispatchKey, SymFloat, SymInt, Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from oomcheck.cuda.rules import COMPOSITES, KERNELS, kernel_settings
from oomcheck.meta import cards
from oomcheck.meta.backward import in_backward
from oomcheck.meta.layouts import Layout
from oomcheck.meta.meta_device import asked_for_by_name
from oomcheck.meta.state import Tracing
from oomcheck.meta.storage import Device, Storage, is_meta, new_view, storage_of
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.symbolic.sym_nodes import Real
from oomcheck.meta.values import draws, history, numbers, reading
from oomcheck.meta.values.choices import pick
from oomcheck.meta.values.recipes import KnownCall, Origin, really
from oomcheck.trace.labels import Phase
from oomcheck.tracing import swallowed
from oomcheck.tracing.dispatch import (
    collectives,
    custom_ops,
    in_place,
    ordinary_values,
    other_ranks,
    set_entries,
)
from oomcheck.tracing.dispatch.default_rule import (
    UntraceableOperator,
    has_kernel,
    is_refused,
    pin_arguments,
    rule_for,
    stand_ins,
)
from oomcheck.tracing.dispatch.op_cache import OpRecording, RuleLedger
from oomcheck.tracing.dispatch.routing import AFTER
from oomcheck.tracing.dispatch.state import Dispatch
from oomcheck.tracing.dispatch.value_dependent import SPECIAL
from oomcheck.tracing.dispatch.views import VIEWS
from oomcheck.tracing.long_loops import shortening
from oomcheck.tracing.long_loops.state import LongLoops
from oomcheck.tracing.patches.picked_samples import with_largest_sample
from oomcheck.tracing.patches.random_draws import draws_for_the_loop, end_in_turn, give_drawn_value

LARGEST_REAL = 1 << 20
"""CPU tensors with more elements than this are not really made."""
_MOST_RECORDINGS = 50_000
"""Beyond so many recordings, none is filed again under a key that differs only in a float."""
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_SELECT = torch.ops.aten.select.int
_PLAIN_SIZES: dict[Any, Any] = {torch.ops.aten.size.default: Tensor.size, torch.ops.aten.stride.default: Tensor.stride}


def _freeze(values: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """A key that tells arguments apart by everything but values. Collects the tensors on the way."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is int or value is None:
            key.append(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
            if value._has_symbolic_sizes_strides:  # type: ignore[attr-defined]
                sizes: Any = (*value.shape, *value.stride())
                key.append((value.dtype, *[size if type(size) is int else size.node for size in sizes]))
            elif value.layout is torch.strided:
                key.append((value.dtype, value.shape, value.stride()))
        elif kind is list or kind is tuple:
            key.append(_freeze(value, tensors))
        elif kind is SymInt or kind is SymFloat:
            key.append(value.node)
        else:
            key.append((kind, value))
    return tuple(key)


def _without_floats(key: Any) -> Any:
    if type(key) is not tuple:
        return float if type(key) in (float, Real) else key
    return tuple(map(_without_floats, key))


def _is_static_select(base: Any, dim: int, index: Any) -> bool:
    """Whether a `select` has plain sizes and an index in range.

    A loop over a tensor's items never asks for one view twice, so PyTorch's kernel is quicker than a recording.
    """
    return type(index) is int and not base._has_symbolic_sizes_strides and -base.size(dim) <= index < base.size(dim)


class Operator:
    """What the mode needs to know about an operator, looked up once."""

    def __init__(self, function: Any) -> None:
        schema = function._schema
        self.function, self.name = function, schema.name.removeprefix("aten::")
        self.special: Callable[..., Any] | None = SPECIAL.get(function.name())
        self.view = VIEWS.get(function)
        self.written = [
            (index, argument.name)
            for index, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        self.has_out = any(argument.is_out for argument in schema.arguments)
        self.composite = has_kernel(function, "CompositeImplicitAutograd") and function.name() not in KERNELS
        self.choice = COMPOSITES.get(function.name())
        self.collective = function.namespace == "c10d"
        self.communicates = "c10d" in function.namespace
        self.undone = self.name in in_place.UNDONE and not self.written
        self.after = AFTER.get(self.name) or other_ranks.AFTER.get(self.name)
        self.most_set = set_entries.RULES.get(self.name)
        self.classes = None if self.written else ordinary_values.CLASSES.get(self.name)
        self.takes_no_memory = (
            function.is_view and not self.view and not self.composite
        ) or function.namespace == "profiler"
        self.random = torch.Tag.nondeterministic_seeded in function.tags
        self.reads_values = not (self.name.endswith("_like") or self.name.startswith("new_"))
        self.draws = self.name in draws.NAMES
        has_own_rule = any(name.partition(".")[0] == f"aten::{self.name.removesuffix('_')}" for name in KERNELS)
        self.ignores_floats = torch.Tag.pointwise in function.tags and not has_own_rule
        self.rule = rule_for(function)
        if self.written:
            self.rule = in_place.rule_for(function, self.written, self.rule)
        if function.name() not in KERNELS:
            self.rule = custom_ops.rule_for(function, self.rule)


class MemoryMode(TorchDispatchMode):
    def __init__(self, tracing: Tracing) -> None:
        super().__init__()
        self.tracing = tracing
        self._operators: dict[Any, Operator] = {}
        self._recordings: dict[Any, OpRecording] = {}
        self._own, self._long_loops = tracing.part(Dispatch), tracing.part(LongLoops)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Lets Dynamo compile under this mode, which then sees what the compiled code runs."""
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(_FAKE) is not None:  # PyTorch is working out shapes for itself
            return function(*args, **kwargs)
        # A subclass such as DTensor unwraps its arguments, and the plain tensors come back here.
        if types and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            with self:
                return collectives.on_shards(function, args, kwargs)
        operator = self._operators.get(function)
        if operator is None:
            if function in _PLAIN_SIZES:
                return self._plain_sizes(function, args[0])
            operator = self._operators[function] = Operator(function)
        tracing = self.tracing
        self._own.operators += 1
        outermost = tracing.ledger is tracing.recorder  # and not called by another operator's rule
        if outermost:
            tracing.recorder.operator = operator.name
            if torch.is_grad_enabled() or tracing.recorder.phase in (Phase.FORWARD, Phase.LOSS):
                tracing.recorder.mark_forward()
            if self._long_loops.stand_for and operator.name in shortening.JOINS and not operator.written:
                with self:
                    if (joined := shortening.joined_whole(tracing, operator.name, *args, **kwargs)) is not None:
                        return joined
        if tracing.unknowns.parsed:
            numbers.note_if_size(operator.name, () if torch.Tag.pointwise in function.tags else args, sys._getframe(1))
        if operator.communicates:
            collectives.note_group(args)
        if operator.collective:
            with self:
                other_ranks.follow_values(function, args)
            return collectives.finished(function, args)
        if operator.takes_no_memory:
            return function(*args, **kwargs)
        if function is _SELECT and _is_static_select(*args):
            return function(*args)
        tensors: list[Tensor] = []
        frozen = _freeze(args, tensors), _freeze(kwargs.items(), tensors) if kwargs else None
        storages = [storage_of(each) if is_meta(each) else None for each in tensors]
        key: Any = operator, frozen, tuple([each and each.device is Device.GPU for each in storages])
        target = self._device(operator, storages, args, kwargs)
        if target is None:  # small work on the CPU is really done
            if kwargs.get("pin_memory"):
                kwargs = {**kwargs, "pin_memory": False}
            if operator.written and self._is_draw(operator, args):
                return args[0].copy_(draws.values_at(operator.name, function, args, kwargs, pick((1.0, 0.0))))
            result = function(*args, **kwargs)
            if operator.draws and result.numel() == 1 and (end := end_in_turn()) is not None:
                result.copy_(draws.values_at(operator.name, function, args, kwargs, end).view(result.shape))
            if operator.name in ("randint", "randperm"):
                with_largest_sample(result, args)
            return history.on_cpu(tracing, operator.name, tensors, result)
        if outermost and target is Device.GPU:
            cards.follow(tracing, tensors, kwargs.get("device"))
        if operator.view:
            return self._view(operator, key, args, kwargs)
        # These depend on values or come apart into other operators, so no recording can stand for them.
        if operator.special or operator.composite or (operator.has_out and kwargs) or (operator.undone and outermost):
            with self:
                result = self._without_recording(operator, target, args, kwargs)
            if result is not NotImplemented:
                return result
        # A real CPU tensor is being filled from one of ours.
        if operator.written and storages and not storages[0] and operator.written[0][0] == 0:
            return self._write_to_real(function, args, kwargs)
        if outermost:
            for storage in filter(None, storages):
                storage.note_use(tracing.recorder)
        # The usual case: repeat what the operator's rule allocated for these layouts.
        key = key, kernel_settings()
        if (recording := self._recordings.get(key)) is None:
            recording = self._recording(operator, key, args, kwargs)
        result = recording.run(tensors, tracing.ledger if target is Device.GPU or not outermost else None, target)
        if outermost:
            written = in_place.written_tensors(operator.written, args, kwargs) if operator.written else ()
            is_known = all(each.value for each in storages if each)
            if operator.draws and self._is_draw(operator, args) and is_meta(result) and not result._is_view():
                draws.give_values(result, operator.name, function, args, kwargs)
                storage_of(result).value = self._own.recipes.setdefault(key, storage_of(result).value)
            elif operator.draws and draws_for_the_loop() and is_meta(result) and hint(result.numel()) == 1:
                give_drawn_value(result, operator.name, function, args, kwargs)
            elif operator.written:
                self._follow_writes(operator, args, kwargs, written, is_known=is_known)
            elif (is_known or not operator.reads_values) and not self._gives_noise(operator):
                self._follow_values(operator, key, args, kwargs, tensors, result)
            if operator.name in ordinary_values.TESTS:
                ordinary_values.answer_test(function, args, kwargs, result, in_model=not tracing.is_steered)
            most_set = operator.most_set and set_entries.after(operator.most_set, result, args, kwargs)
            for tensor in filter(is_meta, written):
                (storage := storage_of(tensor)).most_set = storage.selected_from = None
            if most_set:
                storage_of(result).most_set = most_set
            if operator.name == "cat" and target is Device.GPU and is_meta(result):
                storage_of(result).joined_along = (args[1] if len(args) > 1 else 0) % max(result.dim(), 1)
            if operator.classes and is_meta(last := result if isinstance(result, Tensor) else result[-1]):
                storage_of(last).classes = operator.classes(*args, **kwargs)
            if operator.after:
                operator.after(result, *args, **kwargs)
            if operator.name == "add" and (tracing.in_place or in_backward()):
                in_place.restore_sum(tracing, args, result)
        return result

    @contextlib.contextmanager
    def _blaming(self, operator: Operator, args: Any, kwargs: Any) -> Iterator[None]:
        """Marks a rule's error if PyTorch's own checks refuse these shapes too, with plain numbers."""
        try:
            yield
        except (RuntimeError, IndexError) as error:
            if not self._is_inside_rule and is_refused(operator.function, args, kwargs):
                vars(error)[swallowed.ON_A_CARD_TOO] = True
            raise

    def _plain_sizes(self, query: Any, tensor: Tensor) -> tuple[int, ...]:
        """Pins and gives a tensor's sizes or strides, for C++ that cannot take symbols.

        Inside a rule it raises, since there are other ways to try first.
        """
        if self._is_inside_rule:
            raise RuntimeError("this kernel cannot take symbolic sizes")
        return tuple(map(int, _PLAIN_SIZES[query](tensor)))

    def _without_recording(self, operator: Operator, target: Device, args: Any, kwargs: Any) -> Any:
        """Runs an operator that no recording can stand for. NotImplemented leaves it to its rule after all."""
        if operator.special:
            return operator.special(target, *args, **kwargs)
        if operator.undone:
            return in_place.redo_in_place(operator.function, args, kwargs)
        if not operator.composite:
            return in_place.fill_empty_outputs(operator.function, operator.written, args, kwargs)
        if (
            operator.choice
            and target is Device.GPU
            and (result := operator.choice(*args, **kwargs)) is not NotImplemented
        ):
            return result
        return operator.function._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    def _device(self, operator: Operator, storages: list[Storage | None], args: Any, kwargs: Any) -> Device | None:
        """The device of the results, or None for small work that is really done on the CPU."""
        target = None
        for storage in storages:
            if storage and (target := storage.device) is Device.GPU:
                break
        device = kwargs.get("device")
        if device is not None and device.type == "meta":
            if operator.name.endswith("_like") and not self._is_inside_rule and asked_for_by_name():
                return Device.META
            # C++ passes on the true device of our tensors. Only while building can it be the user's own choice.
            return target or (Device.META if self.tracing.chose_meta() and not self._is_inside_rule else Device.GPU)
        if device is not None and device.type != "cpu":
            return Device.GPU
        if target is not None:
            return target if device is None else Device.CPU
        plain = [each for value in args for each in (value if type(value) is list else [value])]
        symbolic = any(type(each) is SymInt or type(each) is SymFloat for each in plain)
        sizes = next((value for value in args if type(value) is list and value and type(value[0]) is int), ())
        large = (
            not operator.view
            and (not storages or not operator.reads_values)
            and math.prod(map(hint, sizes)) > LARGEST_REAL
            and self._own.fakes_large_tensors()
        )
        drawn = (operator.name == "rand" and self.tracing.started and not self.tracing.is_steered) or (
            self._is_draw(operator, args) and not operator.written
        )
        return Device.CPU if (symbolic and not operator.view) or large or drawn else None

    def _is_draw(self, operator: Operator, args: Any) -> bool:
        """Whether the operator makes a few random numbers, which may decide a branch or a size."""
        return operator.draws and self.tracing.decides_draws and draws.is_small(args)

    @property
    def _is_inside_rule(self) -> bool:
        return self.tracing.ledger is not self.tracing.recorder

    def _view(self, operator: Any, key: Any, args: Any, kwargs: Any) -> Any:
        base = args[0]
        offset = base.storage_offset()
        key = key, offset if type(offset) is int else offset.node
        recording = self._recordings.get(key)
        if recording is None:
            with self._blaming(operator, args, kwargs):
                layouts = operator.view(Layout.of(base), *args[1:], **kwargs)
            recording = self._recordings[key] = OpRecording.of_views(layouts)
        if operator.written:
            layout = recording.result.layout
            return base.as_strided_(layout.shape, layout.strides, layout.offset)
        return (
            recording.run([base], None, Device.GPU)
            if type(recording.result) is list
            else new_view(base, recording.result.layout)
        )

    def _recording(self, operator: Operator, key: Any, args: Any, kwargs: Any) -> OpRecording:
        """The recording for a new key, shared among element-wise calls that differ only in floats.

        A rate or a decay is new in each step, and changes nothing that an element-wise operator allocates.
        """
        general = _without_floats(key) if operator.ignores_floats else key
        if general not in self._recordings:
            with self._blaming(operator, args, kwargs):
                self._recordings[general] = self._new_recording(operator, args, kwargs)
        elif len(self._recordings) > _MOST_RECORDINGS:
            return self._recordings[general]
        return self._recordings.setdefault(key, self._recordings[general])

    def _new_recording(self, operator: Operator, args: Any, kwargs: Any) -> OpRecording:
        """Records an operator's rule on symbols, and again on pinned sizes if that fails."""
        try:
            recording = self._record_rule(operator, *stand_ins(args, kwargs))
        except UntraceableOperator as error:
            if not self._is_inside_rule:  # if the pass gets to its end all the same, someone has caught this
                swallowed.note(error)
            raise
        except Exception:
            pinned = None if self._is_inside_rule else pin_arguments(args, kwargs)
            if pinned is None:
                raise
            recording = self._record_rule(operator, *pinned)
        return recording

    def _record_rule(self, operator: Operator, args: Any, kwargs: Any) -> OpRecording:
        tracing, rule_ledger, tensors = self.tracing, RuleLedger(), list[Tensor]()
        _freeze((args, list(kwargs.values())), tensors)
        outer, tracing.ledger = tracing.ledger, rule_ledger
        try:
            with self:
                result = operator.rule(args, kwargs)
        finally:
            tracing.ledger = outer
        return OpRecording.of_rule(rule_ledger, result, tensors)

    def _write_to_real(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Really runs an operator that writes to a real CPU tensor, with known or made-up values for meta ones."""

        def real(value: Any) -> Any:
            if isinstance(value, Tensor):
                return reading.as_real(value) if is_meta(value) else value
            return [real(item) for item in value] if isinstance(value, list) else hint(value)

        actual = [real(value) for value in args]
        with really():
            return function(*actual, **kwargs)

    def _follow_writes(
        self, operator: Operator, args: Any, kwargs: Any, written: Sequence[Tensor], *, is_known: bool
    ) -> None:
        """Gives the tensors that an operator wrote to their new recipe, or none if their values are unknown."""
        simple = is_known and operator.written[0][0] == 0 and len(written) == 1 and not self._gives_noise(operator)
        recipe = KnownCall(operator.function, args, kwargs).mutated() if simple else None
        if recipe and operator.communicates:
            return
        if recipe and history.outlives_steps(self.tracing, written[0], since_set_up=True):
            recipe.origin |= Origin.HISTORY
        for target in filter(is_meta, written):
            storage_of(target).value = recipe

    def _follow_values(
        self, operator: Operator, key: Any, args: Any, kwargs: Any, tensors: list[Tensor], result: Any
    ) -> None:
        """Gives the results of an operator on known values their recipes."""
        results = [result] if isinstance(result, Tensor) else result
        if not isinstance(results, list | tuple) or not all(isinstance(each, Tensor) for each in results):
            return
        offsets = _freeze([tensor.storage_offset() for tensor in tensors], [])
        recipes = [storage_of(tensor).value if is_meta(tensor) else object() for tensor in tensors]
        key = key, offsets, tuple(recipes) if operator.reads_values else ()
        if key not in self._own.recipes:
            call = KnownCall(operator.function, args, kwargs, reads_values=operator.reads_values)
            if "c10d" in operator.function.namespace:  # it must not really run; every rank holds the same values
                call = KnownCall(torch.ops.aten.clone.default, tensors[:1], {})
            if any(history.outlives_steps(self.tracing, tensor, since_set_up=False) for tensor in tensors):
                call.origin |= Origin.HISTORY
            self._own.recipes[key] = [call.result(index, Layout.of(each)) for index, each in enumerate(results)]
        for each, recipe in zip(results, self._own.recipes[key], strict=True):
            if is_meta(each):
                storage_of(each).value = recipe

    def _gives_noise(self, operator: Operator) -> bool:
        """Whether an operator's results are random, and so unknown.

        Random numbers drawn while the model is built are constants of the run; later ones are not.
        """
        return operator.random and self.tracing.started
