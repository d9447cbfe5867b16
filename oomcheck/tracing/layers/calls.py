"""One call of a layer, described so that it can be held against another."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, nn

from oomcheck.meta.state import Tracing
from oomcheck.tracing.layers.patterns import allocation_in, expect, form_of
from oomcheck.tracing.layers.stacks import Likeness, Stack
from oomcheck.tracing.modes import modes
from oomcheck.tracing.variables.trees import Tree


class LayerCall:
    """A layer with its arguments. Their tensors are held weakly, since the layer may take one out of a cache."""

    def __init__(self, tracing: Tracing, stack: Stack, place: int, layer: nn.Module, args: Any, kwargs: Any) -> None:
        """Raises Unlike if no other layer could repeat such a call."""
        self.stack, self.place, self.name = stack, place, stack.names[place]
        self._layer, self._given = layer, (args, kwargs)
        tree = Tree(self._given)
        expect(tree.is_whole and tree.tensors and not any(map(callable, (*args, *kwargs.values()))))
        expect(allocation_in(tree.tensors[0]) and not any(each.requires_grad for each in tree.tensors[1:]))
        self._outline, self._tensors = tree.outline, [weakref.ref(each) for each in tree.tensors]
        self._setting = form_of(tree.tensors[0]), modes(tracing)
        self.likeness = Likeness(layer, stack.labels)
        expect(self.likeness.is_plain and all(each is not None for each in self.likeness.other_tensors))

    @property
    def tensors(self) -> list[Any]:
        """The tensors among the arguments. The first is the hidden one, which is handed from layer to layer."""
        return [reference() for reference in self._tensors]

    @property
    def hidden(self) -> Tensor:
        return self.tensors[0]  # type: ignore[no-any-return]

    def key(self, read: frozenset[str]) -> Hashable:
        """A key that is equal for calls that do the same.

        That holds if they read only these labels and share all but the hidden tensor.
        """
        return self._outline, self._setting, self.likeness.key(read)

    def is_given(self, tensors: Sequence[Tensor | None]) -> bool:
        return list(map(id, tensors)) == list(map(id, self.tensors))

    def has_changed_nothing(self) -> bool:
        """Whether the layer and its arguments are as they were before the call."""
        tree, labels = Tree(self._given), self.stack.labels
        is_same_layer = Likeness(self._layer, labels).key(labels) == self.likeness.key(labels)
        return tree.outline == self._outline and self.is_given(tree.tensors) and is_same_layer
