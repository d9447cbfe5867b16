"""The commands, gathered."""

from typing import Annotated

import typer

from oomcheck import __version__
from oomcheck.cli.exits import Exit
from oomcheck.cli.explain import explain
from oomcheck.cli.fit import fit
from oomcheck.cli.init import init
from oomcheck.cli.listings import gpus, schema
from oomcheck.cli.run import run
from oomcheck.cli.sweep import sweep
from oomcheck.cli.terminal import show
from oomcheck.cli.verify import verify

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _version(asked: bool) -> None:
    if asked:
        show(f"oomcheck {__version__}\n")
        raise Exit(0)


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Tells you before launch whether a PyTorch training job will run out of GPU memory.

    Start with `oomcheck run --gpu rtx-4090 -- python train.py`.
    """


for command in (run, fit, explain, sweep, verify, init, gpus, schema):
    app.command()(command)
