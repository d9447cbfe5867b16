"""The workspaces of attention, the CTC loss, Fourier transforms and sparse products."""

from collections.abc import Iterator

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tools.measure_card.allocations import both_passes, operand, over_grid
from tools.measure_card.isolation import Row


def _attention(backend: str, dtype: str, shape: list[int], form: str, groups: int) -> Row:
    batch, heads, *rest = shape
    operands = [operand(batch, count, *rest, dtype=dtype) for count in (heads, heads // groups, heads // groups)]
    settings: Row = {"is_causal": form == "causal", "dropout_p": 0.125 * (form == "dropout"), "enable_gqa": groups > 1}
    if form == "masked":
        settings["attn_mask"] = torch.ones(batch, 1, rest[0], rest[0], dtype=torch.bool, device="cuda")
    with sdpa_kernel(getattr(SDPBackend, backend)):
        return both_passes(lambda: functional.scaled_dot_product_attention(*operands, **settings))


def attention(share: slice) -> Iterator[Row]:
    """A shape is the batch, heads, length and a head's width. `groups` query heads share a key."""
    return over_grid(
        _attention,
        share,
        backend=["EFFICIENT_ATTENTION", "FLASH_ATTENTION", "CUDNN_ATTENTION"],
        dtype=["float16", "bfloat16"],
        shape=[[4, 12, 512, 64], [32, 12, 197, 64], [2, 32, 2048, 128], [1, 32, 8192, 128], [3, 8, 1001, 256]],
        form=["plain", "causal", "masked", "dropout"],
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


def ctc(share: slice) -> Iterator[Row]:
    return over_grid(
        _ctc, share, cudnn=[True, False], batch=[8, 32], frames=[400, 1500], classes=[32, 1024], tokens=[50, 250]
    )


def _fourier(transform: str, shape: list[int]) -> Row:
    data = operand(*shape, dtype="complex64" if transform.startswith("irfft") else "float32")
    return both_passes(lambda: getattr(torch.fft, transform)(data))


def fourier(share: slice) -> Iterator[Row]:
    """cuFFT has kernels for small prime factors, and takes other lengths through longer transforms."""
    lengths = [257, 400, 512, 1023, 1024, 2048, 4099, 16000, 65536, 100003, 1 << 20]
    return over_grid(
        _fourier,
        share,
        transform=["rfft", "irfft", "fft", "rfft2", "irfft2", "fft2"],
        shape=[[4, (1 << 20) // length, length] for length in lengths] + [[64, 56, 56], [32, 256, 256], [8, 421, 421]],
    )


def _sparse(layout: str, rows: int, entries: int, width: int) -> Row:
    """`layout` is `csr`, `coo`, or `uncoalesced` for COO whose entries are in no order."""
    places = torch.randint(rows, (2, entries), generator=torch.Generator().manual_seed(0))
    matrix = torch.sparse_coo_tensor(places, torch.ones(entries), (rows, rows))
    matrix = matrix if layout == "uncoalesced" else matrix.coalesce()
    matrix, dense = (matrix.to_sparse_csr() if layout == "csr" else matrix).cuda(), operand(rows, width)
    return {"stored": matrix._nnz(), **both_passes(lambda: torch.sparse.mm(matrix, dense))}


def sparse(share: slice) -> Iterator[Row]:
    return over_grid(
        _sparse,
        share,
        layout=["coo", "uncoalesced", "csr"],
        rows=[10_007, 200_003],
        entries=[300_001, 3_000_001],
        width=[16, 250],
    )
