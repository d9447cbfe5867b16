"""`oomcheck init`."""

import os
import shlex
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from oomcheck.cli import files, options
from oomcheck.cli.exits import Exit
from oomcheck.cli.jobs import words_of
from oomcheck.cli.terminal import screen_for, show, working
from oomcheck.errors import InputError
from oomcheck.report.outcome import PASSED, UNKNOWN

if TYPE_CHECKING:
    from oomcheck.workloads.study import Progress


def init(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="train.py, a framework's YAML, file.py:Class, a hub id, or -- and a command."),
    ],
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="The config to write.")] = "oomcheck.yaml",
    arguments: Annotated[
        list[str] | None, Option("--arg", metavar="NAME=VALUE", help="An argument of the model. May be repeated.")
    ] = None,
    task: Annotated[str | None, Option("--task", metavar="NAME", help="The Hugging Face head, such as ctc.")] = None,
    gpu: options.Gpu = None,
    batch_size: options.BatchSize = None,
    no_check: Annotated[bool, Option("--no-check", help="Do not try the config once it is written.")] = False,
) -> None:
    """Write a commented config for a script or a model. No file is ever overwritten."""
    from oomcheck.starter import draft_config

    files.refuse_existing(output)
    files.check_writable(output)
    with working() as progress:
        if progress:
            progress("Looking at the model", 0, None)
        folder = os.path.dirname(os.path.abspath(output))
        text = draft_config(words_of(model) or model, folder, options.overrides(arguments), task, gpu, batch_size)
        files.write_new(output, text.encode())
        problem = "" if no_check else _problem(output, progress)
    screen = screen_for(sys.stdout)
    guessed = "# guess" in text
    if problem:
        screen.wrap(f"Wrote {output}, but it does not run yet." + " Start with the lines marked `guess`." * guessed)
        screen.verbatim(problem)
    else:
        screen.wrap(
            f"Wrote {output}. {'Put your own values in the lines marked `guess`, then' if guessed else 'Next'}:"
        )
    screen.add("  ", screen.paint(f"oomcheck run {shlex.quote(output)}", "code"))
    show(screen.text())
    raise Exit(UNKNOWN if problem else PASSED)


def _problem(config: str, progress: "Progress | None") -> str:
    """The trace is cached, so the first real run gets this time back."""
    from oomcheck import api

    try:
        result = api.check(config, search=False, remedies=False, progress=progress)
    except InputError as error:
        return str(error)
    return f"{result.reason}\n{result.advice}".strip() if not result.has_figures else ""
