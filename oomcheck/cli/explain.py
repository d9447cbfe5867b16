"""`oomcheck explain`."""

import sys
from typing import Annotated

from typer import Option

from oomcheck.cli import files, options
from oomcheck.cli.exits import Exit
from oomcheck.cli.jobs import job_of
from oomcheck.cli.terminal import screen_for, working
from oomcheck.report.outcome import PASSED, UNKNOWN, Outcome


def explain(
    config: options.ConfigPath,
    gpu: options.Gpu = None,
    batch_size: options.BatchSize = None,
    assignments: options.Assignments = None,
    depth: Annotated[int, Option("--depth", min=0, metavar="N", help="Levels of the module tree.")] = 4,
    everything: Annotated[bool, Option("--all-modules", help="Keep each layer and each small module apart.")] = False,
    top: Annotated[int, Option("--top", min=1, max=30, metavar="N", help="How many tensors to list.")] = 8,
    format: options.PlainFormat = options.TextOrJson.text,
    output: options.Output = None,
    no_cache: options.NoCache = False,
    allow_network: options.AllowNetwork = False,
    unguarded: options.Unguarded = False,
    allow_doubts: options.AllowDoubts = False,
) -> None:
    """Show the peak by module, by tensor, and as a formula."""
    from oomcheck import api
    from oomcheck.report import explain as report
    from oomcheck.report.json import dumps

    config, source = job = job_of(config)
    files.check_writable(output, job.files)
    changes = options.overrides(assignments, gpu, batch_size) | options.permissions(
        allow_network, unguarded, allow_doubts
    )
    with working() as progress:
        result = api.check(
            source, changes, search=False, remedies=False, details=True, cache=not no_cache, progress=progress
        )
    if format is options.TextOrJson.json:
        document = result.to_dict(details=True)
        if document["details"]:
            del document["details"]["snapshot"]
        text = dumps(document)
    else:
        screen = screen_for(None if output else sys.stdout)
        text = report.render(Outcome(config, result), screen, depth=depth, top=top, everything=everything)
    files.deliver(text, output)
    raise Exit(UNKNOWN if result.verdict == "unknown" else PASSED)
