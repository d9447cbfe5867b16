"""What a piece has to know of autograd's graph: which calls wait for a backward pass, and what one reaches."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

_OUTPUTS, _INPUTS, _WEIGHTS = "oomcheck outputs", "oomcheck inputs", "oomcheck weights"
"""Keys in the metadata of a node, which dies with it."""


class PendingGraph:
    """Lives as long as the autograd nodes of one traced call's outputs."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self.has_run = False
        for node in filter(None, (each.grad_fn for each in outputs)):
            node.register_prehook(self._note_run)

    def _note_run(self, _: Any) -> None:
        self.has_run = True


def new_outputs(results: Sequence[Tensor], arguments: Sequence[Tensor]) -> list[Tensor]:
    """The results that a call has put into the graph, without the arguments that it only handed back."""
    given = set(map(id, arguments))
    return [each for each in results if each.grad_fn is not None and id(each) not in given]


def mark_call(number: int, outputs: Sequence[Tensor], arguments: Sequence[Tensor]) -> None:
    """Lets `reached_from` step over the inside of a call, which a hollow one does not have."""
    inputs = [(each.grad_fn, each.output_nr) for each in arguments if each.grad_fn is not None]
    for place, output in enumerate(outputs):
        metadata: Any = output.grad_fn and output.grad_fn.metadata
        metadata.setdefault(_OUTPUTS, {}).setdefault(output.output_nr, (number, place))
        metadata[_INPUTS] = [edge for edge in inputs if edge[0] is not output.grad_fn]


def keep_alive(weights: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Has the outputs' nodes hold the trained weights.

    A real graph holds its weights, and so their gradients, even after its backward pass and the model's end.
    """
    trained = [weight for weight in weights if weight.requires_grad]
    for output in outputs:
        metadata: Any = output.grad_fn and output.grad_fn.metadata
        metadata[_WEIGHTS] = trained


def reached_from(roots: Sequence[Any]) -> Hashable:
    """The outputs of calls that a backward pass from these tensors goes through. Another head needs other memory."""
    waiting: list[Any] = [(each.grad_fn, each.output_nr) for each in roots if isinstance(each, Tensor)]
    reached, seen = set(), set()
    while waiting:
        node, number = waiting.pop()
        if node is None or hasattr(node, "variable"):
            continue
        if outputs := node.metadata.get(_OUTPUTS):
            reached.add(outputs.get(number))
        if node not in seen:
            seen.add(node)
            waiting += node.metadata[_INPUTS] if outputs else node.next_functions
    return frozenset(reached)
