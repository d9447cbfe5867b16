"""The inputs and targets of one batch."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from oomcheck.config import arithmetic
from oomcheck.config.references import resolve
from oomcheck.config.settings import Settings, TensorSettings
from oomcheck.tracing.annotator import SymbolValues, annotator


def _on_gpu(tensor: Tensor) -> Tensor:
    """Moves an input to the card.

    Images and boxes get made-up values; integers and vectors may be true lengths or masks.
    """
    return annotator().stand_in(tensor.cuda()) if tensor.is_floating_point() and tensor.dim() > 1 else tensor.cuda()


class BatchMaker:
    def __init__(self, settings: Settings, inputs: Mapping[str, TensorSettings] | str, dtype: torch.dtype) -> None:
        self._settings, self._dtype = settings, dtype
        self._inputs = resolve(inputs, "inputs") if isinstance(inputs, str) else inputs
        self.function = None if isinstance(self._inputs, Mapping) else self._inputs
        """The user's function that makes the inputs, if there is one."""

    def inputs(self, sizes: SymbolValues) -> Any:
        if isinstance(self._inputs, Mapping):
            return {name: self._tensor(spec, sizes) for name, spec in self._inputs.items()}
        return tree_map_only(Tensor, _on_gpu, self._call(self._inputs, sizes))

    def targets(self, sizes: SymbolValues) -> dict[str, Tensor]:
        return {name: self._tensor(spec, sizes) for name, spec in self._settings.targets.items()}

    def _call(self, function: Any, sizes: SymbolValues) -> Any:
        """Calls the user's input function, which names the dims that it wants or takes them all as one mapping."""
        dims = {name: sizes[name] for name in ("batch", *self._settings.dims)}
        parameters = inspect.signature(function).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return function(**dims)
        if parameters and next(iter(parameters)) not in dims:
            return function(dims)
        return function(**{name: size for name, size in dims.items() if name in parameters})

    def _is_fixed(self, dim: str) -> bool:
        """Whether the dim has a single value in training, and a single value in evaluation."""
        evaluation = self._settings.evaluation
        replaced = evaluation.dims.get(dim, 0) if evaluation else 0
        return isinstance(self._settings.dims.get(dim, 0), int) and isinstance(replaced, int)

    def _lengths(self, dim: str, sizes: SymbolValues) -> Tensor:
        return torch.full((sizes["batch"],), sizes[dim]) if self._is_fixed(dim) else annotator().lengths(sizes, dim)

    def _tensor(self, spec: TensorSettings, sizes: SymbolValues) -> Tensor:
        if spec.lengths_of:
            return self._lengths(spec.lengths_of, sizes)
        if spec.mask_of:
            if spec.mask_of.isdigit():  # the length that a task has when the config gives no dim
                sizes = {**sizes, spec.mask_of: int(spec.mask_of)}
            mask = (torch.arange(sizes[spec.mask_of]) < self._lengths(spec.mask_of, sizes)[:, None]).long()
            if spec.padded and self._is_fixed(spec.mask_of):
                mask[-1, -1] = 0
            return mask.to("cuda", getattr(torch, spec.dtype or "int64"))
        shape = [arithmetic.evaluate(size, sizes) for size in spec.shape or ()]
        dtype = getattr(torch, spec.dtype) if spec.dtype else self._dtype
        last = len(shape) == 4 and self._settings.training.channels_last
        tensor = torch.empty(shape, dtype=dtype, device="cuda", memory_format=torch.channels_last if last else None)
        return annotator().stand_in(tensor.fill_(1 if spec.max is None else spec.max), spec.max)
