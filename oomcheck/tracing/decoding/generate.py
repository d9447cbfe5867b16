"""transformers' `generate` runs as it is, but for its stop test: no sequence ends before the limit."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from oomcheck.errors import TraceError
from oomcheck.guesses import stated
from oomcheck.meta.call_sites import current_line
from oomcheck.meta.state import Tracing, current, slot
from oomcheck.meta.storage import is_meta
from oomcheck.meta.symbolic.sizes import Size, hint, node_of
from oomcheck.meta.values.recipes import KnownTensor, Origin, Scenario, define, known_tensor
from oomcheck.patching import patch, require, when_imported, wrap
from oomcheck.trace.labels import Category
from oomcheck.tracing.annotator import annotator
from oomcheck.tracing.decoding.fast_forward import LAST_TRACED, FastForward
from oomcheck.tracing.observer import Observer
from oomcheck.tracing.variables.holders import locals_of

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class _Generation:
    """One call of `generate`."""

    def __init__(self, tracing: Tracing) -> None:
        self._tracing, self._forward = tracing, FastForward(tracing, locals_are_bounds=False)
        self.prompt: KnownTensor | None = None
        self._length: Size = None
        self._branches = set(tracing.unknowns.branches)

    def goes_on(self, frame: FrameType) -> bool:
        """Stands for the test of the `while` loop in this frame: true until the limit. It skips tokens where it can."""
        with locals_of(frame) as names:
            limit, ids = names["stopping_criteria"].max_length, names["input_ids"]
            if self._length is None:
                self.prompt, self._length = known_tensor(ids), ids.shape[1]
            else:  # assisted decoding may add several tokens at once
                self._length = max(self._length + 1, ids.shape[1])
            for name in _CACHE_NAMES:
                label_cache(names["model_kwargs"].get(name))
            del ids
        if limit is None:
            raise TraceError(f"The generation at {current_line()} has no limit.", "Give it `max_new_tokens`.")
        self._forget_stop_tests(frame.f_code.co_filename)
        if self._length >= limit:
            self._forward.finish()
            with locals_of(frame) as names:
                _choose_longest_beams(names.get("beam_indices"))
            return False
        self._forward.turn(frame)
        self._length += self._forward.jump(frame, limit - self._length - LAST_TRACED)
        return True

    def _forget_stop_tests(self, file: str) -> None:
        """Drops the branches that this call has met in `file`. Their outcome is not used, so no pass need flip them."""
        for line in [
            line for line in self._tracing.unknowns.branches if line.startswith(file) and line not in self._branches
        ]:
            del self._tracing.unknowns.branches[line]


def _running() -> list[_Generation]:
    running: list[_Generation] = current().kept.setdefault("generations", [])
    return running


def _tensors_in(cache: Any) -> Iterator[Tensor]:
    for name in ("self_attention_cache", "cross_attention_cache"):
        if hasattr(cache, name):
            yield from _tensors_in(getattr(cache, name))
    layers = [vars(layer).values() for layer in getattr(cache, "layers", ())]
    # Before transformers 4.54 a cache has no layers, but a list of keys and one of values.
    layers = layers or [getattr(cache, "__dict__", {}).get(name, ()) for name in ("key_cache", "value_cache")]
    yield from (value for layer in layers for value in layer if isinstance(value, Tensor))


def label_cache(cache: Any) -> None:
    for tensor in _tensors_in(cache):
        annotator().label(tensor, Category.KV_CACHE)


def _update_cache(update: Any, cache: Any, *args: Any, **kwargs: Any) -> Any:
    states = update(cache, *args, **kwargs)
    for tensor in states if slot.tracing and _running() else ():
        if isinstance(tensor, Tensor):
            annotator().label(tensor, Category.KV_CACHE)
    return states


def _choose_longest_beams(indices: Any) -> None:
    """Gives the beams' indices the value 0, so that no beam is cut.

    Beam search cuts its result to the longest beam, which it tells by the indices that are no longer -1.
    """
    if isinstance(indices, Tensor) and is_meta(indices):
        define(indices, lambda _: torch.zeros(()), frozenset(), Origin.CONSTANT)


def _define_tokens(sequences: Tensor, prompt: KnownTensor | None, token: int) -> None:
    """Gives generated sequences the prompt and then `token`, so that code which looks for their end finds none."""
    sizes, tracing = list(sequences.shape), current()

    def compute(scenario: Scenario) -> Tensor:
        shape = [size if type(size) is int else node_of(size).evaluate(dict(scenario.shape)) for size in sizes]
        tokens = torch.full(shape, token)
        if prompt is not None and len(start := prompt.at(scenario)) == len(tokens):
            tokens[:, : start.shape[1]] = start
        return tokens

    origin = Origin.DATA if tracing.unknowns.steer else Origin.STAND_IN
    define(sequences, compute, prompt.symbols if prompt else frozenset(), origin)


def _generate(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs `generate` as one call of the model, so that a script's step is not cut at each token."""
    observer = annotator()
    if slot.tracing is None or not isinstance(observer, Observer):
        return original(model, *args, **kwargs)
    _running().append(generation := _Generation(slot.tracing))
    try:
        with torch.no_grad():
            result = observer.call_module(original, model, args, kwargs)
    finally:
        _running().pop()
    sequences = getattr(result, "sequences", result)
    if isinstance(sequences, Tensor) and is_meta(sequences) and sequences.dim() == 2:
        # Vocabularies keep their special tokens at either end.
        vocabulary = getattr(model.config.get_text_config(decoder=True), "vocab_size", 0)
        _define_tokens(sequences, generation.prompt, hint(vocabulary) // 2)
    observer.guess(stated("In generation, no sequence is taken to stop before the limit on its length."))
    return result


def _has_unfinished_sequences(original: Any, *args: Any, **kwargs: Any) -> bool:
    unfinished: bool = original(*args, **kwargs)
    # The frames are this one's, that of the wrapper which `patching.wrap` makes, and the loop's.
    return _running()[-1].goes_on(sys._getframe(2)) if slot.tracing and _running() else unfinished


def _patch_generation(module: Any) -> None:
    mixin = require(module, "GenerationMixin")
    wrap(mixin, "generate", _generate)
    wrap(mixin, "_has_unfinished_sequences", _has_unfinished_sequences)
    if hasattr(module, "DeferredStopCheck"):  # it reads the same test a step later, through an event on the card
        patch(module, "DeferredStopCheck.is_supported", staticmethod(lambda *args, **kwargs: False))
    beams_go_on = require(mixin, "_beam_search_has_unfinished_sequences")

    def always(*args: Any, **kwargs: Any) -> Any:
        unfinished = beams_go_on(*args, **kwargs)
        return True if slot.tracing else unfinished

    patch(mixin, "_beam_search_has_unfinished_sequences", staticmethod(always))


def _patch_caches(module: Any) -> None:
    """Has every cache's `update` label its results.

    Before transformers 4.54 each kind of cache has an `update` of its own.
    """
    for kind in (module.Cache, *module.Cache.__subclasses__()):
        if "update" in vars(kind):
            wrap(kind, "update", _update_cache)


def install() -> None:
    when_imported("transformers.generation.utils", _patch_generation)
    when_imported("transformers.cache_utils", _patch_caches)
