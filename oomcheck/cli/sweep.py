"""`oomcheck sweep`."""

import sys
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from oomcheck.cli import files, options
from oomcheck.cli.exits import Exit
from oomcheck.cli.jobs import job_of
from oomcheck.cli.terminal import screen_for, working
from oomcheck.errors import InputError
from oomcheck.report.outcome import PASSED, UNKNOWN


def sweep(
    config: options.ConfigPath,
    gpus: Annotated[
        list[str] | None,
        Option("--gpu", "--gpus", metavar="NAME,...", help="The cards, or all. The default is five common ones."),
    ] = None,
    vary: Annotated[
        list[str] | None,
        Option("--vary", metavar="KEY=A,B,...", help="Try each value, as in dims.tokens=512,1024. May be repeated."),
    ] = None,
    batch_size: options.BatchSize = None,
    assignments: options.Assignments = None,
    format: options.PlainFormat = options.TextOrJson.text,
    output: options.Output = None,
    no_cache: options.NoCache = False,
    allow_network: options.AllowNetwork = False,
    unguarded: options.Unguarded = False,
    allow_doubts: options.AllowDoubts = False,
) -> None:
    """Find the largest safe batch on several cards, lengths or settings."""
    from oomcheck import api
    from oomcheck.gpus import whole_cards
    from oomcheck.report import sweep as report
    from oomcheck.report.json import dumps
    from oomcheck.result import SCHEMA_VERSION

    config, source = job = job_of(config)
    files.check_writable(output, job.files)
    names = [name.strip() for listed in gpus or () for name in listed.split(",") if name.strip()]
    if "all" in names:
        names = [card.key for card in whole_cards()]
    varied, changes = (
        dict(map(_parse_values, vary or ())),
        options.overrides(assignments, None, batch_size) | options.permissions(allow_network, unguarded, allow_doubts),
    )
    with working() as progress:
        rows = api.sweep(source, names, varied, changes, cache=not no_cache, progress=progress)
    if format is options.TextOrJson.json:
        text = dumps({"schema_version": SCHEMA_VERSION, "config": config, "rows": [asdict(row) for row in rows]})
    else:
        text = report.render(rows, screen_for(None if output else sys.stdout))
    files.deliver(text, output)
    raise Exit(UNKNOWN if any(row.verdict == "unknown" for row in rows) else PASSED)


def _parse_values(text: str) -> tuple[str, list[Any]]:
    from oomcheck.config import parse_assignment

    key, equals, values = text.partition("=")
    if not (equals and key.strip()):
        raise InputError(f"--vary cannot take {text!r}", "Write KEY=A,B,..., as in dims.tokens=512,1024.")
    return parse_assignment(f"{key}=[{values}]")
