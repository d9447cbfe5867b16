"""Splits a model's layers over some ranks with DTensor, by the config's plan or else by the one that
transformers has.
"""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from oomcheck.config.settings import DistributedSettings
from oomcheck.cuda.rules import TORCH
from oomcheck.errors import InputError
from oomcheck.model_script import sequence_parallel

_UNSCATTERED: dict[str, Any] = {"src_data_rank": None} if TORCH >= (2, 7) else {}
"""Each rank cuts its own part out of a weight, where torch allows that."""
_KEY = "distributed.tensor_parallel"


def _styles() -> dict[str, Any]:
    """What makes each parallel style, by transformers' name for it."""
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    def gathered() -> Any:
        return ColwiseParallel(output_layouts=Replicate())

    def of_whole_input() -> Any:
        return RowwiseParallel(input_layouts=Replicate())

    return {
        "colwise": ColwiseParallel,
        "rowwise": RowwiseParallel,
        **dict.fromkeys(("colwise_gather_output", "colwise_rep"), gathered),
        **dict.fromkeys(("rowwise_split_input", "rowwise_rep", "embedding_rowwise"), of_whole_input),
    }


def _own_plan(model: Any, ranks: int) -> dict[str, str]:
    """transformers' plan for the model: the style for each pattern of layer names."""
    # transformers 4 lists each layer twice, once as the model without its head names it.
    names, listed = [name for name, _ in model.named_modules()], getattr(model, "_tp_plan", None) or {}
    base = getattr(getattr(model, "config", None), "base_model_tp_plan", None) or {}  # 4.55 leaves this part out
    listed = {f"{model.base_model_prefix}.{pattern}": style for pattern, style in base.items()} | listed
    plan = {pattern: style for pattern, style in listed.items() if any(fnmatchcase(name, pattern) for name in names)}
    if not plan:
        remedy = f"Give `{_KEY}_plan`, as in `{{blocks.*.up: colwise, blocks.*.down: rowwise}}`."
        raise InputError("the model has no plan for tensor parallelism", remedy, key=_KEY)
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", ranks)
    if heads % ranks:
        raise InputError(f"{ranks} ranks cannot share {heads} heads", f"Choose a divisor of {heads}.", key=_KEY)
    # A split would undo the tie between the output layer and the embedding, so both stay whole.
    tied = getattr(model.config, "tie_word_embeddings", False)
    ends = (model.get_input_embeddings(), model.get_output_embeddings()) if tied else ()
    whole = {name for name, module in model.named_modules() if module in ends}
    return {pattern: style for pattern, style in plan.items() if pattern not in whole}


def by_mesh(parameters: Iterable[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Groups the parameters by mesh, since no operator takes both kinds.

    Layers that are split have a mesh of two dimensions, and the others of one.
    """
    groups: dict[int, list[nn.Parameter]] = {}
    for parameter in parameters:
        groups.setdefault(len(getattr(parameter, "placements", ())), []).append(parameter)
    return list(groups.values())


def split_layers(model: nn.Module, mesh: Any, spec: DistributedSettings) -> None:
    from torch.distributed.tensor.parallel import parallelize_module

    plan: Mapping[str, str] = spec.tensor_parallel_plan or _own_plan(model, spec.tensor_parallel)
    styles, modules = _styles(), dict(model.named_modules())
    if spec.sequence_parallel:
        styles |= sequence_parallel.split_tokens(model, mesh, plan)
    for pattern, style in plan.items():
        chosen = [module for name, module in modules.items() if fnmatchcase(name, pattern)]
        if not chosen or style not in styles or not all(type(each) in (nn.Linear, nn.Embedding) for each in chosen):
            raise InputError(
                f"`{pattern}: {style}` cannot be applied",
                f"Each pattern must match only linear layers or embeddings, with one of: {', '.join(styles)}.",
                key=f"{_KEY}_plan",
            )
        for module in chosen:
            parallelize_module(module, mesh, styles[style](), **_UNSCATTERED)
