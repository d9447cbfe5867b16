"""The operators that need no rule, because their kernels allocate their results and nothing else.

`python -m tools.operators.opinfo.check` holds them to the mock GPU.
"""

import torch
from torch._ops import OpOverload

PLAIN = frozenset(
    """
    copy_ zero_ resize_as_ narrow_copy channel_shuffle rsub.Tensor floor_divide floor_divide_.Tensor addr linalg_cross
    take put_ index_fill_.int_Scalar index_fill_.int_Tensor tril_indices triu_indices
    uniform_ normal_ cauchy_ exponential_ geometric_ log_normal_ random_ random_.from random_.to bernoulli_.float
    _embedding_bag_per_sample_weights_backward
    """.split()  # noqa: SIM905
)
_LISTS = ("aten::_foreach_", "aten::_fused_ada", "aten::_fused_sgd")
"""These go through multi_tensor_apply in cuda/MultiTensorApply.cuh, which passes addresses as kernel arguments."""
_NO_KERNELS = frozenset(
    {"prims", "fsdp", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor"}
)
"""Namespaces of collectives, and of the primitives in which meta kernels are written."""


def allocates_only_results(operator: OpOverload) -> bool:
    name = operator.name()
    if operator.namespace != "aten":
        return operator.namespace in _NO_KERNELS
    return name.removeprefix("aten::") in PLAIN or name.startswith(_LISTS) or torch.Tag.pointwise in operator.tags
