"""Linear layers that allocate what those of bitsandbytes do. They hold no real weights."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from oomcheck.guesses import stated
from oomcheck.integrations import placement
from oomcheck.tracing.annotator import annotator

_BLOCK, _SCALE_BLOCK = 64, 256
_SENTENCES = {
    "nf4": "NF4 layers are counted by a rule that follows bitsandbytes: half a byte a weight, a scale for each 64, "
    "and one layer dequantised at a time in forward and backward.",
    "int8": "Int8 layers are counted by a rule that follows bitsandbytes: a byte a weight, an int32 product in "
    "forward, and one layer dequantised at a time in backward. Outlier columns are left out.",
}


class _Dequantising(torch.autograd.Function):
    """A product with a quantised weight. Backward dequantises the weight again, and gives it no gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
        context.shape, context.dtype = (outputs, x.shape[-1]), x.dtype
        return functional.linear(x, x.new_zeros(context.shape), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        of_bias = gradient.flatten(0, -2).sum(0) if context.needs_input_grad[1] else None
        if not context.needs_input_grad[0]:
            return None, of_bias, None
        return gradient.to(context.dtype) @ gradient.new_zeros(context.shape, dtype=context.dtype), of_bias, None


class _Int8Product(_Dequantising):
    @staticmethod
    def forward(context: Any, x: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
        context.shape, context.dtype = (outputs, x.shape[-1]), x.dtype
        # bitsandbytes keeps the input as an attribute, where non-reentrant checkpointing cannot drop it.
        context.kept = x.detach() if context.needs_input_grad[0] else None
        rows, shape = x.shape[:-1], (*x.shape[:-1], outputs)
        half = x.to(torch.float16)
        _codes, _scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(rows, dtype=torch.float32)
        del half
        _product = x.new_empty(shape, dtype=torch.int32)
        return x.new_zeros(shape, dtype=torch.float16).to(x.dtype)


class Linear4bit(nn.Linear):
    compute_dtype: torch.dtype

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.compute_dtype)
        return _Dequantising.apply(x.to(self.compute_dtype), bias, self.out_features).to(x.dtype)


class Linear8bit(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return _Int8Product.apply(x, self.bias, self.out_features)


def _is_linear(module: nn.Module) -> bool:
    """Whether this is an `nn.Linear`, or GPT-2's Conv1D, which is one with its weight transposed."""
    kind = type(module)
    return kind is nn.Linear or (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def eligible_layers(model: Any) -> list[Any]:
    """The layers that transformers quantises: all linear ones but the head, the last and those sharing a weight."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    layers = [module for module in model.modules() if _is_linear(module)][:-1]
    return [layer for layer in layers if layer is not head and uses[id(layer.weight)] == 1]


def _convert(layer: Any, kind: str, compute_dtype: torch.dtype, double: bool) -> None:
    """Turns a linear layer into a quantised one, in place.

    Each weight visits the GPU in half precision to be quantised, unless the model waits to be sharded.
    """
    weight = layer.weight.detach()
    if not isinstance(layer, nn.Linear):
        layer.in_features, layer.out_features = weight.shape
    if not weight.is_meta:
        weight = torch.empty(weight.shape, dtype=torch.float16, device="cuda")
    if kind == "nf4":
        layer.__class__, layer.compute_dtype = Linear4bit, compute_dtype
        blocks = -(-weight.numel() // _BLOCK)
        packed = weight.new_empty(((weight.numel() + 1) // 2, 1), dtype=torch.uint8)
        scale_bytes = blocks + 4 * -(-blocks // _SCALE_BLOCK) if double else 4 * blocks
    else:
        layer.__class__ = Linear8bit
        packed = weight.new_empty((layer.out_features, layer.in_features), dtype=torch.int8)
        scale_bytes = 4 * layer.out_features
    layer.weight = nn.Parameter(packed, requires_grad=False)
    layer.register_buffer("scales", weight.new_empty((scale_bytes,), dtype=torch.uint8))


def quantize(layers: list[Any], kind: str, compute_dtype: torch.dtype, *, double: bool = False) -> None:
    """Changes the layers in place. With `double`, NF4's scales are quantised too."""
    annotator().guess(stated(_SENTENCES[kind]))
    for layer in layers:
        _convert(layer, kind, compute_dtype, double)


def load_quantised(model: nn.Module, layers: list[Any], kind: str, compute_dtype: torch.dtype, *, double: bool) -> None:
    """Moves a model to the card as `from_pretrained` does, and quantises these layers on the way."""
    annotator().guess(stated(_SENTENCES[kind]))
    conversions = {id(layer.weight): partial(_convert, layer, kind, compute_dtype, double) for layer in layers}
    placement.load_onto_card(model, conversions, 0.5 if kind == "nf4" else 1)


@contextmanager
def stored_in_half(weights: Iterable[Tensor]) -> Iterator[None]:
    """Holds these fp32 weights in half precision inside the block, and widens them after it.

    It is for a model that is built in its final dtypes. The weights are loaded in half precision, as they are stored,
    and are then widened, as by peft's `prepare_model_for_kbit_training`.
    """
    widened = [each for each in weights if each.dtype == torch.float32]
    for parameter in widened:
        parameter.data = parameter.data.half()
    yield
    for parameter in widened:
        if parameter.is_cuda:  # a quantised layer has left its old weight behind
            parameter.data = parameter.data.float()


def load_and_prepare(model: nn.Module, layers: list[Any], kind: str, compute_dtype: torch.dtype) -> None:
    with stored_in_half(each for each in model.parameters() if not each.requires_grad):
        load_quantised(model, layers, kind, compute_dtype, double=False)
