"""The call of `generate` that `evaluation.generate` asks for."""

import contextlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from oomcheck.errors import InputError

_KEY = "evaluation.generate"
_FOR_THE_LOSS = ("labels", "decoder_input_ids", "decoder_attention_mask")


def generate(model: Any, inputs: Any, arguments: Mapping[str, Any]) -> Tensor:
    """The tokens that the model generates.

    `generate` is not `forward`, so a sharded model has to be told to gather its outermost weights.
    """
    inner = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
    if not hasattr(inner, "generate"):
        raise InputError("the model has no `generate`", "Choose a task that generates, such as causal-lm.", key=_KEY)
    with contextlib.ExitStack() as gathered:
        if hasattr(type(model), "summon_full_params"):
            gathered.enter_context(model.summon_full_params(model, recurse=False, writeback=False))
        elif hasattr(type(model), "unshard"):
            model.unshard()
            gathered.callback(model.reshard)
        # Our training turns the cache off in the model's config.
        options = {"use_cache": True, **arguments} if hasattr(inner, "generation_config") else arguments
        if isinstance(inputs, Mapping):
            prompt = {name: value for name, value in inputs.items() if name not in _FOR_THE_LOSS}
            result = inner.generate(**prompt, **options)
        else:
            result = inner.generate(*(inputs if isinstance(inputs, tuple) else [inputs]), **options)
    return getattr(result, "sequences", result)
