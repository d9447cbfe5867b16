"""Fourier transforms, as in spectrograms that are made on the GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oomcheck.cuda.rules import empty_like, kernel, permuted, scratch
from oomcheck.guesses import stated
from oomcheck.meta.state import current
from oomcheck.meta.symbolic.sizes import Size
from oomcheck.trace.format import Certainty


def _transform(tensor: Tensor, dims: Sequence[int], last: Size, dtype: torch.dtype) -> Tensor:
    """A transform's result, and a copy of an input whose transformed dimensions are not innermost.

    Follows _exec_fft in cuda/SpectralOps.cpp. The work area is an estimate, since the mock GPU has no cuFFT.
    """
    order = [*(dim for dim in range(tensor.dim()) if dim not in dims), *dims]
    shape = [last if dim == dims[-1] else size for dim, size in enumerate(tensor.shape)]
    result, _dense = permuted(shape, dtype, order[::-1]), tensor.permute(order).contiguous()
    current().guess(stated("cuFFT's work area is estimated as one copy of the result, and may be twice as large."))
    scratch(result.numel() * dtype.itemsize, Certainty.ESTIMATE, 2.0)
    return result


@kernel("_fft_r2c")
def _from_real(tensor: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    """Follows _fft_r2c_cufft in cuda/SpectralOps.cpp."""
    size = tensor.shape[dims[-1]]
    return _transform(tensor, dims, size // 2 + 1 if onesided else size, tensor.dtype.to_complex())


@kernel("_fft_c2r")
def _to_real(tensor: Tensor, dims: Sequence[int], normalization: int, size: Size) -> Tensor:
    """Follows _fft_c2r_cufft in cuda/SpectralOps.cpp. cuFFT may overwrite the input, so it gets a copy."""
    return _transform(empty_like(tensor), dims, size, tensor.dtype.to_real())


@kernel("_fft_c2c")
def _complex(tensor: Tensor, dims: Sequence[int], *_: Any) -> Tensor:
    """Follows _fft_c2c_cufft in cuda/SpectralOps.cpp."""
    return _transform(tensor, dims, tensor.shape[dims[-1]], tensor.dtype) if dims else empty_like(tensor)
