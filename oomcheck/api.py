"""Checks from Python. The command line is a thin layer over these.

The config and analysis modules are imported only once the worker has been started, so that both import at one time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oomcheck.errors import InputError
from oomcheck.worker.cache import TraceCache
from oomcheck.worker.client import Tracer

if TYPE_CHECKING:
    from oomcheck.config import Config
    from oomcheck.result import Remedy, Result
    from oomcheck.result.sweep import SweepRow
    from oomcheck.workloads.study import Progress, Study

    ConfigSource = str | Path | Mapping[str, Any] | Config


def check(
    config: ConfigSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    gpu: str | None = None,
    batch_size: int | None = None,
    search: bool = True,
    remedies: bool = True,
    details: bool = False,
    cache: bool = True,
    progress: Progress | None = None,
    on_verdict: Callable[[Result], None] | None = None,
    allow_doubts: bool | None = None,
) -> Result:
    """Says whether a job fits its card. The model runs in another process, so the caller's torch is left alone.

    `config` is the path of a YAML file or a dict of the same keys, and `overrides` maps dotted keys to values.
    `search` adds the largest safe batch, length and budget, `remedies` the changes that cure a job that does not fit,
    and `details` what `explain`, the picture and the snapshot show. `on_verdict` gets the result before those
    are added, which can take much longer than the verdict.

    Raises `InputError` if the config or a data file is wrong. A job that cannot be traced gives the verdict `unknown`,
    and so does one with doubts, unless `allow_doubts` makes it `tight`.
    """
    given = {"gpu.name": gpu, "batch_size": batch_size, "allow_doubts": allow_doubts}
    named = {key: value for key, value in given.items() if value is not None}
    with _study(config, {**(overrides or {}), **named}, cache, progress) as (study, loaded):
        from oomcheck.workloads.answer import answer

        return answer(study, loaded, search=search, remedies=remedies, details=details, on_verdict=on_verdict)


def fit(
    config: ConfigSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    cache: bool = True,
    progress: Progress | None = None,
) -> tuple[Result, Remedy | None]:
    """A script's verdict, and the least changed command that fits on the same cards, which may be unchanged."""
    with _study(config, overrides or {}, cache, progress) as (study, loaded):
        from oomcheck.command.words import command_text, filled
        from oomcheck.result import Remedy
        from oomcheck.workloads.answer import first_cure

        if (command := loaded.settings.command) is None:
            raise InputError("`fit` changes a command, and this config has none", "`oomcheck run` lists its remedies.")
        result = first_cure(study, loaded)
    if result.verdict == "fits":
        own = filled(command_text(command), loaded.settings.given_batch_size)
        return result, Remedy("", {}, "fits", result.peak_allocated_bytes or 0, True, own, loaded.settings.patch)
    usable = (
        each for each in result.remedies if each.command and each.verdict == "fits" and "gpu.count" not in each.set
    )
    return result, next(usable, None)


def sweep(
    config: ConfigSource,
    gpus: Sequence[str] | None = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    cache: bool = True,
    progress: Progress | None = None,
) -> list[SweepRow]:
    """The largest safe batch on each of `gpus`, for each combination of the values that `vary` gives for dotted keys.

    Each card has the catalogue's capacity and overhead, whatever the config says of its own.
    """
    with _study(config, overrides or {}, cache, progress) as (study, loaded):
        from oomcheck.workloads.sweep import USUAL_GPUS
        from oomcheck.workloads.sweep import sweep as sweep_cases

        return sweep_cases(study, loaded, [gpus] if isinstance(gpus, str) else gpus or USUAL_GPUS, vary or {})


@contextlib.contextmanager
def _study(
    source: ConfigSource, changes: Mapping[str, Any], cache: bool, progress: Progress | None
) -> Iterator[tuple[Study, Config]]:
    """Starts the worker and loads the config. An InputError raised inside is given the config's file and line."""
    with Tracer(TraceCache() if cache else None, progress=progress) as tracer:
        tracer.expect()
        from oomcheck.config import Config, load_config

        config = source.with_overrides(changes) if isinstance(source, Config) else load_config(source, changes)
        try:
            tracer.expect(config.settings)
            from oomcheck.workloads.study import Study

            yield Study(tracer, progress), config
        except InputError as error:
            raise config.locate(error) from None
