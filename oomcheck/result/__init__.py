"""The answer to a check, as plain typed data. Every report is made from a `Result` alone."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from oomcheck.errors import Fault, OomcheckError, TraceError
from oomcheck.result.details import Details
from oomcheck.units import format_bytes

SCHEMA_VERSION = 1
_REASON_IN_REPR = 60

Verdict = Literal["fits", "tight", "oom", "unknown"]


class PredictedOverflow(OomcheckError):
    """Raised by `Result.raise_for_overflow`. `result` holds the whole answer."""

    def __init__(self, result: "Result") -> None:
        super().__init__("\n".join([result.reason, *(f"- {remedy.description}" for remedy in result.remedies)]))
        self.result = result


@dataclass(frozen=True)
class Card:
    key: str
    name: str
    capability: tuple[int, int]
    other_processes_bytes: int
    """The part of the overhead that other processes hold."""


@dataclass(frozen=True)
class Run:
    """The run that was checked."""

    batch_size: int
    samples: int | None
    """None without `data`."""
    epochs: int
    steps: int
    """Training steps on one rank, over all epochs."""
    replayed_steps: int
    """Fewer than `steps` when the run is so long that only chosen ones went through the allocator."""
    sampler: str | None
    world_size: int
    precision: str
    parameters: int
    trainable_parameters: int


@dataclass(frozen=True)
class Loader:
    role: Literal["training", "evaluation"]
    batches: int | None
    """In an epoch, on one rank. None for a stream that does not say."""
    batch_size: int
    samples: int | None
    shuffled: bool
    dims: dict[str, list[int]]
    """The least and the most of each size that varies from batch to batch."""


@dataclass(frozen=True)
class Loop:
    """What was seen of a script."""

    framework: str
    """`Trainer`, `Lightning`, `Accelerate`, or "" for a loop of the script's own."""
    loaders: list[Loader]
    models: list[str]
    optimizers: list[str]
    accumulation: int
    precision: str
    weights: str
    """The dtype of most weights."""
    epochs: int | None
    evaluation: list[str]
    """When it evaluates, such as `every 500 steps`."""
    batches_surveyed: int
    batches_traced: int
    output: list[str]
    """The last lines that it printed. Its numbers are made up."""
    steps_rehearsed: int = 0
    """Those that the script ran, traced or hollow. An evaluation's batches count."""
    steps_skipped: int = 0
    updates: int = 0
    """Those of the whole run."""
    recomputes: bool = False
    """Whether modules run again in the backward pass, as under gradient checkpointing."""
    command: str = ""
    """The line of the process that trains, where the command starts that as a child."""
    trainings: int = 1
    """How many the command runs. All else is about the one that needs the most."""


@dataclass(frozen=True)
class Batch:
    """A batch and its place in the run. Epochs and steps count from 1."""

    epoch: int | None
    """0 during set-up; None for a batch that only another order would make."""
    step: int | None
    """Within the epoch. For an evaluation batch, the training step that the evaluation follows."""
    batch_size: int
    dims: dict[str, int]
    peak_allocated_bytes: int
    phase: str
    """The phase of the step in which the peak falls."""
    rank: int = 0
    sample_ids: list[str] = field(default_factory=list)
    """The longest few of its samples, longest first."""


@dataclass(frozen=True)
class Failure:
    """The first allocation that fails."""

    epoch: int | None
    """0 during set-up; None when only another order of the data would fail."""
    step: int | None
    phase: str
    module: str
    operator: str
    request_bytes: int
    """The size in PyTorch's own message, which is that of the segment that it asked the driver for."""
    tensor_bytes: int
    category: str
    line: str
    shape: list[int]
    dtype: str
    note: str
    allocated_bytes: int
    reserved_bytes: int
    free_bytes: int
    """All that no tensor holds at that moment, in the cache or outside it."""
    fragmentation: bool
    """Whether enough was free in total, but not in one piece."""
    batch_size: int
    dims: dict[str, int]
    steps_done: int | None
    """Training steps that ran before it, over all epochs."""
    progress: float | None
    """The share of the run that is over by then; None when the run has no set end or the order is another."""
    rank: int
    sample_ids: list[str]
    """The longest few of the batch's samples, longest first."""
    device: Literal["gpu", "host"] = "gpu"
    """For `host`, the sizes are those of all the job's tensors on one machine."""


