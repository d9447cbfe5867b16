"""Sparse matrices that take the memory of their entries, and their products with dense ones.

PyTorch's own sparse meta tensors have no entries. So one of ours is a subclass that holds its indices and values as
ordinary traced tensors. It serves a fixed adjacency matrix and an embedding's gradient, and refuses the rest by name.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import TensorBase

from oomcheck.cuda.rules import aten
from oomcheck.guesses import stated
from oomcheck.meta.state import current, slot
from oomcheck.meta.storage import META, is_meta, unknown
from oomcheck.patching import wrap
from oomcheck.tracing.dispatch.default_rule import UntraceableOperator
from oomcheck.tracing.dispatch.value_dependent import special

_PRODUCTS = ("mm", "matmul", "__matmul__", "_sparse_mm", "spmm", "dsmm")
_BAG_MEAN = 1
"""The number of embedding_bag's mode `mean`."""


class Sparse(Tensor):
    _places: list[Tensor]
    """The indices, or the starts of the rows and the columns."""
    _local_tensor: Tensor
    """The values. The tracer takes a subclass's device from this attribute."""
    _is_coalesced: bool

    @staticmethod
    def __new__(cls: Any, places: list[Tensor], values: Tensor, shape: Sequence[Any], coalesced: bool) -> "Sparse":
        if values.requires_grad and torch.is_grad_enabled():
            raise UntraceableOperator("a sparse matrix whose values need a gradient")
        made: Sparse = TensorBase._make_wrapper_subclass(cls, shape, dtype=values.dtype, device=META)
        made._places, made._local_tensor, made._is_coalesced = places, values, coalesced
        return made

    @classmethod
    def of(cls, real: Tensor) -> "Sparse":
        if real.layout == torch.sparse_coo:
            return cls([real._indices()], real._values(), real.shape, real.is_coalesced())
        if real.layout == torch.sparse_csr:
            return cls([real.crow_indices(), real.col_indices()], real.values(), real.shape, True)
        raise UntraceableOperator(f"a tensor of the layout {real.layout}")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = getattr(function, "__name__", "") in _PRODUCTS and len(args) == 2 and not kwargs
        if is_product and not isinstance(args[1], Sparse):
            return _product(*args)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if (rule := _OPERATORS.get(function._schema.name.removeprefix("aten::"))) is None:
            raise UntraceableOperator(f"{function.name()} on a sparse matrix")
        return rule(*args, **(kwargs or {}))

    def _with(self, change: Callable[[Tensor], Tensor], values: Tensor | None = None) -> "Sparse":
        values = change(self._local_tensor) if values is None else values
        return Sparse([change(each) for each in self._places], values, self.shape, self._is_coalesced)

    def moved(self, *args: Any, **kwargs: Any) -> "Sparse":
        """As `Tensor.to`."""
        values = self._local_tensor.to(*args, **kwargs)
        return (
            self if values is self._local_tensor else self._with(lambda each: each.to(values.device, copy=True), values)
        )

    def _as_coo(self) -> "Sparse":
        if len(self._places) == 1:
            return self
        return Sparse([unknown(self._places[1].new_empty(2, self._nnz()))], self._local_tensor, self.shape, True)

    def _as_csr(self) -> "Sparse":
        if len(self._places) == 2:
            return self
        whole = self._coalesce()
        starts = unknown(whole._places[0].new_empty(self.shape[0] + 1))
        return Sparse([starts, whole._places[0][1].clone()], whole._local_tensor, self.shape, True)

    def _coalesce(self) -> "Sparse":
        """A coalesced copy, unless the matrix is coalesced already.

        Duplicates are taken to be none. From _coalesce_sparse_cuda in SparseCUDATensor.cu.
        """
        if self._is_coalesced:
            return self
        _sorted_flat_indices = [self._places[0].new_empty(self._nnz()) for _ in range(5)]
        return Sparse([self._places[0].clone()], self._local_tensor.clone(), self.shape, True)

    def _transposed(self) -> "Sparse":
        return Sparse([self._as_coo()._places[0].clone()], self._local_tensor.clone(), self.shape[::-1], False)

    def _nnz(self) -> Any:
        return self._local_tensor.shape[0]


_MEMBERS: dict[str, Any] = {
    "layout": property(lambda self: torch.sparse_coo if len(self._places) == 1 else torch.sparse_csr),
    "is_sparse": property(lambda self: len(self._places) == 1),
    "is_sparse_csr": property(lambda self: len(self._places) == 2),
    "is_coalesced": lambda self: self._is_coalesced,
    "coalesce": Sparse._coalesce,
    "t": Sparse._transposed,
    "T": property(Sparse._transposed),
    "to_sparse_csr": Sparse._as_csr,
    **dict.fromkeys(("to_sparse", "to_sparse_coo"), Sparse._as_coo),
    **dict.fromkeys(("indices", "_indices", "crow_indices"), lambda self: self._places[0]),
    "col_indices": lambda self: self._places[1],
    **dict.fromkeys(("values", "_values"), lambda self: self._local_tensor),
    "to_dense": lambda self: unknown(self._local_tensor.new_empty(self.shape)),
    "new": lambda self, indices, values, shape: Sparse([indices], values, shape, False),
    "__deepcopy__": lambda self, _: self.clone(),
    "float": lambda self: self.moved(torch.float32),
    "half": lambda self: self.moved(torch.float16),
    "__repr__": lambda self: f"tensor(..., size={tuple(self.shape)}, nnz={self._nnz()}, layout={self.layout})",
}
for _name, _member in _MEMBERS.items():
    setattr(Sparse, _name, _member)


