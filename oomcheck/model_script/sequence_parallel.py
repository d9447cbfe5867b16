"""Sequence parallelism, as in Megatron-LM and torchtitan: between the split layers, each rank holds some of the tokens.

Tokens are dimension 1. They are scattered before the first block and gathered after the last, so norms, dropout and
the residual stream work on a part. Attention and the MLP gather their input, and their last layer scatters its output.
"""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import Tensor, nn

from oomcheck.errors import InputError

Move = Callable[[Tensor], Tensor]


def _on_first(move: Move, values: Any) -> Any:
    return move(values) if isinstance(values, Tensor) else type(values)([move(values[0]), *values[1:]])


def _before(module: nn.Module, move: Move) -> None:
    """Has `move` applied to the module's first input before each call."""

    def hook(_: nn.Module, args: Any, kwargs: Any) -> Any:
        if args:
            return _on_first(move, args), kwargs
        name = next(name for name, value in kwargs.items() if isinstance(value, Tensor))
        return args, {**kwargs, name: move(kwargs[name])}

    module.register_forward_pre_hook(hook, with_kwargs=True)


def split_tokens(model: nn.Module, mesh: Any, plan: Mapping[str, str]) -> dict[str, Any]:
    """Adds the scatters and gathers, and gives the styles that differ from those of plain tensor parallelism."""
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.distributed.tensor.parallel import RowwiseParallel

    def moving(source: Any, target: Any) -> Move:
        return lambda tensor: DTensor.from_local(tensor, mesh, [source]).redistribute(mesh, [target]).to_local()

    scatter, gather = moving(Replicate(), Shard(1)), moving(Shard(1), Replicate())
    modules, patterns = dict(model.named_modules()), [pattern for pattern, style in plan.items() if style == "colwise"]
    stacks = [name for name, module in modules.items() if isinstance(module, nn.ModuleList)]
    layers = [name for name in modules if any(fnmatchcase(name, pattern) for pattern in patterns)]
    used = [stack for stack in stacks if any(name.startswith(f"{stack}.") for name in layers)]
    if len(used) != 1:
        remedy = "Check the script itself with `command`."
        raise InputError("the split layers must lie in one list of blocks", remedy, key="distributed.sequence_parallel")
    blocks = list(modules[used[0]].children())
    _before(blocks[0], scatter)
    blocks[-1].register_forward_hook(lambda _, __, output: _on_first(gather, output))
    # Layers with one parent, such as the queries, keys and values, share one gathered input.
    parents = {name: modules[name.rpartition(".")[0]] for name in layers if name.startswith(f"{used[0]}.")}
    for module in {modules[name] if parent in blocks else parent for name, parent in parents.items()}:
        _before(module, gather)
    return {"rowwise": partial(RowwiseParallel, output_layouts=Shard(1))}
