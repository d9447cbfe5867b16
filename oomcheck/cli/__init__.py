"""The command line."""

import json
import sys
from typing import Annotated

import typer

from oomcheck.errors import InputError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def root() -> None:
    """Tells you before launch whether a PyTorch training job will run out of GPU memory."""


@app.command()
def run(
    config: str,
    format: str = "json",
    gpu: str | None = None,
    batch_size: int | None = None,
    assignments: Annotated[list[str] | None, typer.Option("--set")] = None,
    strict: bool = False,
    cache: bool = True,
    search: bool = True,
    remedies: bool = True,
) -> None:
    """Checks a config."""
    from oomcheck.api import check
    from oomcheck.config import parse_assignment

    if format != "json":
        raise InputError(f"there is no format {format!r}", "Use --format json.")
    overrides = dict(map(parse_assignment, assignments or []))
    result = check(config, overrides, gpu=gpu, batch_size=batch_size, cache=cache, search=search, remedies=remedies)
    print(json.dumps(result.to_dict(), indent=2))
    raise typer.Exit(result.exit_code(strict=strict))


def main() -> None:
    try:
        app()
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