def _add(first: Tensor, second: Tensor, **_: Any) -> Tensor:
    """The sum of a sparse matrix and another.

    Two sparse ones are joined, entry after entry. From add_out_sparse_cuda in SparseCUDATensorMath.cu.
    """
    if not (isinstance(first, Sparse) and isinstance(second, Sparse)):
        return (second if isinstance(first, Sparse) else first).clone()
    indices = torch.cat([first._as_coo()._places[0], second._as_coo()._places[0]], 1)
    return Sparse([indices], torch.cat([first._local_tensor, second._local_tensor]), first.shape, False)


def _add_in_place(first: Tensor, second: Sparse, **_: Any) -> Tensor:
    if isinstance(first, Sparse):
        vars(first).update(vars(_add(first, second)))
    else:
        _scaled_values = second._local_tensor.clone()
    return first


def _scaled(first: Any, second: Any = 1) -> Sparse:
    matrix, factor = (first, second) if isinstance(first, Sparse) else (second, first)
    if isinstance(factor, Tensor) and factor.dim():
        raise UntraceableOperator("the product of a sparse matrix and another, entry by entry")
    return matrix._with(Tensor.clone)  # type: ignore[no-any-return]


_OPERATORS: dict[str, Callable[..., Any]] = {
    "detach": lambda matrix: matrix._with(Tensor.detach),
    "clone": lambda matrix, **_: matrix._with(Tensor.clone),
    "sparse_mask": lambda dense, mask: mask._with(Tensor.clone),
    "add": _add,
    "add_": _add_in_place,
    **dict.fromkeys(("mul", "div", "neg"), _scaled),
    **dict.fromkeys(("mul_", "div_", "zero_"), lambda matrix, *_: matrix),
}
"""What autograd and the optimizers do with a sparse gradient."""


@special("_sparse_coo_tensor_with_dims_and_tensors")
def _from_parts(device: Any, _: int, __: int, shape: Any, indices: Tensor, values: Tensor, /, **options: Any) -> Sparse:
    """A sparse matrix from its indices and values, as the backward pass of a sparse embedding makes its gradient."""
    return Sparse([indices], values, shape, bool(options.get("is_coalesced")))


@special("_embedding_bag_backward")
def _bags_backward(device: Any, gradient: Tensor, indices: Tensor, *rest: Any) -> Any:
    """The sparse gradient of an embedding bag, in which each index gets the gradient of its bag.

    From _embedding_bag_sparse_backward_symint in EmbeddingBag.cpp.
    """
    _offsets, owners, sizes, _maxima, rows, by_frequency, mode, is_sparse, _weights, *padding = rest
    if not is_sparse:
        return NotImplemented
    values = gradient.index_select(0, owners)
    if mode == _BAG_MEAN:
        counts = sizes.to(values.dtype)
        values *= counts.reciprocal().unsqueeze(1).index_select(0, owners)
    return aten.embedding_backward(values, indices, rows, padding[0] if padding else -1, by_frequency, True)


def _multiply(matrix: Sparse, dense: Tensor) -> Tensor:
    """Allocates the product of a sparse and a dense matrix.

    From s_addmm_out_sparse_dense_cuda in SparseCUDATensorMath.cu: cuSPARSE wants 32-bit CSR, and gives columns.
    """
    _zeros, result = (dense.new_empty(matrix.shape[0], *dense.shape[1:]) for _ in range(2))
    whole = matrix._coalesce()
    _narrow_indices = dense.new_empty(2 * whole._nnz() + matrix.shape[0] + 1, dtype=torch.int32)
    _by_columns, _contiguous = torch.empty_like(result), dense.contiguous()
    return unknown(result)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, held: list[Sparse]) -> Tensor:
        ctx.matrix = held[0]
        return _multiply(held[0], dense)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _product(ctx.matrix._transposed(), gradient), None


def _product(matrix: Sparse, dense: Tensor) -> Tensor:
    current().guess(stated("A sparse product is counted as PyTorch's source has it, without cuSPARSE's own buffer."))
    return _Product.apply(dense, [matrix])


def _is_traced(parts: Sequence[Any], device: Any) -> bool:
    on_card = device is not None and torch.device(device).type == "cuda"
    return slot.tracing is not None and (on_card or any(isinstance(each, Tensor) and is_meta(each) for each in parts))


def _make(count: int, original: Any, *args: Any, **options: Any) -> Tensor:
    """Stands for `sparse_coo_tensor` and `sparse_csr_tensor`.

    The first `count` arguments hold the indices. The values and the size follow them.
    """
    size, dtype, device = (
        args[count + 1] if len(args) > count + 1 else options.get("size"),
        options.get("dtype"),
        options.get("device"),
    )
    if len(args) <= count or not _is_traced(args, device):
        return original(*args, **options)
    if size is None:
        raise UntraceableOperator("a sparse matrix whose size follows its indices")
    values = torch.as_tensor(args[count], dtype=dtype, device=device)
    values = values.detach().requires_grad_() if options.get("requires_grad") else values
    places = [torch.as_tensor(each, device=values.device) for each in args[:count]]
    return Sparse(places, values, size, count == 2 or bool(options.get("is_coalesced")))


def install() -> None:
    wrap(torch, "sparse_coo_tensor", lambda *args, **kwargs: _make(1, *args, **kwargs))
    wrap(torch, "sparse_csr_tensor", lambda *args, **kwargs: _make(2, *args, **kwargs))
