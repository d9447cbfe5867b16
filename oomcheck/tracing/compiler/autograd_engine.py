"""`torch.autograd.grad` in Python, for AOTAutograd. The C++ engine wants a driver even for fake CUDA tensors.

Nodes run in the engine's order, the newest ready one first, since that order is the backward graph's.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from oomcheck.patching import patch

Edges = list[tuple[Any, int]]


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _call(node: Any, gradients: list[Tensor | None]) -> list[Tensor | None]:
    """Runs a node's backward, and gives one gradient for each edge that leads somewhere."""
    if not isinstance(node, BackwardCFunction):
        results = zip(_as_tuple(node(*gradients)), node.next_functions, strict=True)
        return [result for result, (target, _) in results if target is not None]
    custom: Any = node
    device = next(gradient.device for gradient in gradients if gradient is not None)
    filled = [
        torch.zeros(wanted.shape, dtype=wanted.dtype, device=device) if gradient is None else gradient
        for gradient, wanted in zip(gradients, custom._input_metadata, strict=True)
    ]
    results = zip(_as_tuple(custom.apply(*filled)), custom.needs_input_grad, strict=False)
    return [result for result, needed in results if needed]


def _graph_below(roots: Sequence[GradientEdge]) -> dict[Any, Edges]:
    edges: dict[Any, Edges] = {}
    unseen = [root.node for root in roots]
    while unseen:
        if (node := unseen.pop()) not in edges:
            edges[node] = [edge for edge in node.next_functions if edge[0] is not None]
            unseen.extend(target for target, _ in edges[node])
    return edges


class _Arrived:
    """The gradients that wait at each node's inputs."""

    def __init__(self) -> None:
        self.at: dict[Any, dict[int, Tensor]] = defaultdict(dict)

    def add(self, node: Any, index: int, gradient: Tensor | None) -> None:
        """Adds a gradient to a node's input, as the engine's `validate_outputs` and `InputBuffer::add` do."""
        if gradient is None:
            return
        wanted, waiting = node._input_metadata[index], self.at[node]
        if not statically_known_true(sym_eq(tuple(gradient.shape), tuple(wanted.shape))):
            gradient = gradient.sum_to_size(wanted.shape)
        if gradient.dtype != wanted.dtype:
            gradient = gradient.to(wanted.dtype)
        waiting[index] = waiting[index] + gradient if index in waiting else gradient


def _run(edges: dict[Any, Edges], arrived: _Arrived) -> None:
    """Runs each node once all its gradients have arrived, the newest ready one first."""
    waiting = Counter(target for targets in edges.values() for target, _ in targets)
    ready = sorted((-node._sequence_nr(), id(node), node) for node in edges if not waiting[node])
    while ready:
        node = heapq.heappop(ready)[2]
        gradients = [arrived.at[node].get(index) for index in range(len(node._input_metadata))]
        results = _call(node, gradients) if edges[node] and arrived.at[node] else [None] * len(edges[node])
        for (target, index), result in zip(edges[node], results, strict=True):
            arrived.add(target, index, result)
            waiting[target] -= 1
            if not waiting[target]:
                heapq.heappush(ready, (-target._sequence_nr(), id(target), target))


def run_backward(
    outputs: Sequence[Any],
    gradients: Sequence[Tensor],
    retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor | None, ...]:
    """Stands for `_engine_run_backward`, and gives the gradient of each of `inputs`."""
    roots, wanted = (
        [each if isinstance(each, GradientEdge) else get_gradient_edge(each) for each in tensors]
        for tensors in (outputs, inputs)
    )
    arrived, task = _Arrived(), torch._C._current_graph_task_id
    patch(torch._C, "_current_graph_task_id", lambda: id(arrived))  # checkpointing keys its recomputation by this
    try:
        with torch.set_grad_enabled(create_graph):
            for root, gradient in zip(roots, gradients, strict=True):
                arrived.add(root.node, root.output_nr, gradient)
            _run(_graph_below(roots), arrived)
    finally:
        patch(torch._C, "_current_graph_task_id", task)
    return tuple(arrived.at[edge.node].get(edge.output_nr) for edge in wanted)
