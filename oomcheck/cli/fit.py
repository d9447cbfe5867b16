"""`oomcheck fit`."""

import sys
from typing import Annotated, NoReturn

from typer import Option

from oomcheck.cli import files, options
from oomcheck.cli.exits import Exit
from oomcheck.cli.jobs import job_of
from oomcheck.cli.terminal import show, working
from oomcheck.report.outcome import FAILED, PASSED


def fit(
    config: options.ConfigPath,
    gpu: options.Gpu = None,
    assignments: options.Assignments = None,
    patch: Annotated[
        str | None, Option("--patch", metavar="FILE", help="Where to write the diff, if a setting is in a file.")
    ] = None,
    no_cache: options.NoCache = False,
    allow_network: options.AllowNetwork = False,
    unguarded: options.Unguarded = False,
) -> None:
    """Print the least changed command that fits, and nothing else. None of your files is edited.

    Exits with 1 if nothing fits, or if a patch is needed and --patch is not given.
    """
    from oomcheck import api

    job = job_of(config)
    files.check_writable(patch, job.files)
    changes = options.overrides(assignments, gpu) | options.permissions(allow_network, unguarded)
    with working() as progress:
        result, remedy = api.fit(job.source, changes, cache=not no_cache, progress=progress)
    if remedy is None:
        _fail("No command was found that fits.", result.reason, result.advice, *result.suggestions)
    if remedy.patch and patch is None:
        _fail(remedy.description, "That changes a file. Name a place for the diff with `--patch FILE`.")
    if patch is not None:
        files.write_whole(patch, (remedy.patch or "").encode(errors="surrogateescape"))
    _say(remedy.description, "This changes what is learned." * (not remedy.keeps_training))
    _say(f"First apply {patch} with `patch -p1`." * bool(remedy.patch))
    show(f"{remedy.command}\n")
    raise Exit(PASSED)


def _say(*lines: str) -> None:
    from oomcheck.report.wording import nearby, printable_lines

    for line in filter(None, lines):
        print(printable_lines(nearby(line)), file=sys.stderr)


def _fail(*lines: str) -> NoReturn:
    _say(*lines)
    raise Exit(FAILED)
