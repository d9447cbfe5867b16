"""Has a Hugging Face language model compute its loss a chunk of tokens at a time, and never hold all its logits."""

from itertools import pairwise
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from oomcheck.errors import InputError

_KEY = "training.loss_chunks"
_IGNORED = -100


class _ChunkedLoss:
    """In training, the head hands on the hidden states, and the loss applies it. Backward recomputes each chunk."""

    def __init__(self, model: Any, chunks: int) -> None:
        self._head, self._chunks, self._pending = model.get_output_embeddings(), chunks, False
        self._project, self._usual = self._head.forward, model.loss_function
        self._head.forward, model.loss_function = self._hand_on, self._loss

    def _hand_on(self, hidden: Tensor) -> Tensor:
        if not self._head.training:
            return self._project(hidden)
        if self._pending:
            raise InputError("this model does not compute its loss by `loss_function`", "Leave it out.", key=_KEY)
        self._pending = True
        return hidden

    def _of_chunk(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self._project(hidden).float(), labels, reduction="sum")

    def _loss(self, logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not self._head.training:
            return self._usual(logits, labels, *args, **kwargs)
        self._pending = False
        hidden, labels = logits.flatten(0, 1), functional.pad(labels, (0, 1), value=_IGNORED)[:, 1:].flatten()
        edges = [hidden.shape[0] * number // self._chunks for number in range(self._chunks + 1)]
        sums = [
            checkpoint(self._of_chunk, hidden[start:end], labels[start:end], use_reentrant=False)
            for start, end in pairwise(edges)
        ]
        return sum(sums[1:], sums[0]) / (labels != _IGNORED).sum()


def apply(model: Any, chunks: int) -> None:
    """Makes the model compute its training loss in so many chunks."""
    if not hasattr(model, "loss_function") or model.get_output_embeddings() is None:
        raise InputError("this needs a Hugging Face language model", "Chunk the loss in your own code.", key=_KEY)
    _ChunkedLoss(model, chunks)
