"""The order in which autograd runs the nodes that a backward pass made, as for a gradient penalty.

Of the nodes that are ready, the one with the highest sequence number runs first, and each thread counts for itself
(`ReadyQueue::CompareNodeTaskTime` in torch/csrc/autograd/engine.h, and aten/src/ATen/SequenceNumber.cpp). A card's
backward pass has a thread of its own, so its nodes have low numbers and run late. For meta tensors it runs in the
caller's thread, where they would run first.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from oomcheck.meta.backward import in_backward
from oomcheck.meta.recorder import FIRST_NUMBER
from oomcheck.meta.state import current

_MADE = "nodes made in backward"


def run_as_on_card(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Takes the arguments of `_engine_run_backward`: outputs, their gradients, `keep_graph`, `create_graph`, inputs."""
    if not args[3] or in_backward():
        return run(*args, **kwargs)
    first = torch.autograd._get_sequence_nr()
    results = run(*args, **kwargs)
    made = torch.autograd._get_sequence_nr() - first
    leaves = (node.variable.grad for node in _nodes(args[0]) if hasattr(node, "variable"))
    before = current().kept.get(_MADE, 0)
    for node in list(_nodes(results or leaves)):
        if 0 <= (number := node._sequence_nr() - first) < made:
            node.metadata[FIRST_NUMBER] = first + number
            # Our one counter is ahead of the caller's own by `before`, which is also where the card's thread stands.
            node._set_sequence_nr(2 * before + number)
    current().kept[_MADE] = before + made
    return results


def _nodes(tensors: Iterable[Any]) -> Iterator[Any]:
    waiting: list[Any] = [each.grad_fn for each in tensors if isinstance(each, Tensor)]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield node
