"""The steps of a script's run, in order. Steps that did the same are kept once, with the sizes in which they differ."""

import functools
import hashlib
import math
import operator
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import SymInt

from oomcheck.meta.recorder import Events, RecordedAllocation, Recorder, block_bytes, made_in
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.run.batches.feeds import Fed
from oomcheck.run.hollow.symbols import dim_named
from oomcheck.run.hollow.templates import Piece, count_tensors
from oomcheck.run.jumps.input_sizes import InputSizes
from oomcheck.trace.format import Action
from oomcheck.trace.symbols import BATCH, Shape, dims_of

SMALL = 4096
"""Bytes. A list of losses grows by so little that the replay may leave out the steps which add to it."""
BALLAST = "It stands for what the steps that were skipped left behind."
"""The note of such an allocation."""
FEWEST_LEAKED = 4
"""The tensors of a pile that is worth calling a leak."""
_MOST_NAMESAKES = 3
_MOVES = 1, -1, 64, -64
"""The changes of a length at which `is_exact` tries the guards. The larger keep it aligned."""
_RECENT = 8
"""So many repeated steps keep their events. A decoding loop looks back at its first rounds, each perhaps a step."""


@dataclass(eq=False)
class Step:
    """One batch with all that follows it up to the next. The set-up counts as the first."""

    number: int
    events: Events
    fed: Fed | None = None
    with_gradients: bool = False
    """Whether its first model was called with gradients on."""
    rows: int = 1
    """The first size of that model's first input, which stands for the batch size where there is no loader."""
    input_elements: int = 0
    """The elements of the tensors that its models were given."""
    accumulated: int = 0
    """The training steps since the last update."""
    backward_passes: int = 0
    updates: int = 0
    period: int = 0
    """The longest period among the tests such as `step % 500 == 0` that came true just before it."""
    evaluates_every: int = 0
    """If it goes on to run a model in evaluation mode with no new batch: the period of the test before that, or 1."""
    pieces: list[Piece] = field(default_factory=list)

    @property
    def trains(self) -> bool:
        return self.backward_passes > 0

    @property
    def batch(self) -> Shape:
        return self.fed.shape if self.fed else {BATCH: self.rows}

    @property
    def has_symbols(self) -> bool:
        """Whether any of its calls got one. In another step a symbol is a leftover, and stands for its value."""
        return any(piece.symbols for piece in self.pieces)

    @property
    def is_traced(self) -> bool:
        return any(not piece.is_hollow for piece in self.pieces) or not self.pieces

    @property
    def reads_counts(self) -> bool:
        return any(piece.reads_counts for piece in self.pieces)

    @property
    def dims(self) -> set[str | None]:
        """The dims of the batch that its calls took as symbols. None stands for any symbol of a call's own."""
        return {dim_named(name) for piece in self.pieces for name in piece.traced.symbols}

    def is_exact(self, shape: Shape, guards_hold: Callable[[Shape], bool]) -> bool:
        """Whether it can be replayed at its own shape alone: some length is no symbol, or cannot move either way."""
        dims = self.dims
        return self.reads_counts or any(
            name not in dims or not any(guards_hold({**shape, name: shape[name] + move}) for move in _MOVES)
            for name in dims_of(shape)
        )


class Numbers(NamedTuple):
    """What may differ between two steps of one kind."""

    batch: tuple[tuple[str, int], ...]
    sizes: tuple[int, ...]
    """The bytes of each allocation that is neither symbolic nor inside a call."""
    symbols: tuple[tuple[tuple[str, int], ...], ...]
    """For each piece, the values of its template's symbols."""


@dataclass(eq=False)
class Kind:
    """Steps that allocate and free the same tensors in the same order."""

    first: Step
    change: int
    """A hash of which tensors it adds and takes away. A stretch of steps leaves the same ones if theirs add up to 0."""
    numbers: dict[Numbers, Numbers] = field(default_factory=dict)


class Ran(NamedTuple):
    kind: Kind
    numbers: Numbers
    fed: Fed | None
    position: int
    """The training steps of the run before it, skipped ones included."""
    epoch: int
    held: int
    """The bytes that are alive at its start."""
    piled: int
    """The part of those that is in piles."""
    period: int


class Skipped(NamedTuple):
    """The latest `entries` of the timeline came `times` times more, and were not run."""

    entries: int
    times: int
    position: int
    feed: Any
    """The loader whose batches were passed over, if they were of one epoch."""
    first_batch: int
    batches: int
    """The batches of each repeat."""
    ballast: Sequence[RecordedAllocation] = ()
    """What stands for all that the repeats leave, if each leaves the same."""


class PileSize(NamedTuple):
    tensors: int
    bytes: int


