"""A trace: what a job allocates and frees, as plain data with sizes that are expressions in the batch's shape."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any, NamedTuple

from oomcheck.guesses import Guess
from oomcheck.trace.labels import Category, Phase
from oomcheck.trace.schedule import Renewal, ScheduledStep, StepKind, step_at
from oomcheck.trace.script import ScriptTrace

Node = tuple[Any, ...]
"""`("const", 4)`, `("symbol", "batch")`, or an operator followed by the indices of earlier nodes.

`add` and `mul` take any number of operands; `floordiv`, `mod`, `min`, `max`, `eq`, `ne`, `lt`, `le`, `and` and
`or` take two; `not` takes one; `if` takes a condition and two values. Both values of an `if` may be evaluated,
so a division by zero gives 0.
"""

SCALAR: dict[str, Callable[..., int]] = {
    "add": lambda *terms: sum(terms),
    "mul": lambda *factors: math.prod(factors),
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "and": lambda a, b: bool(a and b),
    "or": lambda a, b: bool(a or b),
    "not": operator.not_,
    "if": lambda condition, a, b: a if condition else b,
}
"""What each operator of a node computes."""


class Action(IntEnum):
    ALLOCATE = 0
    """Allocate `Program.tensors[operand]`. A size of 0 takes no block."""
    FREE = 1
    """Free `Program.tensors[operand]`."""
    FREE_EARLIER = 2
    """Free the oldest live survivor named `Program.earlier[operand]`; nothing if there is none."""
    EMPTY_CACHE = 3


class Certainty(IntEnum):
    """How well a size is known. Every size but an exact one is multiplied by `gpu.cudnn_scratch_scale`."""

    EXACT = 0
    ESTIMATE = 1
    """The job needs it, and the true size may be up to `Allocation.spread` times this one."""
    ELASTIC = 2
    """A convolution workspace. When it cannot be had, cuDNN takes a smaller plan."""
    TRIAL = 3
    """What `cudnn.benchmark` takes to time its plans, once for each new size: as much of it as can be had,
    halving on failure. The cache is emptied when it is freed."""


class Allocation(NamedTuple):
    """One allocation."""

    size: int
    """The node that gives the bytes requested."""
    category: Category
    phase: Phase
    module: str
    """Dotted path from the model, which is ""; further models start with their name."""
    operator: str
    line: str
    """`file:line` of the innermost code outside torch and oomcheck; in backward, that of the forward call."""
    shape: tuple[int, ...]
    """Nodes. Empty for a scalar or a raw buffer."""
    dtype: str
    stream: int = 0
    certainty: int = Certainty.EXACT
    spread: float = 1.0
    note: str = ""
    """A sentence for the report when this allocation fails or dominates."""
    caught_at: str = ""
    """The line of a `try` of the job's that would catch its failure."""
    card: int = 0


class Survivor(NamedTuple):
    """An allocation that outlives its program."""

    tensor: int
    name: str
    """The same in every trace of the job. Several survivors may share one."""
    transient: bool
    """Whether the next step frees it. If that step comes from another trace and does not, it is freed when that
    step ends. An evaluation in between does not count as a step."""


_CATEGORIES = {category.value: category for category in Category}
_PHASES = {phase.value: phase for phase in Phase}


@dataclass(frozen=True)
class Program:
    """The events of the set-up or of one step."""

    tensors: list[Allocation]
    events: list[tuple[int, int]]
    """(Action, operand), in order."""
    earlier: list[str]
    survivors: list[Survivor]

    def to_plain(self) -> dict[str, Any]:
        """The program as plain data. The rounds of a long loop share their tensors, so each object is written once."""
        kinds = {id(tensor): tensor for tensor in self.tensors}
        numbers = {identity: number for number, identity in enumerate(kinds)}
        tensors = [numbers[id(tensor)] for tensor in self.tensors]
        return {**vars(self), "kinds": list(kinds.values()), "tensors": tensors}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Program":
        kinds = [
            Allocation(size, _CATEGORIES[kind], _PHASES[phase], *rest) for size, kind, phase, *rest in plain["kinds"]
        ]
        survivors = [Survivor(*row) for row in plain["survivors"]]
        return cls([kinds[number] for number in plain["tensors"]], plain["events"], plain["earlier"], survivors)


class Risk(NamedTuple):
    """A guess whose `most_bytes` follows the batch's shape."""

    size: int
    """The node that gives the most bytes that it can add."""
    guess: Guess


