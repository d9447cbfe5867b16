"""Takes down allocations and frees in order, with the code that caused each."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from oomcheck.meta.backward import in_backward
from oomcheck.meta.call_sites import current_site
from oomcheck.meta.ledger import Request
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.trace.format import Action, Certainty
from oomcheck.trace.labels import Category, Phase

FIRST_NUMBER = "first sequence number"
"""The key in an autograd node's metadata for its original sequence number, if it was given another."""


class Site(NamedTuple):
    """The code that made an allocation."""

    module: str
    line: str
    category: Category
    section: str
    in_loss: bool
    """Whether a function on the stack has the name of a loss."""


class RecordedAllocation:
    name = ""
    """In a script, what the replay calls it once it has outlived its step."""
    is_inner = False
    """In a script: whether a call made it, and it is neither an output nor a weight's gradient."""
    escapes: Callable[[], None] | None = None
    """Is called if the script's own code uses an inner tensor."""

    def __init__(self, request: Request, site: Site, recorder: "Recorder", node: int) -> None:
        self.request, self.site, self.node = request, site, node
        self.category = request.category or site.category
        self.operator, self.phase, self.stream = site.section or recorder.operator, recorder.phase, recorder.stream
        self.card, self.made_in = recorder.card, len(recorder.programs) - 1
        self.caught_at = recorder.catching[-1]
        self.freed_in: int | None = None
        self.label = ""
        """A name that does not depend on the path taken, such as a parameter's for its gradient."""
        self.same_as: RecordedAllocation | None = None
        self.followers: Sequence[RecordedAllocation] = ()
        """The allocations of skipped iterations that piled up after this one. They are freed with it."""

    @property
    def actual(self) -> "RecordedAllocation":
        """The allocation that really holds this one's memory, at the end of the chain of `same_as`."""
        return self.same_as.actual if self.same_as else self


_FRESH: dict[str, Any] = {
    "freed_in": None,
    "same_as": None,
    "followers": (),
    "name": "",
    "is_inner": False,
    "escapes": None,
}
_MOST_SITES = 20_000
_ALLOCATE, _TRIAL = Action.ALLOCATE, Certainty.TRIAL
Events = list[tuple[Action, Any]]
_CATEGORY_OF_PHASE = {
    Phase.SETUP: Category.OTHER,
    Phase.INPUTS: Category.INPUTS,
    Phase.LOSS: Category.LOSS,
    Phase.OPTIMIZER: Category.OPTIMIZER,
}


def made_in(events: Events) -> list[RecordedAllocation]:
    return [allocation for action, allocation in events if action == _ALLOCATE]


