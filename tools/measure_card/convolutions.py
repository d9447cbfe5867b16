"""cuDNN's convolution workspaces: where there is room, under `benchmark`, and where there is none."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tools.measure_card.allocations import allow, both_passes, operand, over_grid
from tools.measure_card.isolation import Row, one_line

# Channels in and out, the input's size, kernel, stride, groups, dilation, and whether it is transposed: layers of
# ResNet, VGG, ConvNeXt, ResNeXt, ViT, MobileNet, DeepLab, U-Net, DCGAN, Whisper, wav2vec 2.0, Conformer, HiFi-GAN,
# DeepSpeech 2, a cost volume and a U-Net of volumes.
_LAYERS = [
    (64, 64, [56, 56], 3, 1, 1, 1, False),
    (3, 64, [224, 224], 7, 2, 1, 1, False),
    (64, 256, [56, 56], 1, 1, 1, 1, False),
    (256, 512, [56, 56], 1, 2, 1, 1, False),
    (128, 128, [56, 56], 3, 2, 1, 1, False),
    (512, 512, [7, 7], 3, 1, 1, 1, False),
    (64, 64, [224, 224], 3, 1, 1, 1, False),
    (256, 256, [56, 56], 3, 1, 1, 1, False),
    (96, 96, [56, 56], 7, 1, 96, 1, False),
    (256, 256, [28, 28], 3, 1, 32, 1, False),
    (3, 768, [224, 224], 16, 16, 1, 1, False),
    (144, 144, [56, 56], 3, 2, 144, 1, False),
    (2048, 256, [33, 33], 3, 1, 1, 12, False),
    (128, 64, [64, 64], 2, 2, 1, 1, True),
    (256, 128, [16, 16], 4, 2, 1, 1, True),
    (384, 384, [3000], 3, 2, 1, 1, False),
    (1, 512, [32000], 10, 5, 1, 1, False),
    (768, 768, [500], 128, 1, 16, 1, False),
    (256, 256, [400], 31, 1, 256, 1, False),
    (128, 128, [4096], 7, 1, 1, 3, False),
    (256, 128, [256], 16, 8, 1, 1, True),
    (32, 32, [81, 400], 11, 1, 1, 1, False),
    (32, 32, [24, 32, 64], 3, 1, 1, 1, False),
    (1, 32, [48, 48, 48], 3, 1, 1, 1, False),
    (64, 32, [16, 16, 16], 2, 2, 1, 1, True),
]
_FIELDS = ("channels", "filters", "size", "kernel", "stride", "groups", "dilation", "transposed")
_CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}
_SEGMENT = 20 << 20
"""The most by which the allocator rounds a request up to a segment."""


def _convolution(run: Callable[..., Row], layer: Row, batch: int, dtype: str, channels_last: bool) -> Row:
    channels, filters, size, kernel, stride, groups, dilation, transposed = (layer[field] for field in _FIELDS)
    if channels_last and len(size) not in _CHANNELS_LAST:
        return {"skipped": "one dimension has no channels-last format"}
    layout = _CHANNELS_LAST[len(size)] if channels_last else torch.contiguous_format
    sides = [channels, filters // groups] if transposed else [filters, channels // groups]
    data, weight = (
        operand(*shape, dtype=dtype).detach().contiguous(memory_format=layout).requires_grad_()
        for shape in ([batch, channels, *size], [*sides, *[kernel] * len(size)])
    )
    convolve = getattr(functional, f"conv{'_transpose' * transposed}{len(size)}d")
    padding = dilation * (kernel - 1) // 2
    return run(partial(convolve, stride=stride, padding=padding, groups=groups, dilation=dilation), data, weight)


def _with_room(convolve: Callable[..., Tensor], *operands: Tensor) -> Row:
    return both_passes(lambda: convolve(*operands))


def _without_room(convolve: Callable[..., Tensor], *operands: Tensor) -> Row:
    """There is room for the output, the three gradients and their rounding. `failed` tells if that was too little."""
    output = convolve(*(torch.empty_like(each, device="meta") for each in operands))
    torch.cuda.empty_cache()
    results = 2 * output.nbytes + sum(each.nbytes for each in operands)
    allow(torch.cuda.memory_reserved() + results + 2 * _SEGMENT)
    try:
        return both_passes(lambda: convolve(*operands))
    except RuntimeError as error:
        return {"failed": one_line(error)}
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _over_layers(run: Callable[..., Row], share: slice) -> Iterator[Row]:
    return over_grid(
        partial(_convolution, run),
        share,
        layer=[dict(zip(_FIELDS, layer, strict=True)) for layer in _LAYERS],
        batch=[8, 64],
        dtype=["float32", "float16", "bfloat16"],
        channels_last=[False, True],
    )


def roomy(share: slice) -> Iterator[Row]:
    return _over_layers(_with_room, share)


def cramped(share: slice) -> Iterator[Row]:
    return _over_layers(_without_room, share)


def benchmarked(share: slice) -> Iterator[Row]:
    """PyTorch remembers the plan for each shape, so the trials show only in a process that has run none."""
    torch.backends.cudnn.benchmark = True
    return roomy(share)
