"""Packed sequences, whose size is the sum of the batch's true lengths."""

from typing import Any

import torch
from torch import Tensor

from oomcheck.cuda.rules import empty, on_gpu
from oomcheck.guesses import stated
from oomcheck.meta.state import current
from oomcheck.meta.symbolic.sizes import Size, ceil_div, smaller
from oomcheck.meta.values import reading
from oomcheck.meta.values.recipes import Scenario, define, known_tensor
from oomcheck.patching import patch, wrap
from oomcheck.trace.symbols import Suffix, dim_of, suffix_of


def _read(lengths: Tensor, reader: reading.Reader) -> Size | None:
    return reading.known(lengths, lambda values: int(reader(values)), only_linear=True)


def _positions(lengths: Tensor, time: Size, batch: Size) -> Size:
    """The sum of the lengths, or a bound on it if they are not known."""
    total = _read(lengths, torch.sum)
    if total is not None:
        return total
    tracing, source = current(), known_tensor(lengths)
    totals = [name for name in (source.symbols if source else ()) if suffix_of(name) is Suffix.TOTAL]
    if len(totals) != 1:
        tracing.guess(
            stated("The lengths of a packed sequence are not known, so every sample is taken to be the longest.")
        )
        return time * batch
    tracing.guess(stated("The lengths of a packed sequence are taken to shrink as the padded length does, rounded up."))
    total, padded = (tracing.algebra.symbol(name, tracing.shape[name]).value for name in (totals[0], dim_of(totals[0])))
    return smaller(ceil_div(total * time, padded) + batch, time * batch)


def _batch_sizes(lengths: Tensor, time: Size, batch: Size) -> Tensor:
    """How many samples reach each step."""
    sizes, source = reading.on_cpu((time,), torch.int64), known_tensor(lengths)

    def compute(scenario: Scenario) -> Tensor:
        steps, count = (
            each if isinstance(each, int) else each.node.evaluate(dict(scenario.shape)) for each in (time, batch)
        )
        if source is None:
            return torch.full((steps,), count)
        return (source.at(scenario).clamp_min(1) > torch.arange(steps)[:, None]).sum(1)

    symbols = getattr(getattr(batch, "node", None), "symbols", frozenset()) | (
        source.symbols if source else frozenset()
    )
    return define(sizes, compute, symbols, source.recipe.origin if source else reading.Origin.CONSTANT)


class _Pack(torch.autograd.Function):
    """Follows _pack_padded_sequence and _pack_padded_sequence_backward_symint in PackedSequence.cpp."""

    @staticmethod
    def forward(context: Any, padded: Tensor, positions: Size, batch_first: bool) -> Tensor:
        context.shape, context.batch_first = padded.shape, batch_first
        _dense = (padded.transpose(0, 1) if batch_first else padded).contiguous()
        current().recorder.operator = "pack_padded_sequence"
        return empty((positions, *padded.shape[2:]), padded.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        first, second, *rest = context.shape
        if context.batch_first:
            return gradient.new_zeros((second, first, *rest)).transpose(0, 1), None, None
        return gradient.new_zeros(context.shape), None, None


def _padded(packed: Tensor, time: Size, batch: Size) -> Tensor:
    """PyTorch copies one slice for each distinct length, and the backward of each copy remakes the whole gradient.

    The first slice holds the steps that every sample reaches, which are at most the mean length. Two small ones stand
    for all the others, which repeat the same allocations.
    """
    padded, rest = packed.new_zeros((time, batch, *packed.shape[1:])), packed.shape[1:]
    common = packed.shape[0] // batch
    for steps, samples in [(common, batch)] + ([] if packed.shape[0] == time * batch else [(1, 1)] * 2):
        source = packed.narrow(0, 0, steps * samples).view(steps, samples, *rest)
        padded.narrow(0, 0, steps).narrow(1, 0, samples).copy_(source)
    return padded


def _pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, ...]:
    if not on_gpu(padded):
        return torch._C._VariableFunctions._pack_padded_sequence(padded, lengths, batch_first)  # type: ignore[attr-defined]
    time, batch = padded.shape[:2][::-1] if batch_first else padded.shape[:2]
    longest = _read(lengths, torch.max)
    time = time if longest is None else longest
    return _Pack.apply(padded, _positions(lengths, time, batch), batch_first), _batch_sizes(lengths, time, batch)


def _pad(packed: Tensor, batch_sizes: Tensor, batch_first: bool, padding: Any, time: Size) -> tuple[Tensor, Tensor]:
    """Follows _pad_packed_sequence in PackedSequence.cpp."""
    batch = batch_sizes[0].item()
    padded = _padded(packed, time if time > 0 else batch_sizes.shape[0], batch)
    lengths = (batch_sizes > torch.arange(batch)[:, None]).sum(1)
    return padded.transpose(0, 1) if batch_first else padded, lengths


def _pad_if_on_gpu(original: Any, packed: Tensor, *rest: Any) -> Any:
    return (_pad if on_gpu(packed) else original)(packed, *rest)


def install() -> None:
    patch(torch, "_VF._pack_padded_sequence", _pack)
    wrap(torch, "_VF._pad_packed_sequence", _pad_if_on_gpu)
