"""Batches from the user's own function."""

import contextlib
import inspect
import sys
import traceback
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from oomcheck.config.fresh_imports import FreshImports
from oomcheck.config.limits import MAX_ROWS
from oomcheck.config.references import resolve
from oomcheck.config.settings import DataSettings
from oomcheck.data.samples import Groups, Samples
from oomcheck.errors import InputError

_KEY = "data.sampler"
_CONTRACT = "It may take lengths, dims, batch_size, epoch and seed, and gives lists of sample indices, one a batch."
_MOST_REPEATS = 1000
_imports = FreshImports()


def own_batches(samples: Samples, data: DataSettings, size: int, epoch: int) -> Groups:
    """One epoch's batches from the user's sampler function. What the function prints goes to standard error."""
    order, sizes = array("q"), array("q")
    most = min(max(_MOST_REPEATS * len(samples), 10**6), 2 * MAX_ROWS)
    try:
        with contextlib.redirect_stdout(sys.stderr), _imports.of(data.sampler):
            function = resolve(data.sampler, _KEY)
            for batch in function(**_arguments(function, samples, data, size, epoch)):
                before = len(order)
                order.extend(batch.tolist() if hasattr(batch, "tolist") else iter(batch))
                sizes.append(len(order) - before)
                if not sizes[-1]:
                    raise InputError(f"batch {len(sizes)} of the sampler is empty", _CONTRACT, key=_KEY)
                if len(order) > most:
                    raise InputError(f"the sampler gave over {most:,} samples", "Stop after one epoch.", key=_KEY)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        file = data.sampler.rpartition(":")[0]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        problem = f"the sampler failed with {type(error).__name__}: {error}"
        raise InputError(
            problem, _CONTRACT, key=_KEY, file=file if lines else None, line=lines[-1] if lines else None
        ) from None
    groups = Groups(np.array(order, np.int64), np.array(sizes, np.int64))
    if len(outside := groups.order[(groups.order < 0) | (groups.order >= len(samples))]):
        remedy = f"Indices run from 0 to {len(samples) - 1:,}."
        raise InputError(f"the sampler gave the index {outside[0]}", remedy, key=_KEY)
    return groups


def _arguments(
    function: Callable[..., Any], samples: Samples, data: DataSettings, size: int, epoch: int
) -> dict[str, Any]:
    """The offered arguments that the function names, with `data.sampler_args` on top."""
    offered: dict[str, Callable[[], Any]] = {
        "lengths": samples.sort_key.tolist,
        "dims": lambda: {name: column.tolist() for name, column in samples.lengths.items()},
        "batch_size": lambda: size,
        "epoch": lambda: epoch,
        "seed": lambda: data.seed,
    }
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: make() for name, make in offered.items() if takes_all or name in parameters} | data.sampler_args