class Branches(NamedTuple):
    """What a search of a job's unknown branches found. A changed job can start from it."""

    flipped: Sequence[str] = ()
    """Those that the trace takes the other way."""
    compared: Sequence[str] = ()
    checks: Sequence[str] = ()
    """Those whose other side only raises an error."""
    other_sides: Sequence[Sequence[str]] = ()
    """Values of `flipped` under which further weights are trained."""
    doubts: Sequence[Guess] = ()
    """Those of the sides that were not taken."""
    borrowed: bool = False
    """Whether this came from another job, so that the trace only serves to try remedies."""

    @classmethod
    def from_plain(cls, plain: Sequence[Any]) -> "Branches":
        found = cls(*plain)
        return found._replace(doubts=[Guess.from_plain(row) for row in found.doubts])


def traced_eagerly(reason: str) -> str:
    return f"The code under torch.compile is traced without compiling, since {reason}."


@dataclass(frozen=True)
class Trace:
    nodes: list[Node]
    guards: list[int]
    """Nodes that are all true at the shapes for which this trace holds."""
    example: dict[str, int]
    """The shape that was traced."""
    pinned: list[str]
    """Symbols that the guards tie to their example value (1 aside), so each other value needs its own trace."""
    programs: list[Program]
    schedule: list[ScheduledStep]
    """When each program runs. An evaluation's may use the symbols for what it has kept, which no guard does."""
    guesses: list[Guess]
    parameters: int
    trainable_parameters: int
    repeated_blocks: list[str]
    """Names of the outermost module classes that the model stacks: the units to checkpoint or shard."""
    versions: dict[str, str]
    module_parameters: dict[str, int] = field(default_factory=dict)
    """The parameters in each module and those below it, by its dotted path. A shared one counts once."""
    risks: list[Risk] = field(default_factory=list)
    renewal: Renewal | None = None
    is_steady: bool = True
    """For a config: whether its last update left the job as it found it, and so stands for all the later ones."""
    card: dict[str, Any] = field(default_factory=dict)
    """The fields of the card that the job read, such as its capacity. The trace holds only where they are the same."""
    allocator: str | None = None
    """The allocator's settings, if the job sets them itself."""
    memory_fraction: float | None = None
    """What the job gives to `set_per_process_memory_fraction`."""
    script: ScriptTrace | None = None
    """For a run that was rehearsed, whose steps each have their own guards and example."""
    communicators: int = 0
    """NCCL's: one for each process group of several ranks that the job uses on the card."""
    guests: int = 0
    """How many other processes of the job use the first card too."""
    guest_bytes: int = 0
    """What their allocators hold there throughout training."""
    compiled: bool = False
    """Whether `torch.compile` really ran, which makes each further trace slow."""
    uncompiled: str = ""
    """Why code that Inductor would compile was run as it is. `analysis/verdict.py` bounds what that can hide."""
    branches: Branches = field(default_factory=Branches)

    def program(self, kind: StepKind, updates_done: int = 0) -> Program:
        """The program that runs for a step of this kind after so many updates."""
        return self.programs[step_at(self.schedule, kind, updates_done).program]

    @property
    def doubts(self) -> list[Guess]:
        """The guesses that can understate, and that no size bounds."""
        return [guess for guess in self.guesses if guess.may_understate]

    def has(self, kind: StepKind) -> bool:
        return any(step.kind is kind for step in self.schedule)

    @property
    def warm_up(self) -> int:
        """The number of updates up to and with the first one of the steady state."""
        return 1 + max(step.start for step in self.schedule)

    def to_plain(self) -> dict[str, Any]:
        plain = {each.name: getattr(self, each.name) for each in fields(self)}
        return {
            **plain,
            "programs": [program.to_plain() for program in self.programs],
            "script": self.script and self.script.to_plain(),
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Trace":
        return cls(
            **{
                **plain,
                "nodes": [tuple(node) for node in plain["nodes"]],
                "programs": [Program.from_plain(program) for program in plain["programs"]],
                "schedule": [ScheduledStep.from_plain(step) for step in plain["schedule"]],
                "renewal": plain["renewal"] and Renewal.from_plain(plain["renewal"]),
                "script": plain["script"] and ScriptTrace.from_plain(plain["script"]),
                "risks": [Risk(size, Guess.from_plain(row)) for size, row in plain["risks"]],
                "guesses": [Guess.from_plain(row) for row in plain["guesses"]],
                "branches": Branches.from_plain(plain["branches"]),
            }
        )