@dataclass(frozen=True)
class Buffer:
    """A tensor, or `count` tensors that are alike in everything here."""

    bytes: int
    """Of one."""
    count: int
    category: str
    phase: str
    module: str
    operator: str
    line: str
    shape: list[int]
    dtype: str
    note: str


@dataclass(frozen=True)
class SafeLength:
    """The run fits at this batch size once the samples above `length` are dropped."""

    dim: str
    length: int
    """0 if no length is safe; the longest sample's if the run fits as it is."""
    samples_above: int
    share_above: float
    longest: int


@dataclass(frozen=True)
class Bucket:
    longest: int
    """The padded length of its longest sample, in the first dim that varies."""
    samples: int
    max_safe_batch_size: int


@dataclass(frozen=True)
class SafeBudget:
    """For a sampler that fills batches up to `data.budget`."""

    budget: float
    """The one in the config."""
    max_safe_budget: float
    """0 if there is none."""
    dim: str
    buckets: list[Bucket]


@dataclass(frozen=True)
class SmallestCard:
    key: str
    name: str
    capacity_bytes: int


@dataclass(frozen=True)
class Leak:
    """Memory that every optimizer update leaves behind."""

    bytes_per_update: int
    line: str
    module: str
    overflow_step: int | None
    """Counted over the whole run; None if it ends first, or has no end and lasts a million steps."""


@dataclass(frozen=True)
class Remedy:
    description: str
    set: dict[str, Any]
    """Dotted keys and values. Running again with these as `--set` gives `verdict`."""
    verdict: Verdict
    peak_allocated_bytes: int
    keeps_training: bool = True
    """False if it alters what is learned, as a smaller effective batch or a cut in length does."""
    command: str | None = None
    """For a script: the whole command after the change, quoted for a shell."""
    patch: str | None = None
    """A unified diff for `patch -p1` in the working folder, where a setting is in a file."""


@dataclass(frozen=True)
class Guessed:
    """One of a result's `assumptions`, in parts."""

    direction: str
    """How it can be wrong: `neither`, `spot-checked`, `over`, `estimate`, `under` or `either`."""
    what: str
    remedy: str
    line: str
    """The `file:line` that it is about, or ""."""
    key: str
    """The config key that settles it, or ""."""
    most_bytes: int | None
    """The most that the real run can need beyond the figures, if that is known."""
    is_doubt: bool


