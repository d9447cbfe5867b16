"""The workspaces of convolutions, attention, the CTC loss and Fourier transforms."""

from collections.abc import Iterator

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tools.measure_card.allocations import both_passes, operand, over_grid
from tools.measure_card.isolation import Row

# Channels in and out, the input's size, kernel, stride and groups: layers of ResNet, VGG, ConvNeXt, ResNeXt, ViT,
# Whisper and a cost volume.
_LAYERS = [
    (64, 64, [56, 56], 3, 1, 1),
    (3, 64, [224, 224], 7, 2, 1),
    (64, 256, [56, 56], 1, 1, 1),
    (256, 512, [56, 56], 1, 2, 1),
    (512, 512, [7, 7], 3, 1, 1),
    (64, 64, [224, 224], 3, 1, 1),
    (96, 96, [56, 56], 7, 1, 96),
    (256, 256, [28, 28], 3, 1, 32),
    (3, 768, [224, 224], 16, 16, 1),
    (384, 384, [3000], 3, 2, 1),
    (32, 32, [24, 32, 64], 3, 1, 1),
]
_LAYER_FIELDS = ("channels", "filters", "size", "kernel", "stride", "groups")
_CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


def _convolution(layer: Row, batch: int, dtype: str, channels_last: bool) -> Row:
    channels, filters, size, kernel, stride, groups = (layer[field] for field in _LAYER_FIELDS)
    if channels_last and len(size) not in _CHANNELS_LAST:
        return {"skipped": "one dimension has no channels-last format"}
    layout = _CHANNELS_LAST[len(size)] if channels_last else torch.contiguous_format
    data, weight = (
        operand(*shape, dtype=dtype).detach().contiguous(memory_format=layout).requires_grad_()
        for shape in ([batch, channels, *size], [filters, channels // groups, *[kernel] * len(size)])
    )
    convolve = getattr(functional, f"conv{len(size)}d")
    return both_passes(lambda: convolve(data, weight, None, stride, (kernel - 1) // 2, 1, groups))


def convolution() -> Iterator[Row]:
    return over_grid(
        _convolution,
        layer=[dict(zip(_LAYER_FIELDS, layer, strict=True)) for layer in _LAYERS],
        batch=[8, 64],
        dtype=["float32", "float16"],
        channels_last=[False, True],
    )


def benchmarked_convolution() -> Iterator[Row]:
    """PyTorch remembers the plan for each shape, so the trials show only in a process that has run none."""
    torch.backends.cudnn.benchmark = True
    return convolution()


def _attention(backend: str, dtype: str, shape: list[int], causal: bool, groups: int) -> Row:
    batch, heads, *rest = shape
    operands = [operand(batch, count, *rest, dtype=dtype) for count in (heads, heads // groups, heads // groups)]
    settings = {"is_causal": causal, "enable_gqa": groups > 1}
    with sdpa_kernel(getattr(SDPBackend, backend)):
        return both_passes(lambda: functional.scaled_dot_product_attention(*operands, **settings))


def attention() -> Iterator[Row]:
    """A shape is the batch, heads, length and a head's width. `groups` query heads share a key."""
    return over_grid(
        _attention,
        backend=["EFFICIENT_ATTENTION", "FLASH_ATTENTION", "CUDNN_ATTENTION"],
        dtype=["float16", "bfloat16"],
        shape=[[4, 12, 512, 64], [32, 12, 197, 64], [2, 32, 2048, 128], [1, 32, 8192, 128], [3, 8, 1001, 256]],
        causal=[False, True],
        groups=[1, 4],
    )


def _ctc(cudnn: bool, batch: int, frames: int, classes: int, tokens: int) -> Row:
    """PyTorch picks cuDNN only for int32 labels in one row on the CPU, with every input at full length."""
    scores = operand(frames, batch, classes)
    labels = (torch.arange(batch * tokens) % (classes - 1) + 1).to(torch.int32 if cudnn else torch.int64)
    labels = labels if cudnn else labels.cuda()
    return both_passes(
        lambda: functional.ctc_loss(scores, labels, [frames] * batch, [tokens] * batch, reduction="none")
    )


def ctc() -> Iterator[Row]:
    return over_grid(_ctc, cudnn=[True, False], batch=[8, 32], frames=[400, 1500], classes=[32, 1024], tokens=[50, 250])


def _fourier(transform: str, shape: list[int]) -> Row:
    data = operand(*shape, dtype="complex64" if transform.startswith("irfft") else "float32")
    return both_passes(lambda: getattr(torch.fft, transform)(data))


def fourier() -> Iterator[Row]:
    """cuFFT has kernels for small prime factors, and takes other lengths through longer transforms."""
    lengths = [257, 400, 512, 1023, 1024, 2048, 4099, 16000, 65536, 100003, 1 << 20]
    return over_grid(
        _fourier,
        transform=["rfft", "irfft", "fft", "rfft2", "irfft2", "fft2"],
        shape=[[4, (1 << 20) // length, length] for length in lengths] + [[64, 56, 56], [32, 256, 256], [8, 421, 421]],
    )
