"""The command line. Each command imports what it needs when it runs, so that a cached check starts at once."""

import gc
import os
import sys
from collections.abc import Sequence

from oomcheck.cli.exits import exit_code_of
from oomcheck.cli.standard_error import defusing


def main(arguments: Sequence[str] | None = None) -> None:
    def start() -> None:
        from oomcheck.cli.app import app
        from oomcheck.cli.jobs import with_command_as_one

        app(args=with_command_as_one(sys.argv[1:] if arguments is None else arguments), prog_name="oomcheck")

    # A cached check is mostly imports. They make no garbage, and NumPy's would start threads that nothing uses.
    gc.set_threshold(200_000, 20, 100)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with defusing():
        code = exit_code_of(start)
    gc.freeze()
    sys.exit(code)