def block_bytes(allocation: RecordedAllocation) -> int:
    """The bytes that `torch.cuda.memory_allocated()` counts for an allocation, at the least."""
    request = allocation.request
    return 0 if request.certainty == _TRIAL else int(-(-hint(request.size) // 512) * 512)


def _in_forward(site: Site) -> Site:
    return site if site.in_loss or site.section else site._replace(category=Category.ACTIVATIONS)


class Recorder:
    def __init__(self, cublas_workspaces: Callable[[bool], list[int]]) -> None:
        self.events: Events = []
        self.programs: list[Events] = [self.events]
        """The events of the set-up, and then those of each step."""
        self.phase, self.category, self.operator, self.stream = Phase.SETUP, Category.OTHER, "", 0
        self.modules, self.section, self.card = [""], "", 0
        self.catching = [""]
        """The lines of the `try` statements that are running and would catch a failed allocation."""
        self._cublas_workspaces = cublas_workspaces
        self._handles: set[tuple[int, int, int, int]] = set()
        self._handle_owners: list[threading.Thread] = []
        self._forward_sites: dict[int, Site] = {}
        self._reusable: tuple[RecordedAllocation, RecordedAllocation] | None = None
        self.at_first_allocation: Callable[[], None] | None = None
        self.on_use: Callable[[RecordedAllocation], None] | None = None
        """Is told of each allocation that an operator reads, if that has `escapes` set."""
        self.held, self.most_held = Counter[int](), Counter[int]()
        """By card: what the tensors that are alive take at the traced shape, and the most so far."""
        self.most_ever_held = 0
        """The most bytes that any one card has held. The job can reset `most_held`, and not this."""

    def begin(self, at: int | None = None) -> int:
        """Starts the next program, and gives its index.

        With `at`, the new program takes over the present one's events from that position.
        """
        index, before = len(self.programs), self.events
        self.events = [] if at is None else before[at:]
        del before[len(before) - len(self.events) :]
        for action, allocation in self.events:
            if action == Action.ALLOCATE:
                allocation.made_in = index
            elif action == Action.FREE:
                allocation.freed_in = index
        self.programs.append(self.events)
        return index

    def hold(self, size: int, card: int | None = None) -> None:
        """Adds bytes to what a card holds."""
        card = self.card if card is None else card
        self.held[card] = held = self.held[card] + size
        if held > self.most_held[card]:
            self.most_held[card], self.most_ever_held = held, max(held, self.most_ever_held)

    def repeat(self, earlier: RecordedAllocation, request: Request) -> RecordedAllocation:
        """Takes down another allocation by the code that made `earlier`."""
        allocation = object.__new__(RecordedAllocation)
        allocation.__dict__ = vars(earlier) | _FRESH
        allocation.request, allocation.made_in = request, len(self.programs) - 1
        return self._enter(allocation)

    def _enter(self, allocation: RecordedAllocation) -> RecordedAllocation:
        self.events.append((Action.ALLOCATE, allocation))
        self.hold(block_bytes(allocation), allocation.card)
        return allocation

    def forget_sites(self) -> None:
        """Drops the sites of all but the latest autograd nodes, which would pile up over a long run."""
        if len(self._forward_sites) > 2 * _MOST_SITES:
            self._forward_sites = dict(list(self._forward_sites.items())[-_MOST_SITES:])

    def enter(self, phase: Phase) -> None:
        self.phase, self.category = phase, _CATEGORY_OF_PHASE.get(phase, Category.ACTIVATIONS)

    def count_as_forward(self, first_node: int) -> None:
        """Moves the latest allocations from the loss to the forward pass, and the autograd nodes from `first_node` on.

        What follows a model's call is taken for the loss, until another model is called.
        """
        for allocation in (each for action, each in reversed(self.events) if action == _ALLOCATE):
            if allocation.phase is not Phase.LOSS:
                break
            allocation.phase, allocation.site = Phase.FORWARD, _in_forward(allocation.site)
            if not allocation.label:
                allocation.category = allocation.request.category or allocation.site.category
        for number in range(first_node, torch._C._autograd._get_sequence_nr()):
            if site := self._forward_sites.get(number):
                self._forward_sites[number] = _in_forward(site)

    def _site(self) -> Site:
        line, in_loss = current_site()
        return Site(
            self.modules[-1],
            line,
            Category.LOSS if in_loss and self.category is Category.ACTIVATIONS else self.category,
            self.section,
            in_loss,
        )

    def mark_forward(self) -> None:
        """Remembers where the newest autograd node was made, to name what its backward allocates."""
        number = torch._C._autograd._get_sequence_nr() - 1
        if number >= 0 and number not in self._forward_sites:
            if self.phase is Phase.INPUTS:  # a forward pass that calls no module
                self.enter(Phase.FORWARD)
            self._forward_sites[number] = self._site()

    def move_newest_node(self, site: Site) -> None:
        """Takes the newest autograd node to have been made at `site`."""
        self._forward_sites[torch._C._autograd._get_sequence_nr() - 1] = site

    def allocate(self, request: Request) -> RecordedAllocation:
        if self.at_first_allocation:
            self.at_first_allocation()
            self.at_first_allocation = None
        node = torch._C._current_autograd_node()
        number = -1 if node is None else node.metadata.get(FIRST_NUMBER, node._sequence_nr())  # type: ignore[attr-defined]
        site = self._forward_sites.get(number) if len(self.modules) == 1 else None
        return self._enter(RecordedAllocation(request, site or self._site(), self, number))

    def free(self, allocation: RecordedAllocation) -> None:
        """Takes down a free, or merges two allocations if `offer_reuse` has just paired them."""
        allocation = allocation.actual
        self.held[allocation.card] -= block_bytes(allocation)
        if (
            self._reusable
            and self._reusable[0] is allocation
            and self.events
            and self.events[-1][1] is self._reusable[1]
        ):
            self.events.pop()[1].same_as = allocation
        else:
            allocation.freed_in = len(self.programs) - 1
            self.events.append((Action.FREE, allocation))
            for follower in allocation.followers:
                self.free(follower)
        self._reusable = None

    def offer_reuse(self, old: RecordedAllocation, new: RecordedAllocation) -> None:
        """If `old` dies next, the operator that made `new` ran in place on it."""
        self._reusable = old.actual, new

    def _handle_of_thread(self) -> int:
        """The number of this thread's cuBLAS handle. Handles are pooled, so that of an ended thread is used again."""
        thread, owners = threading.current_thread(), self._handle_owners
        if thread not in owners:
            free = next((index for index, owner in enumerate(owners) if not owner.is_alive()), len(owners))
            owners[free : free + 1] = [thread]
        return owners.index(thread)

    def use_cublas(self, light: bool) -> None:
        """Allocates the cuBLAS workspaces that a call needs, unless they exist.

        Each thread keeps workspaces for each stream, and backward runs in a thread of its own.
        """
        for index, size in enumerate(self._cublas_workspaces(light)):
            handle = (
                -1 if in_backward() else self._handle_of_thread(),
                self.card,
                self.stream,
                index,
            )
            if handle not in self._handles:
                self._handles.add(handle)
                self.allocate(Request(size, category=Category.WORKSPACE)).operator = "cuBLAS workspace"

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """What is allocated inside takes no bytes. An older tensor that is freed there still counts."""
        start = len(self.events)
        try:
            yield
        finally:
            for allocation in made_in(self.events[start:]):
                if allocation.freed_in is None:
                    self.held[allocation.card] -= block_bytes(allocation)
                allocation.request = allocation.request._replace(size=0)

    def empty_cache(self) -> None:
        self.events.append((Action.EMPTY_CACHE, None))
