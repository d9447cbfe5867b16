"""Sets a result against an earlier JSON report: what grew, and in which module."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any

from oomcheck.errors import InputError
from oomcheck.result import SCHEMA_VERSION, Result
from oomcheck.units import parse_size

MOST_BYTES = 256 * 2**20
MOST_MODULES = 10
_REMEDY = "Write one with `oomcheck run CONFIG --format json --output FILE`."


@dataclass(frozen=True)
class Difference:
    name: str
    """A category, or a module's path in which `*` stands for every index. "" is the model itself."""
    before: int
    after: int

    @property
    def bytes(self) -> int:
        return self.after - self.before


@dataclass(frozen=True)
class MaxGrowth:
    share: float = 0
    bytes: int = 0

    @classmethod
    def parse(cls, text: str) -> "MaxGrowth":
        """`5%`, or a size such as `200MiB`."""
        if percent := re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*%\s*", text, re.ASCII):
            return cls(share=float(percent[1]) / 100)
        try:
            if text.strip() == "0" or text.strip()[-1:].isalpha():
                return cls(bytes=parse_size(text))
        except InputError:
            pass
        raise InputError(f"{text!r} is not a growth", "Write a share such as 5%, or a size such as 200MiB.")


@dataclass(frozen=True)
class BaselineComparison:
    peak: Difference
    """Of the allocated peak."""
    growth: float
    """As a share of the earlier peak. Negative if it shrank."""
    categories: list[Difference]
    """Those that changed, the one that grew most first."""
    modules: list[Difference]
    """Likewise, for the few that changed most."""
    exceeded: bool
    """Whether the peak grew by more than the most that was allowed."""


def load_baseline(path: str | Path) -> list[dict[str, Any]]:
    """The reports in a file that `--format json` wrote for one config or for several."""
    try:
        if os.path.getsize(path) > MOST_BYTES:
            raise InputError("the baseline is far larger than a report", _REMEDY, file=str(path))
        document = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"the baseline cannot be read: {error.strerror}", _REMEDY, file=str(path)) from None
    except (ValueError, RecursionError) as error:
        line = getattr(error, "lineno", None)
        raise InputError("the baseline is not JSON", _REMEDY, file=str(path), line=line) from None
    reports = document.get("results", [document]) if isinstance(document, dict) else document
    if not (isinstance(reports, list) and reports and all(map(_is_report, reports))):
        raise InputError(f"the baseline is not a report of schema version {SCHEMA_VERSION}", _REMEDY, file=str(path))
    return reports


def compare(
    result: Result, baseline: Sequence[Mapping[str, Any]], max_growth: MaxGrowth | None = None
) -> BaselineComparison | None:
    """With the report of the same config or command, or with the only one. None if the result is `unknown`.

    Raises InputError if the baseline has no figures for this config, since a gate must not pass for want of them.
    """
    if result.peak_allocated_bytes is None:
        return None
    old = max(baseline, key=lambda report: _match(report, result))
    job = "command" if result.command and not result.config else "config"
    if len(baseline) > 1 and not _match(old, result):
        raise InputError(f"the baseline has no report of this {job}", _REMEDY, file=result.config)
    if not old.get("peak_allocated_bytes"):
        raise InputError(f"the baseline has no figures for this {job}", _REMEDY, file=result.config)
    peak = Difference("peak", old["peak_allocated_bytes"], result.peak_allocated_bytes)
    modules = _differences(_by_kind(old.get("modules", {})), _by_kind(result.modules)) if old.get("modules") else []
    largest = sorted(modules, key=lambda difference: -abs(difference.bytes))[:MOST_MODULES]
    return BaselineComparison(
        peak=peak,
        growth=peak.bytes / peak.before,
        categories=_differences(old.get("breakdown", {}), result.breakdown),
        modules=[difference for difference in modules if difference in largest],
        exceeded=max_growth is not None and peak.bytes > peak.before * max_growth.share + max_growth.bytes,
    )


def _is_report(report: object) -> bool:
    if not isinstance(report, dict) or report.get("schema_version") != SCHEMA_VERSION:
        return False
    tables = [report.get(name, {}) for name in ("breakdown", "modules")]
    return (
        isinstance(report.get("peak_allocated_bytes"), int | None)
        and isinstance(report.get("config"), str | None)
        and all(isinstance(table, dict) and all(isinstance(size, int) for size in table.values()) for table in tables)
    )


def _match(report: Mapping[str, Any], result: Result) -> int:
    """A command that was given after `--` has no path, and is known by its words."""
    if result.config is None and result.command:
        return int(report.get("command") == result.command)
    return _likeness(report.get("config"), result.config)


def _likeness(a: str | None, b: str | None) -> int:
    """How many parts the ends of two paths share. The baseline may come from a checkout in another place."""
    pairs = zip(PurePath(a or "").parts[::-1], PurePath(b or "").parts[::-1], strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _by_kind(modules: Mapping[str, int]) -> Counter[str]:
    """The layers of a stack grow alike, so they are counted as one."""
    sums: Counter[str] = Counter()
    for path, size in modules.items():
        head, *rest = path.split(".")
        sums[".".join([head, *("*" if part.isdigit() else part for part in rest)])] += size
    return sums


def _differences(before: Mapping[str, int], after: Mapping[str, int]) -> list[Difference]:
    found = [Difference(name, before.get(name, 0), after.get(name, 0)) for name in {**before, **after}]
    return sorted((difference for difference in found if difference.bytes), key=lambda difference: -difference.bytes)
