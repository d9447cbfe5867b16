"""The state of the trace in progress. PyTorch's dispatcher is global, so the kernels that we add find it here."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch.utils._python_dispatch import _disable_current_modes

from oomcheck.guesses import Guess
from oomcheck.meta.backward import in_backward
from oomcheck.meta.meta_device import asked_for_by_name
from oomcheck.meta.siblings import Siblings

if TYPE_CHECKING:
    from oomcheck.gpus.gpu import Gpu
    from oomcheck.meta.recorder import Recorder
    from oomcheck.meta.storage import Ledger
    from oomcheck.meta.symbolic.algebra import Algebra


@dataclass
class Compilation:
    """What a pass knows of the code under `torch.compile`."""

    varying: Collection[str] = ()
    """The dims that differ from batch to batch in the real run, where Dynamo soon compiles for any size."""
    any_size: bool = False
    """Whether to compile for any batch size, whatever the job asks. Such a trace only aims a search."""
    report: Callable[..., None] = lambda *args, **kwargs: None
    """Is told when a compile starts and ends. The time between does not count against the timeout."""
    refused: str = ""
    """Why nothing is to be compiled."""
    graphs: int = 0
    left_out: str = ""
    """Why code that Inductor would compile runs as it is."""
    failed: bool = False
    ran_on_symbols: bool = False
    needs_plain_numbers: bool = False
    """Whether Dynamo was handed a symbolic size as a number, which it cannot guard."""


@dataclass
class LongLoops:
    """What a pass knows of the loops that it ends early (`tracing/long_loops/`)."""

    rounds: int = 0
    """How many rounds the first such loop runs. With 0, every loop runs whole."""
    spread: bool = False
    """Whether a `range` gives those rounds numbers from its whole length, and not its first ones."""
    rounds_run: dict[Any, int] = field(default_factory=dict)
    """For each expression that is the true count of a loop."""
    lines: dict[str, None] = field(default_factory=dict)
    stand_for: dict[Any, Any] = field(default_factory=dict)
    """For each allocation of one round in the middle, the number of rounds that were skipped."""
    numbers: list[float] = field(default_factory=list)
    """The lengths of lists and the compared numbers that the job has read after such a loop."""
    irregular: bool = False
    """Whether a skipped round may differ from those that ran."""


@dataclass
class Tracing:
    gpu: Gpu
    shape: dict[str, int]
    algebra: Algebra
    recorder: Recorder
    ledger: Ledger
    """The recorder, or a ledger of its own while an operator's rule runs."""
    flipped: frozenset[str] = frozenset()
    """The branches on an unknown value that go the other way. `values/choices.py` says how they are named."""
    least_sizes: bool = False
    """Whether each guess that can overstate takes its low end. Such a trace only tells if an overflow is sure."""
    literal_counts: bool = False
    """Whether sizes that depend on the inputs' values follow the stand-in values, and not their upper bound."""
    branches: dict[str, None] = field(default_factory=dict)
    """The lines that branched on an unknown value, the latest last."""
    guesses: dict[Guess, Any] = field(default_factory=dict)
    """Each with the most bytes that it could add, perhaps symbolic, or with None."""
    in_place: bool = False
    """Set inside composite operators that add in place on a GPU and out of place on meta tensors."""
    cast_cache: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    """Autocast's low-precision copies of weights."""
    kept: dict[Any, Any] = field(default_factory=dict)
    """Buffers that libraries keep for the life of the process."""
    compilation: Compilation = field(default_factory=Compilation)
    long_loops: LongLoops = field(default_factory=LongLoops)

    building: bool = True
    """Whether the models are still being built. Only then can the meta device be the user's own choice."""
    started: bool = False
    """Whether the loop has begun. Before that, random numbers are constants of the run and no address is suspect."""
    fetching: bool = False
    """Whether a batch is being made. Random numbers that it draws are data, and decide no branch."""
    fetches: int = 0
    module_names: dict[int, str] = field(default_factory=dict)
    native_calls: list[str] = field(default_factory=list)
    """The lines that took a tensor's address for more than comparing it."""
    tests_on_line: dict[str, list[int]] = field(default_factory=dict)
    visits: Counter[tuple[str, int]] = field(default_factory=Counter)
    """How often each branch has been met in each program."""
    other_guesses: bool = False
    """Whether integers that cannot be known get another value than usual, to see if that changes anything."""
    other_sides: tuple[frozenset[str], ...] = ()
    """Values of `flipped` under which other weights are trained. A loop should run an update with each."""
    bounds: dict[str, Any] = field(default_factory=dict)
    """The user's bounds on sizes that depend on values, by the end of a `file:line`."""
    draws_shape_batches: bool = False
    """Whether a draw may decide a size while a batch is made too. A survey of a loader sees those for itself."""
    swallowed: set[Guess] = field(default_factory=set)
    """The guesses that tell of an error of the tracer's own that the job has caught."""
    slices: dict[str, tuple[Any, int]] | None = None
    """While growth is followed: for each line that slices past a tensor's end, the length and the slice's limit."""
    card_read: dict[str, Any] = field(default_factory=dict)
    allocator: str | None = None
    memory_fraction: float | None = None
    cards: int = 1
    current_card: int = 0
    several_cards: bool = False
    """Whether any operator has run on another card than the first."""
    rank: int = 0
    ranks: int = 1
    groups: dict[str, bool] = field(default_factory=dict)
    """For each process group that is known, by its name: whether NCCL has a communicator for it."""
    siblings: Siblings = field(default_factory=Siblings)
    peers: set[int] = field(default_factory=set)
    """The ranks that this one shares a pipeline with, sends to or receives from."""
    in_script: bool = False
    """Whether the loop is the user's own. Outside its models, unknown numbers are then ordinary ones, such as 1."""
    guess_count: int = 0
    """How often an unknown value has been given a stand-in."""
    decoding: int = 0
    """How many hand-written decoding loops are running. A script's step is not cut at their tokens."""
    readings: list[Any] | None = None
    """While a script's model is traced: each value that it has read, as a `Reading`."""
    steer: Callable[[str, bool], bool] = lambda line, usual: usual
    """Decides a branch on an unknown value in a script's own loop."""
    marks_numbers: bool = True
    """Whether the user's own loop gets unknown numbers that notice a branch on them, and not plain ones."""
    operators: int = 0
    """How many have been traced, which is the measure of a pass's work."""
    recipes: dict[Any, Any] = field(default_factory=dict)
    """The recipes of operators' results, by the operator and its arguments."""
    on_autocast_end: Callable[[], None] = lambda: None
    fakes_large_tensors: Callable[[], bool] = lambda: True
    """Whether a large CPU tensor that is made now can go without memory."""

    @property
    def in_script_loop(self) -> bool:
        """Whether a script's own code is running, outside its models and their backward pass."""
        return self.in_script and len(self.recorder.modules) == 1 and not in_backward()

    def chose_meta(self) -> bool:
        """Whether the meta device, as an operator is given it, is the user's own choice and not C++ passing ours on."""
        return asked_for_by_name() if self.in_script else self.building

    def read_card(self, name: str) -> Any:
        """A field of the card that may differ between cards which run the same kernels."""
        return self.card_read.setdefault(name, getattr(self.gpu, name))

    def guess(self, guess: Guess, most_bytes: Any = None) -> None:
        self.guesses[guess] = most_bytes

    @property
    def decides_draws(self) -> bool:
        """A script's own loop may be making data, so its draws are real."""
        return self.started and (self.draws_shape_batches or not self.fetching) and not self.in_script_loop

    def bound_at(self, line: str) -> Any:
        path = "/" + line.replace("\\", "/")
        return next((bound for end, bound in self.bounds.items() if path.endswith("/" + end.lstrip("./"))), None)

    def branch(self, line: str, usual: bool) -> bool:
        self.guess_count += 1
        if self.in_script_loop:
            return self.steer(line, usual)
        self.branches.pop(line, None)
        self.branches[line] = None
        return usual != (line in self.flipped)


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
