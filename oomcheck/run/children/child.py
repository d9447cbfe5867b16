"""The tracer in a Python that the command has started. `startup/sitecustomize.py` brings it here."""

import atexit
import contextlib
import gc
import os
import sys
import time
from dataclasses import replace
from typing import NoReturn

from oomcheck.command import Command
from oomcheck.command.stand_ins import FOLDER
from oomcheck.command.targets import python_target
from oomcheck.run import installing
from oomcheck.run.children import joining
from oomcheck.run.children.board import Board
from oomcheck.run.children.member import REQUEST, Member

_SECONDS_BETWEEN_REPORTS = 0.2


class _Child(Member):
    _reported = 0.0

    def report(self, stage: str, done: int, total: int | None, *, untimed: bool = False) -> None:
        if time.monotonic() - self._reported > _SECONDS_BETWEEN_REPORTS:
            self._reported = time.monotonic()
            self.board.tell(stage, done, total, untimed)

    def leave(self, status: int, *, ends_pass: bool) -> NoReturn:
        """Ends this process. What follows in the command may read what it wrote, so its files are closed first."""
        atexit._run_exitfuncs()
        vars(sys.modules["__main__"]).clear()
        gc.collect()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        joining.note_traced(has_ended=True)
        if ends_pass:
            self.board.tell()
            time.sleep(3600)  # the pass ends before anything else starts
        os._exit(status)


def _own_command() -> Command:
    """The command that this Python was started with."""
    words = sys.argv[1:]
    if "-" in words or all(word.startswith("-") for word in words):
        options = words[: words.index("-")] if "-" in words else words
        if all(word.startswith("-") and word not in ("-c", "-m") for word in options):
            return Command(sys.stdin.read(), "code", "-", tuple(words[len(options) + 1 :]))
    return replace(python_target(words, os.getcwd()), python_options=())


def main() -> NoReturn:
    board = Board(os.environ[FOLDER])
    installing.install()
    gc.freeze()
    _Child(board, board.read(REQUEST), _own_command()).take_part()
