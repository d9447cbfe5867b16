"""One Python process of a pass. Each runs under the tracer, and one of those that train is the pass's subject."""

import os
import shlex
import sys
import time
from abc import abstractmethod
from typing import NamedTuple, NoReturn

from oomcheck.command import Command
from oomcheck.errors import OomcheckError
from oomcheck.forks import Isolation
from oomcheck.run.batches.shelf import Shelf
from oomcheck.run.children import environment, joining
from oomcheck.run.children.board import Board, Key, PassRequest, Use
from oomcheck.run.command_pass import CommandPass
from oomcheck.run.one_pass import Finished, Idle, Plan, Stopped
from oomcheck.tracing.patches.allocator_settings import follow_environment
from oomcheck.tracing.single_pass import Choices

# Names on the board.
REQUEST = "request"
SUBJECT = "how the subject ended"
LATEST = "how the latest other process ended"
MORE = "a further training began"
FAILED = "another process failed"
STARTED = "the processes that each line started"
USE, SHELVED = "use ", "shelved "
"""Prefixes that many names on the board share."""
_CHOSEN, _OVER = "the subject is chosen", "the subject is over"


class Ended(NamedTuple):
    key: Key
    command: str
    outcome: object
    """What its pass gave, or the error that it raised."""


class Member(Isolation):
    def __init__(self, board: Board, request: PassRequest, command: Command) -> None:
        self.board, self.request, self._command = board, request, command
        self._key, self._began, self._process = board.enrol(), time.monotonic(), os.getpid()
        self._is_subject = self._trains = False
        self._may_be_subject = self._key not in request.earlier and request.target in (None, self._key)
        own = (request.choices, request.plan) if self._may_be_subject else (Choices(symbolic=True), Plan())
        choices, plan = request.earlier.get(self._key, own)
        shelf = Shelf(request.shelved, lambda name, item: board.post(SHELVED + name, item))
        self._script = CommandPass(request.settings, command, request.gpu, self, shelf, choices, plan)
        self._script.on_backward = self._note_training
        follow_environment(self._script.tracing, request.inherited)

    @abstractmethod
    def leave(self, status: int, *, ends_pass: bool) -> NoReturn:
        """Ends this process's part in the pass, or with `ends_pass` the whole pass."""

    def take_part(self) -> NoReturn:
        """Runs this process's command under the tracer, and finishes with its outcome."""
        request, script = self.request, self._script
        environment.keep_this_process()
        if environment.IN_PYTHON in os.environ:
            script.tracing.cards.is_count_known = True
        if not self._command.needs_own_process and self._command.kind != "notebook":
            os.environ[environment.IN_PYTHON] = "1"
            environment.describe_cards(request.gpu.name, request.gpu.capacity_bytes, script.tracing.cards.count)
        outcome: object
        try:
            if self._may_be_subject and request.host:
                outcome = script.run_as_guest(request.host)
            else:
                script.tracing.ranks.own = request.rank if self._may_be_subject else 0
                outcome = script.run()
        except OomcheckError as error:
            outcome = error
        self.finish(outcome)

    def _note_training(self) -> None:
        """Is called after each backward pass. A process that trains becomes the subject, or leaves for a later pass."""
        if os.getpid() != self._process:  # a fork, whose trace nobody would read
            joining.note_untraced()
        elif not self._trains:
            self._trains = True
            if not self._claim() and self._key not in self.request.earlier:
                self.board.post(MORE, True)
                self.leave(1, ends_pass=self.board.text(_OVER) is not None)

    def _claim(self) -> bool:
        """Makes this process the subject if it may be and no other is, and says whether it is."""
        self._is_subject = self._is_subject or (self._may_be_subject and self.board.claim(_CHOSEN))
        return self._is_subject

    def finish(self, result: object) -> NoReturn:
        """Posts this process's result and its use of the card, and leaves."""
        if os.getpid() != self._process:
            os._exit(0)
        line = shlex.join([os.path.basename(sys.argv[0]), *sys.argv[1:]])
        if at_once := self._script.processes.at_once:
            self.board.post(STARTED, at_once)
        if peak := self._script.peak:
            use = Use(self._key, line, peak, self._trains, self._began, time.monotonic())
            self.board.post(f"{USE}{self._process}", use)
        has_failed = isinstance(result, Stopped | OomcheckError)
        is_probe = self._command.kind == "code" and not peak  # as `python -c "import flash_attn" || ...` is
        if not (isinstance(result, Idle) or (has_failed and is_probe)) and self._claim():
            self.board.post(SUBJECT, Ended(self._key, line, result))
            self.board.claim(_OVER)
            goes_on = isinstance(result, Finished) and self.request.target is None and not self.board.read(MORE)
            self.leave(has_failed, ends_pass=not goes_on)
        if has_failed and not is_probe:
            self.board.claim(FAILED)
        self.board.post(LATEST, result if has_failed or isinstance(result, Idle) else Idle(on_cpu=False))
        self.leave(has_failed, ends_pass=False)
