"""The report for programs: one object for one config, and for several an object that lists them under `results`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from oomcheck.errors import InputError
from oomcheck.report.outcome import Outcome, worst
from oomcheck.result import SCHEMA_VERSION


def render(outcomes: Sequence[Outcome], *, verbose: bool = False) -> str:
    reports = [_report(outcome, verbose) for outcome in outcomes]
    if len(reports) == 1:
        return dumps(reports[0])
    code = worst(outcome.exit_code for outcome in outcomes)
    return dumps({"schema_version": SCHEMA_VERSION, "exit_code": code, "results": reports})


def dumps(document: Any) -> str:
    return json.dumps(document, indent=2) + "\n"


def _report(outcome: Outcome, verbose: bool) -> dict[str, Any]:
    without_result: dict[str, Any] = {"schema_version": SCHEMA_VERSION, "verdict": None, "reason": outcome.problem}
    without_result |= {"config": None, "command": outcome.name} if outcome.is_command else {"config": outcome.name}
    report = outcome.result.to_dict(output=verbose) if outcome.result else without_result
    if outcome.comparison:
        report["baseline"] = asdict(outcome.comparison)
    if error := outcome.error:
        known = error if isinstance(error, InputError) else InputError(outcome.problem)
        report["error"] = {name: getattr(known, name) for name in ("problem", "remedy", "file", "line", "key")}
    return report
