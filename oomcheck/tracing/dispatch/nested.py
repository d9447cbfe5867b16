"""`nn.TransformerEncoder`'s fast path, and the nested tensor into which it packs a padded batch.

The padded batch stands in for that nested tensor, so its memory is an upper bound. Any other nested tensor is refused:
PyTorch's C++ makes none on the meta device, and a jagged one has symbolic sizes of PyTorch's own kind.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from oomcheck.cuda.kernels import encoder
from oomcheck.errors import TraceError
from oomcheck.guesses import stated
from oomcheck.meta.call_sites import current_line
from oomcheck.meta.state import current
from oomcheck.meta.storage import Device
from oomcheck.meta.symbolic.sizes import Size
from oomcheck.meta.values import reading
from oomcheck.patching import patch_all
from oomcheck.tracing.dispatch.value_dependent import made_at, special


@special("_transformer_encoder_layer_fwd")
def _layer(device: Device, *args: Any) -> Tensor:
    return encoder.layer(*args) if device is Device.GPU else made_at(device, args[0].shape, args[0].dtype)


@special("_native_multi_head_attention")
def _attention(device: Device, *args: Any) -> Any:
    return encoder.multi_head_attention(*args) if device is Device.GPU else NotImplemented


@special("_nested_tensor_from_mask_left_aligned")
def _is_left_aligned(device: Device, padded: Tensor, kept: Tensor) -> bool:
    """Whether padding comes only at the ends of rows."""
    return not reading.item((kept[:, 1:] > kept[:, :-1]).any())


@special("_nested_tensor_from_mask")
def _pack(device: Device, padded: Tensor, kept: Tensor, mask_check: bool = True) -> Tensor:
    current().guess(
        stated(
            "nn.TransformerEncoder drops padding in evaluation. It is counted with the padding, and with no "
            "sequence of one element."
        )
    )
    return made_at(device, padded.shape, padded.dtype)


@special("to_padded_tensor")
def _pad(device: Device, packed: Tensor, padding: float, size: Sequence[Size] | None = None) -> Tensor:
    return made_at(device, size or packed.shape, packed.dtype)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    where = f" at {line}" if (line := current_line()) else ""
    raise TraceError(
        f"The code{where} makes a nested tensor, which cannot be traced.",
        "Check the job with padded tensors, or declare the function that uses it under `extensions`.",
    )


def install() -> None:
    makers = ("nested_tensor", "as_nested_tensor", "nested_tensor_from_jagged", "narrow", "masked_select")
    patch_all(torch.nested, dict.fromkeys(makers, _refuse))
