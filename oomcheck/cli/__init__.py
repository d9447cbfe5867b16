"""The command line. Each command imports what it needs when it runs, so that a cached check starts at once."""

import sys
from collections.abc import Sequence

from oomcheck.cli.exits import exit_code_of


def main(arguments: Sequence[str] | None = None) -> None:
    def start() -> None:
        from oomcheck.cli.app import app

        app(args=arguments, prog_name="oomcheck")

    sys.exit(exit_code_of(start))
