"""Takes down allocations and frees in order, with the code that caused each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from oomcheck.meta.call_sites import current_site
from oomcheck.meta.storage import Request, Storage
from oomcheck.meta.symbolic.sizes import hint
from oomcheck.trace.format import Action


class Site(NamedTuple):
    module: str
    line: str
    category: str
    section: str


class RecordedAllocation:
    def __init__(self, request: Request, site: Site, recorder: "Recorder", node: int) -> None:
        self.request, self.site, self.node = request, site, node
        self.category = request.category or site.category
        self.operator, self.phase, self.stream = site.section or recorder.operator, recorder.phase, recorder.stream
        self.made_in = len(recorder.programs) - 1
        self.freed_in: int | None = None
        self.label = ""
        """A name that does not depend on the path taken, such as a parameter's for its gradient."""
        self.same_as: RecordedAllocation | None = None

    @property
    def actual(self) -> "RecordedAllocation":
        return self.same_as or self


Events = list[tuple[Action, Any]]
_CATEGORY_OF_PHASE = {"setup": "other", "inputs": "inputs", "loss": "loss", "optimizer": "optimizer"}


class Recorder:
    def __init__(self, cublas_workspaces: Callable[[bool], list[int]]) -> None:
        self.events: Events = []
        self.programs: list[tuple[str, Events]] = [("setup", self.events)]
        self.phase, self.category, self.operator, self.stream = "setup", "other", "", 0
        self.modules, self.section = [""], ""
        self._cublas_workspaces = cublas_workspaces
        self._handles: set[tuple[bool, int, int]] = set()
        self._forward_sites: dict[int, Site] = {}
        self._reusable: tuple[RecordedAllocation, RecordedAllocation] | None = None

    def begin(self, name: str) -> None:
        self.events = []
        self.programs.append((name, self.events))

    def enter(self, phase: str) -> None:
        self.phase, self.category = phase, _CATEGORY_OF_PHASE.get(phase, "activations")

    def _site(self) -> Site:
        line, in_loss = current_site()
        return Site(
            self.modules[-1],
            line,
            "loss" if in_loss and self.category == "activations" else self.category,
            self.section,
        )

    def mark_forward(self) -> None:
        """Remembers where the newest autograd node was made, to name what its backward allocates."""
        number = torch._C._autograd._get_sequence_nr() - 1
        if number >= 0 and number not in self._forward_sites:
            self._forward_sites[number] = self._site()

    def allocate(self, request: Request) -> RecordedAllocation:
        node = torch._C._current_autograd_node()
        number = -1 if node is None else node._sequence_nr()
        site = self._forward_sites.get(number) if len(self.modules) == 1 else None
        allocation = RecordedAllocation(request, site or self._site(), self, number)
        self.events.append((Action.ALLOCATE, allocation))
        return allocation

    def free(self, allocation: RecordedAllocation) -> None:
        allocation = allocation.actual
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
        self._reusable = None

    def take_over(self, buffer: Storage) -> None:
        """A global cache may hold a tensor from an earlier trace, which a real run would have had to make."""
        if buffer.ledger is not self and isinstance(buffer.allocation, RecordedAllocation):
            request = buffer.allocation.actual.request
            plain = request._replace(size=hint(request.size), shape=tuple(map(hint, request.shape)))
            buffer.ledger, buffer.allocation = self, self.allocate(plain)

    def offer_reuse(self, old: RecordedAllocation, new: RecordedAllocation) -> None:
        """If `old` dies next, the operator that made `new` ran in place on it."""
        self._reusable = old.actual, new

    def use_cublas(self, light: bool) -> None:
        """Each thread keeps workspaces for each stream, and backward runs in a thread of its own."""
        for index, size in enumerate(self._cublas_workspaces(light)):
            handle = (torch._C._current_graph_task_id() != -1, self.stream, index)
            if handle not in self._handles:
                self._handles.add(handle)
                self.allocate(Request(size, category="workspace")).operator = "cuBLAS workspace"

    def empty_cache(self) -> None:
        self.events.append((Action.EMPTY_CACHE, None))
