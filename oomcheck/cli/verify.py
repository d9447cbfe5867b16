"""`oomcheck verify`."""

import sys

from oomcheck.cli import files, options
from oomcheck.cli.exits import Exit
from oomcheck.cli.jobs import job_of
from oomcheck.cli.terminal import screen_for, working
from oomcheck.report.outcome import FAILED, PASSED


def verify(
    config: options.ConfigPath,
    batch_size: options.BatchSize = None,
    assignments: options.Assignments = None,
    format: options.PlainFormat = options.TextOrJson.text,
    output: options.Output = None,
    no_cache: options.NoCache = False,
    allow_network: options.AllowNetwork = False,
    unguarded: options.Unguarded = False,
) -> None:
    """Run a config's worst batch, or a script's first steps, on the local GPU, beside the prediction.

    Exits with 1 if the real run overflows, or contradicts the verdict.
    """
    from oomcheck.report.json import dumps
    from oomcheck.report.verification import render
    from oomcheck.result import SCHEMA_VERSION
    from oomcheck.verify import compare

    config, source = job = job_of(config)
    files.check_writable(output, job.files)
    changes = options.overrides(assignments, None, batch_size) | options.permissions(allow_network, unguarded)
    with working() as progress:
        found = compare.verify(source, changes, cache=not no_cache, progress=progress)
    if format is options.TextOrJson.json:
        text = dumps({"schema_version": SCHEMA_VERSION, "config": config, **found.to_dict()})
    else:
        text = render(config, found, screen_for(None if output else sys.stdout))
    files.deliver(text, output)
    raise Exit(PASSED if found.agrees and not found.overflowed else FAILED)