class Pile:
    """The tensors that are alive under one name."""

    def __init__(self) -> None:
        self.sizes = Counter[int]()
        self.count = self.most = self.most_bytes = self.bytes = 0
        self.latest: RecordedAllocation | None = None
        self.freed_one = self.is_ring = False
        """`is_ring` says whether it has taken in one tensor for each that it let go, as a queue that is full does."""
        self.was_emptied = False
        self.replaced_by_larger = 0
        """How often its one tensor has made way for a larger one, though the batch was no larger, and never shrunk."""
        self.weight_of_batch = 0

    @property
    def keeps_growing(self) -> bool:
        """Whether it is one tensor that is made anew and larger in each step, as by `torch.cat`."""
        return self.replaced_by_larger >= FEWEST_LEAKED


def pile_of(allocation: RecordedAllocation) -> str:
    """The name of a tensor's pile. One that the running step made is taken for the first of its kind in that step."""
    return allocation.name or f"{name_of(allocation)}#0"


def name_of(allocation: RecordedAllocation) -> str:
    site = allocation.site
    return allocation.label or f"{site.module}|{allocation.operator}|{site.line}"


class Steps:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.timeline: list[Ran | Skipped] = []
        self.input_sizes, self.latest_input = InputSizes(), 0
        """The training steps' input sizes, and the elements given to the models in the latest step of any kind."""
        self.kinds: dict[Hashable, Kind] = {}
        self.piles: dict[str, Pile] = defaultdict(Pile)
        self.count = self.position = self.updates = self.epochs = 0
        """Steps of any kind, training steps, updates and epochs, with those that were skipped."""
        self.rehearsed = self.traced = self.skipped = 0
        self.tensors = 0
        """How many tensors the rehearsed steps have made, hollow calls included. It tells a step that does more."""
        self.alive = self.added = 0
        """The number and the bytes of the tensors that have outlived their step, without ballast."""
        self.piled = self._held = 0
        """The bytes of ballast, of tensors that keep growing and of all but one tensor of each pile; and of all."""
        self.keeps_events = False
        """Whether the recorder keeps the events of steps that repeat others."""
        self._repeats: deque[int] = deque()
        self._skips: list[Skipped] = []
        self._ahead: tuple[int, ...] = (0, 0, 0, 0)

    def add(self, step: Step) -> None:
        """Takes a step that has ended."""
        held, piled = self._held, self.piled
        key, sizes, change = self._describe(step)
        if (kind := self.kinds.get(key)) is None:
            kind = self.kinds[key] = Kind(step, change)
        elif not self.keeps_events:
            self._forget_events(step)
        symbols = tuple(tuple(each.match.values.items()) if each.match else () for each in step.pieces)
        numbers = Numbers(tuple(step.batch.items()), sizes, symbols)
        numbers = kind.numbers.setdefault(numbers, numbers)
        self.epochs += step.trains and step.fed is not None and step.fed.place == 0
        self.timeline.append(Ran(kind, numbers, step.fed, self.position, self.epochs, held, piled, step.period))
        if step.number:
            self.count, self.rehearsed, self.traced = self.count + 1, self.rehearsed + 1, self.traced + step.is_traced
        self.tensors += count_tensors(made_in(step.events))
        self.tensors += sum(piece.match.template.inner_tensors for piece in step.pieces if piece.match)
        self.latest_input = step.input_elements
        if step.trains:
            self.input_sizes.note(step.input_elements, self.skipped - self._ahead[0])
        self.position += step.trains
        self.updates += bool(step.updates)
        for skipped in self._skips:  # in a loop with no loader, the ballast falls into the next step
            ballast = [each for each in skipped.ballast if each.name]
            self.timeline.append(skipped._replace(position=self.position, ballast=ballast))
        self.count, self.position, self.updates, self.epochs = list(self.after_skips().values())[:4]
        self._skips, self._ahead = [], (0, 0, 0, 0)

    def skip(self, skipped: Skipped, steps: int, position: int, updates: int, epochs: int) -> None:
        """Takes steps that are skipped once the running one has ended."""
        self._skips.append(skipped)
        self._ahead = tuple(map(operator.add, self._ahead, (steps, position, updates, epochs)))
        self.skipped += steps

    @property
    def has_emptied_a_pile(self) -> bool:
        return any(pile.was_emptied for pile in self.piles.values())

    def pile_sizes(self) -> dict[str, PileSize]:
        """The sizes of the piles that have had several tensors at once, without ballast."""
        piles = ((name, pile) for name, pile in self.piles.items() if pile.most > 1 and pile.latest)
        own = ((name, pile) for name, pile in piles if pile.latest and pile.latest.request.note != BALLAST)
        return {name: PileSize(pile.count, pile.bytes) for name, pile in own}

    def piles_with_running_step(self) -> dict[str, PileSize]:
        """The sizes of the piles of more than trifles, each with what the running step has made for it."""
        piles = {name: pile for name, pile in self.pile_sizes().items() if pile.bytes > SMALL * pile.tensors}
        for each in made_in(self._recorder.events if piles else []):
            is_new = each.freed_in is None and not each.name and each.request.note != BALLAST
            if is_new and (pile := piles.get(name := pile_of(each))):
                piles[name] = PileSize(pile.tensors + 1, pile.bytes + block_bytes(each))
        return piles

    def after_skips(self) -> dict[str, int]:
        """The run's counts as they will be once the pending skips are entered."""
        now = self.count, self.position, self.updates, self.epochs
        counts = dict(zip(("steps", "position", "updates", "epochs"), map(operator.add, now, self._ahead), strict=True))
        return {**counts, "entries": len(self.timeline) + len(self._skips)}

    def _forget_events(self, step: Step) -> None:
        self._repeats.append(step.number)
        if len(self._repeats) > _RECENT:
            self._recorder.programs[self._repeats.popleft()] = []

    def _describe(self, step: Step) -> tuple[Hashable, tuple[int, ...], int]:
        """Names what outlives the step, and gives the key of its kind, its plain sizes and its `change`."""
        tokens: list[Hashable] = []
        own: dict[RecordedAllocation, int] = {}
        sizes, change, has_symbols = [], 0, step.has_symbols
        for action, allocation in step.events:
            if action == Action.ALLOCATE:
                own[allocation], size = len(tokens), allocation.request.size
                is_plain = not allocation.is_inner and (type(size) is int or not has_symbols)
                if is_plain:
                    sizes.append(hint(size))
                tokens.append((allocation.site, allocation.operator, None if is_plain else _identity(size)))
            elif action == Action.EMPTY_CACHE:
                tokens.append(None)
            elif allocation in own:
                tokens.append(own.pop(allocation))
            else:
                tokens.append(allocation.name)
                change -= self._let_go(allocation)
        seen, weight_of_batch = Counter[str](), math.prod(step.batch.values())
        for allocation in own:
            kind = f"ballast of {name_of(allocation)}" if allocation.request.note == BALLAST else name_of(allocation)
            change += self._keep(allocation, f"{kind}#{seen[kind]}", weight_of_batch)
            tokens.append(allocation.name)
            seen[kind] += 1
        pieces = tuple((each.start, each.end, _stands_for(each)) for each in step.pieces)
        loader = step.fed and step.fed.feed.loader
        facts = step.backward_passes, step.updates, bool(step.accumulated), loader, tuple(step.batch), pieces
        return (facts, tuple(tokens)), tuple(sizes), change

    def _keep(self, allocation: RecordedAllocation, name: str, weight_of_batch: int) -> int:
        """Puts a tensor that outlives its step on a pile, and gives its part of the step's `change`.

        The replay frees the oldest tensor of a name, so one that is kept for good must not share a smaller one's.
        """
        size = block_bytes(allocation)
        for _ in range(_MOST_NAMESAKES):
            if not (pile := self.piles[name]).count or size in pile.sizes:
                break
            name += "+"
        pile, allocation.name = self.piles[name], name
        if not pile.count and pile.latest:
            before = block_bytes(pile.latest)
            grew = size > before and weight_of_batch <= pile.weight_of_batch
            pile.replaced_by_larger = 0 if size < before else pile.replaced_by_larger + grew
        pile.weight_of_batch = weight_of_batch
        self.piled += size if pile.count or pile.keeps_growing or allocation.request.note == BALLAST else 0
        if allocation.request.note != BALLAST:
            self.alive, self.added = self.alive + 1, self.added + size
        pile.sizes[size] += 1
        pile.count, pile.bytes, pile.latest = pile.count + 1, pile.bytes + size, allocation
        pile.is_ring |= 2 < pile.count == pile.most and pile.freed_one
        pile.most, pile.most_bytes, pile.freed_one = max(pile.most, pile.count), max(pile.most_bytes, pile.bytes), False
        self._held += size
        return _hash_of(name) if size > SMALL else 0

    def _let_go(self, allocation: RecordedAllocation) -> int:
        """Takes a freed tensor off its pile, and gives its part of the step's `change`."""
        pile, size = self.piles[allocation.name], block_bytes(allocation)
        pile.sizes[size] -= 1
        if not pile.sizes[size]:
            del pile.sizes[size]
        pile.count, pile.bytes, pile.freed_one = pile.count - 1, pile.bytes - size, True
        pile.was_emptied |= not pile.count and pile.most >= FEWEST_LEAKED and size > SMALL
        self.piled -= size if pile.count or pile.keeps_growing or allocation.request.note == BALLAST else 0
        if allocation.request.note != BALLAST:
            self.alive, self.added = self.alive - 1, self.added - size
        self._held -= size
        return _hash_of(allocation.name) if size > SMALL else 0


@functools.cache
def _hash_of(name: str) -> int:
    return int.from_bytes(hashlib.sha1(name.encode(errors="replace")).digest()[:5], "big")


def _identity(size: Any) -> Hashable:
    return size.node if type(size) is SymInt else size  # type: ignore[no-any-return]


def _stands_for(piece: Piece) -> Hashable:
    if not piece.is_hollow:
        return piece.reads_counts
    return piece.match.template if piece.match else (tuple(piece.seen), tuple(piece.batch.items()))
