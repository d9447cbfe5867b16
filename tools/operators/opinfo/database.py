"""OpInfo's operators, and the calls that are made of each one's samples.

The samples are tiny, and many kernels take scratch only past some size or for some layout. So the largest samples are
also run enlarged, with other strides, in half precision, in deterministic mode and in place.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tools.operators.case import Measure, take_cublas_workspaces

_AS_GIVEN, _ENLARGED = 6, 2
"""How many of an operator's samples are run each way."""
_ELEMENTS = 1 << 20
"""About how many the largest operand of an enlarged sample has."""
_DTYPES = (torch.float32, torch.int64, torch.complex64, torch.float16)
"""An operator is run in the first of these that it supports."""


class Call(NamedTuple):
    """One of OpInfo's samples, with its tensors on the CPU, and the form in which it is run."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    form: str = "plain"
    """`plain`, `strided`, `half`, `deterministic` or `in-place`."""
    scale: int = 1
    """Multiplies every dimension that is longer than 1."""


Calls = dict[str, list[Call]]


def _without_gpu() -> AbstractContextManager[object]:
    """Where the database sees a GPU, it starts CUDA, which rules out a fork, and it offers other samples."""
    return mock.patch("torch.cuda.is_available", return_value=False)


def operators() -> dict[str, Any]:
    """By name."""
    with _without_gpu(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.full_name: info for info in op_db}


def _tensors(call: Call) -> list[Tensor]:
    return [leaf for leaf in tree_leaves((call.args, call.kwargs)) if isinstance(leaf, Tensor)]


def _samples(info: Any) -> Iterator[Call]:
    dtype = next((each for each in _DTYPES if each in info.supported_dtypes("cuda")), None)
    differentiable = info.supports_autograd and dtype != torch.int64
    torch.manual_seed(0)
    for sample in info.sample_inputs("cpu", dtype, requires_grad=differentiable) if dtype else ():
        call = Call(info.op, (sample.input, *sample.args), sample.kwargs)
        if all(tensor.numel() and tensor.layout is torch.strided for tensor in _tensors(call)):
            yield call


def _spread(values: Sequence[int], count: int) -> list[int]:
    return sorted({values[place * (len(values) - 1) // (count - 1)] for place in range(count)}) if values else []


def _scale(call: Call) -> int:
    def fits(scale: int) -> bool:
        return all(torch.Size(_scaled(each.shape, scale)).numel() <= _ELEMENTS for each in _tensors(call))

    return next((2**power for power in range(18, 0, -1) if fits(2**power)), 1)


def _scaled(shape: Sequence[int], scale: int) -> list[int]:
    return [size * scale if size > 1 else size for size in shape]


def calls(info: Any) -> Calls:
    """By a name such as `3:strided`: the call enlarged, and then as given, for operators that refuse that."""
    with _without_gpu():
        samples = list(_samples(info))
    found = {f"{index}:given": [samples[index]] for index in _spread(range(len(samples)), _AS_GIVEN)}
    ranks = [max((sum(size > 1 for size in each.shape) for each in _tensors(call)), default=0) for call in samples]
    fullest = [index for index, rank in enumerate(ranks) if rank and rank >= min(max(ranks), 2)]
    for place, index in enumerate(_spread(fullest, _ENLARGED)):
        forms = {"plain": samples[index], "strided": samples[index]}
        if not place:
            forms["deterministic"] = samples[index]
        if not place and torch.float16 in info.supported_dtypes("cuda"):
            forms["half"] = samples[index]
        if not place and info.inplace_variant:
            forms["in-place"] = samples[index]._replace(function=info.inplace_variant)
        for form, call in forms.items():
            found[f"{index}:{form}"] = [call._replace(form=form, scale=scale) for scale in (_scale(call), 1)]
    return found


def _on_card(call: Call, tensor: Tensor) -> Tensor:
    """Integers may be indices or lengths. They are laid out on the CPU, since the mock GPU computes nothing."""
    shape = _scaled(tensor.shape, call.scale)
    if not (tensor.is_floating_point() or tensor.is_complex()):
        tiles = [new // old for new, old in zip(shape, tensor.shape, strict=True)]
        return _laid_out(call, tensor.repeat(tiles) if call.scale > 1 else tensor).cuda()
    placed = tensor.detach().cuda() if call.scale == 1 else torch.ones(shape, dtype=tensor.dtype, device="cuda")
    if call.form == "half" and tensor.dtype == torch.float32:
        placed = placed.half()
    return _laid_out(call, placed).requires_grad_(tensor.requires_grad and call.form != "in-place")


def _laid_out(call: Call, tensor: Tensor) -> Tensor:
    """A strided tensor is channels last if it has four dimensions or more, and otherwise transposed."""
    if call.form != "strided" or tensor.dim() < 2:
        return tensor
    dim = 1 if tensor.dim() > 3 else -2
    return tensor.movedim(dim, -1).contiguous().movedim(-1, dim).detach()


def _for_card(value: Any) -> Any:
    return "cuda" if isinstance(value, str | torch.device) and str(value) == "cpu" else value


def run(call: Call, measure: Measure) -> None:
    """Measures twice: the forward pass, and then backward with the making of the outputs' gradients."""
    torch._C._set_deterministic_algorithms(call.form == "deterministic", warn_only=True)
    # Filling new memory takes a passing scalar in some operators, which is no part of their kernels.
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    try:
        _run(call, measure)
    finally:
        torch._C._set_deterministic_algorithms(False)


def _run(call: Call, measure: Measure) -> None:
    take_cublas_workspaces()
    args, kwargs = tree_map_only(Tensor, lambda tensor: _on_card(call, tensor), (call.args, call.kwargs))
    args, kwargs = tree_map(_for_card, (args, kwargs))
    with measure():
        result = call.function(*args, **kwargs)
    outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.requires_grad]
    with measure():
        if outputs:
            ones = [_laid_out(call, torch.ones(each.shape, dtype=each.dtype, device="cuda")) for each in outputs]
            torch.autograd.backward(outputs, ones)