@dataclass(frozen=True)
class Result:
    """If the job could not be traced at all, figures that need a trace are None and collections are empty."""

    verdict: Verdict
    reason: str
    """One sentence on why."""
    advice: str = ""
    """If the job could not be traced, the way out. It may hold lines of code."""
    config: str | None = None
    """The path of the config file."""
    gpu: Card | None = None
    run: Run | None = None

    peak_allocated_bytes: int | None = None
    """What `torch.cuda.max_memory_allocated()` would say on this card; after `oom`, on a card without limit."""
    peak_reserved_bytes: int | None = None
    """Likewise for `max_memory_reserved()`."""
    nvidia_smi_bytes: int | None = None
    """The reserved peak and the overhead."""
    nvidia_smi_low_bytes: int | None = None
    """What nvidia-smi shows if PyTorch caches nothing."""
    nvidia_smi_high_bytes: int | None = None
    """What it shows if PyTorch caches more, CUDA loads its kernels eagerly and cuDNN takes a roomy convolution plan."""
    need_bytes: int | None = None
    """To set against the capacity: the overhead and the allocated peak, of the worst possible batch if higher."""
    capacity_bytes: int | None = None
    overhead_bytes: int | None = None
    margin_bytes: int | None = None

    breakdown: dict[str, int] = field(default_factory=dict)
    """Bytes alive at the allocated peak by category, summing to it."""
    modules: dict[str, int] = field(default_factory=dict)
    """The same bytes by the dotted path of the module that allocated them; "" is the model, or none."""
    loss_workspaces: list[Buffer] = field(default_factory=list)
    """The largest buffers that the loss makes in the worst step."""
    worst_batch: Batch | None = None
    """The batch of the run at the allocated peak."""
    worst_possible_batch: Batch | None = None
    """The worst that another order of the data could make; None when the order is fixed."""
    failure: Failure | None = None
    chance_of_failure: float | None = None
    """Of meeting a batch that is too large in the given epochs, when the order is random."""
    leak: Leak | None = None

    max_safe_batch_size: int | None = None
    """A batch size that fits while the next one up does not; 0 if there is none; None if not searched for."""
    max_likely_batch_size: int | None = None
    """Where `doubts` keep every batch size from `fits`: the largest that would fit but for them."""
    safe_length: SafeLength | None = None
    """None when no dim varies."""
    safe_budget: SafeBudget | None = None
    """For a dynamic sampler, which has no `max_safe_batch_size`."""
    smallest_card: SmallestCard | None = None
    """After `fits`, a smaller card that is enough too; otherwise the card among the remedies. None if there is none."""
    remedies: list[Remedy] = field(default_factory=list)
    """Least intrusive first."""

    notes: list[str] = field(default_factory=list)
    """Sentences that explain the figures."""
    assumptions: list[str] = field(default_factory=list)
    """A sentence for each thing estimated, guessed or left out."""
    doubts: list[str] = field(default_factory=list)
    """Those of the assumptions that keep the verdict from being `fits` or `oom`."""
    versions: dict[str, str] = field(default_factory=dict)

    details: Details | None = field(default=None, repr=False, compare=False)
    """What `explain`, the picture and the snapshot need. Only made on request."""
    loop: Loop | None = None
    """None for a `model` config."""
    suggestions: list[str] = field(default_factory=list)
    """What in a script's code holds the memory, and how to change that. Unlike `remedies`, they were not checked."""
    loop_summary: list[str] = field(default_factory=list)
    """The loop in two or three lines: as it was seen in a script, or as it was assumed for a `model` config."""
    command: str | None = None
    """The script's command line. None for a `model` config."""
    guesses: list[Guessed] = field(default_factory=list)
    host_bytes: int | None = None
    """For a script: the least that its tensors take on one machine, over all its ranks."""
    fault: Fault | None = None
    """After `unknown`: `script` if the job would fail on a card too, `oomcheck` if not, None if that cannot be told."""

    @property
    def has_figures(self) -> bool:
        """Whether the job was traced. It may still be `unknown`, for its `doubts`."""
        return self.peak_allocated_bytes is not None

    def __repr__(self) -> str:
        """One line, since a notebook or a failed assertion prints it. `to_dict` has the rest."""
        parts: list[str] = [self.verdict]
        if self.need_bytes and self.capacity_bytes:
            parts.append(f"{format_bytes(self.need_bytes)} of {format_bytes(self.capacity_bytes)}")
        if self.failure and self.failure.step:
            parts.append(f"fails at step {self.failure.step}")
        if self.max_safe_batch_size is not None:
            parts.append(f"safe batch {self.max_safe_batch_size}")
        if not self.has_figures:
            reason = " ".join(self.reason.split())
            parts.append(reason if len(reason) <= _REASON_IN_REPR else f"{reason[: _REASON_IN_REPR - 3]}...")
        return f"<Result {', '.join(parts)}>"

    def to_dict(self, *, details: bool = False, output: bool = False) -> dict[str, Any]:
        """The document that `--format json` prints. `output` keeps what a script printed, as `--verbose` does."""
        plain = asdict(self if details else replace(self, details=None), dict_factory=_with_lists)
        if not details:
            del plain["details"]
        if self.loop and not output:
            plain["loop"]["output"] = []
        return {"schema_version": SCHEMA_VERSION, **plain}

    def exit_code(self, *, strict: bool = False) -> int:
        return {"fits": 0, "tight": int(strict), "oom": 1, "unknown": 3}[self.verdict]

    def raise_for_overflow(self, *, strict: bool = False) -> None:
        """Raises `PredictedOverflow` after `oom` (with `strict`, `tight` too) and `TraceError` after `unknown`."""
        if self.verdict == "unknown":
            raise TraceError(self.reason, self.advice, self.fault)
        if self.exit_code(strict=strict):
            raise PredictedOverflow(self)


def _with_lists(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in pairs}
