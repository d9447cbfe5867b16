"""The first process of a pass. It runs the command, and gathers what all the processes saw."""

import _thread
import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, NoReturn

from oomcheck.command import Command, stand_ins
from oomcheck.command.patches import apply_patch
from oomcheck.errors import InputError, OomcheckError, TraceError
from oomcheck.forks import Isolation
from oomcheck.guesses import Guess, as_clause, doubt
from oomcheck.run.children import environment, joining
from oomcheck.run.children.board import Board, Key, PassRequest, Use
from oomcheck.run.children.member import FAILED, LATEST, MORE, REQUEST, SHELVED, STARTED, SUBJECT, USE, Ended, Member
from oomcheck.run.children.processes import Trainers
from oomcheck.run.one_pass import Finished, Idle, Plan, Stopped

_OWN_LINE = "Give the training's own command, or mend that step; `--verbose` shows what it printed."


class Gathered(NamedTuple):
    outcome: object
    """What came of the subject."""
    key: Key | None = None
    command: str = ""
    """The subject's command line, if the subject is not the first process."""
    has_more: bool = False
    uses: tuple[Use, ...] = ()
    guesses: tuple[Guess, ...] = ()
    shelved: Mapping[str, bytes] = {}
    """What its surveys have added."""


class Root(Member):
    def __init__(self, request: PassRequest, command: Command, isolation: Isolation) -> None:
        self._isolation, self._gathering = isolation, _thread.allocate_lock()
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update(command.environment)
        if request.settings.patch:
            apply_patch(request.settings.patch)
        board = Board(tempfile.mkdtemp())
        board.open()
        board.post(REQUEST, request)
        board.post(joining.GUARD, isolation.redirect)
        environment.prepare(board.folder, has_shell=command.kind in ("program", "notebook"))
        environment.describe_cards(request.gpu.name, request.gpu.capacity_bytes, request.settings.gpu.count)
        super().__init__(board, request, replace(command, environment={}))
        _thread.start_new_thread(self._listen, ())  # the tracer replaces `threading.Thread.start`

    def report(self, stage: str, done: int, total: int | None, *, untimed: bool = False) -> None:
        self._isolation.report(stage, done, total, untimed=untimed)

    def _listen(self) -> None:
        for message in self.board.news():
            if not message:
                self.leave(0, ends_pass=True)
            self.report(*message[:3], untimed=message[3])

    def leave(self, status: int, *, ends_pass: bool) -> NoReturn:
        self._gathering.acquire()
        self._isolation.finish(self._gathered()._replace(shelved=self.board.all_under(SHELVED)))

    def _gathered(self) -> Gathered:
        ended: Ended | None = self.board.read(SUBJECT)
        if ended is None or (isinstance(ended.outcome, Stopped | OomcheckError) and ended.key == self._key):
            return Gathered(
                self._with_trainers_in_place()
                or self._refusal()
                or (ended.outcome if ended else self._without_training())
            )
        has_more = bool(self.board.read(MORE))
        if isinstance(ended.outcome, Finished) and self.board.text(stand_ins.CARD_WAS_READ) is not None:
            gpu = self.request.gpu
            ended.outcome.done.trace.card.update(name=gpu.name, capacity_bytes=gpu.capacity_bytes)
        command = "" if ended.key == self._key else ended.command
        guesses = tuple(() if has_more else self._unseen())
        return Gathered(ended.outcome, ended.key, command, has_more, tuple(self.board.all_under(USE).values()), guesses)

    def _with_trainers_in_place(self) -> Plan | None:
        """The plan for another pass, if only the processes that the script started have used the GPU."""
        untraced, started = joining.untraced(), self.board.read(STARTED) or {}
        if not untraced or untraced.line not in started or self.request.plan.trainers:
            return None
        return self.request.plan._replace(trainers=Trainers(untraced.line, started[untraced.line]))

    def _refusal(self) -> OomcheckError | None:
        """The error for a part of the command that could not be run or traced, if there was one."""
        if (python := self.board.text(joining.FOREIGN)) is not None:
            return InputError(
                f"the command uses PyTorch in {python}, which has no oomcheck",
                f"Install it there, from its clone: {shlex.quote(python)} -m pip install .",
                key="command",
            )
        if untraced := joining.untraced():
            program = os.path.basename(untraced.program)
            what = f"A process that {program} started with `multiprocessing` used the GPU untraced."
            return TraceError(what, "Start it with `torch.multiprocessing.spawn` or `subprocess`.", "oomcheck")
        refusal: OomcheckError | None = self.board.read(stand_ins.REFUSAL)
        return refusal

    def _without_training(self) -> object:
        """The outcome of a pass with no subject: the latest process's failure, or an error that nothing trained."""
        latest = self.board.read(LATEST)
        if not isinstance(latest, Idle):
            return latest
        what = "The script ended without a backward pass on the GPU."
        if latest.on_cpu:
            what += " Its model stayed on the CPU."
        return TraceError(what, "Give the command that trains, with the arguments that make it use the GPU.")

    def _unseen(self) -> Iterator[Guess]:
        """A doubt for the parts of the command that may have used the card, and that were not traced."""
        if isinstance(refusal := self._refusal(), TraceError):
            yield doubt(refusal.reason, refusal.remedy)
        elif isinstance(refusal, InputError):
            yield doubt(f"A part of the command was not run: {as_clause(refusal.problem).rstrip('.')}.", refusal.remedy)
        elif self.board.text(FAILED) is not None:
            yield doubt("A step of the command failed, so what it and later ones need was not seen.", _OWN_LINE)
