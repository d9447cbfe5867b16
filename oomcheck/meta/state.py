"""The state of the trace in progress. PyTorch's dispatcher is global, so the kernels that we add find it here."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch.utils._python_dispatch import _disable_current_modes

from oomcheck.gpus.gpu import Gpu
from oomcheck.guesses import Guess
from oomcheck.meta.backward import in_backward
from oomcheck.meta.host import Host
from oomcheck.meta.ledger import Ledger
from oomcheck.meta.meta_device import asked_for_by_name
from oomcheck.meta.ranks import Ranks
from oomcheck.meta.recorder import Recorder
from oomcheck.meta.symbolic.algebra import Algebra
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.meta.unknowns import Unknowns

Part = TypeVar("Part")


@dataclass
class Cards:
    """The cards that the job's process sees."""

    count: int = 1
    is_count_known: bool = False
    of_machine: int | None = None
    """How many the machine has, if that is given."""
    visible: int | None = None
    """How many `CUDA_VISIBLE_DEVICES` names, which a script may set for itself until it first uses a card."""
    current: int = 0
    is_chosen: bool = False
    """Whether the job has set the current card."""
    are_several_used: bool = False
    """Whether any operator has run on another card than the first."""
    context_line: str = ""
    """The first line that made a CUDA context on the first card without allocating there."""
    fields_read: dict[str, Any] = field(default_factory=dict)


@dataclass
class Tracing:
    gpu: Gpu
    shape: dict[str, int]
    algebra: Algebra
    recorder: Recorder
    ledger: Ledger
    """The recorder, or a ledger of its own while an operator's rule runs."""
    guesses: dict[Guess, Any] = field(default_factory=dict)
    """The guesses made so far, each with the most bytes that it could add, perhaps symbolic, or with None."""
    unknowns: Unknowns = field(default_factory=Unknowns)
    cards: Cards = field(default_factory=Cards)
    host: Host = field(default_factory=Host)
    ranks: Ranks = field(default_factory=Ranks)
    kept: dict[Any, Any] = field(default_factory=dict)
    """What libraries keep for the life of the process, and the parts of the higher layers."""
    in_place: bool = False
    """Set inside composite operators that add in place on a GPU and out of place on meta tensors."""

    building: bool = True
    """Whether a config's factories are running, in which the meta device is always the user's own choice."""
    started: bool = False
    """Whether the loop has begun. Before that, random numbers are constants of the run and no address is suspect."""
    fetching: bool = False
    """Whether a batch is being made. Random numbers that it draws are data, and decide no branch."""
    fetches: int = 0
    decoding: int = 0
    """How many hand-written decoding loops are running. A script's step is not cut at their tokens."""

    def part(self, kind: type[Part]) -> Part:
        """The state that a higher layer keeps for this pass. It is made when it is first asked for."""
        if kind not in self.kept:
            self.kept[kind] = kind()
        return self.kept[kind]  # type: ignore[no-any-return]

    @property
    def is_steered(self) -> bool:
        """Whether the user's own loop is running, outside its models. Its unknown numbers are ordinary ones, like 1."""
        return self.unknowns.steer is not None and len(self.recorder.modules) == 1 and not in_backward()

    def chose_meta(self) -> bool:
        """Whether the meta device, as an operator is given it, is the user's own choice and not C++ passing ours on."""
        return self.building or asked_for_by_name()

    def read_card(self, name: str) -> Any:
        """A field of the card that may differ between cards which run the same kernels."""
        return self.cards.fields_read.setdefault(name, getattr(self.gpu, name))

    def guess(self, guess: Guess, most_bytes: Any = None) -> None:
        """Takes a guess down. Of one that is made again and again, the largest bound counts."""
        earlier = self.guesses.get(guess)
        is_smaller = earlier is not None and most_bytes is not None and hint(most_bytes) < hint(earlier)
        self.guesses[guess] = earlier if is_smaller else most_bytes

    @contextmanager
    def making_batches(self) -> Iterator[None]:
        """Sets `fetching` for the length of a block."""
        before, self.fetching = self.fetching, True
        try:
            yield
        finally:
            self.fetching = before

    @property
    def decides_draws(self) -> bool:
        """Whether the pass chooses how random draws come out.

        A script's own loop may be making data, so its draws are real.
        """
        return self.started and (self.unknowns.draws_shape_batches or not self.fetching) and not self.is_steered

    def branch(self, line: str, usual: bool) -> bool:
        """The side that this pass takes of a branch on an unknown value: `usual`, unless flipped or steered."""
        self.unknowns.guess_count += 1
        if self.unknowns.steer and self.is_steered:
            return self.unknowns.steer(line, usual)
        self.unknowns.branches.pop(line, None)
        self.unknowns.branches[line] = None
        return usual != (line in self.unknowns.flipped)


class _Slot(threading.local):
    """Every thread sees the class's trace, unless `untraced` has hidden it from that thread."""

    tracing: Tracing | None = None

    @classmethod
    def share(cls, tracing: Tracing | None) -> None:
        cls.tracing = tracing


slot = _Slot()


def current() -> Tracing:
    if slot.tracing is None:
        raise RuntimeError("no trace is in progress")
    return slot.tracing


@contextmanager
def untraced() -> Iterator[None]:
    """Runs code in this thread as if no trace were in progress."""
    hidden_already = "tracing" in vars(slot)
    slot.tracing = None
    try:
        with _disable_current_modes():
            yield
    finally:
        if not hidden_already:
            del slot.tracing
