"""The typed settings that a config file describes. After loading, every path is absolute and every size is in bytes.

The docstring of each key is its row in docs/config.md, which `make manual` writes.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from oomcheck.command import Command, parse_command
from oomcheck.config.limits import MAX_BATCH_SIZE, MAX_EPOCHS, MAX_LENGTH, MAX_ROWS, MAX_WORLD_SIZE

LOSSES = ("model", "cross_entropy", "mse", "ctc", "rnnt", "asg")
DYNAMIC_SAMPLERS = ("dynamic", "dynamic_sorted")
SAMPLERS = ("sequential", "sorted", "shuffled", "sortagrad", "group_by_length", *DYNAMIC_SAMPLERS)

Format = Literal[
    "csv", "tsv", "json", "jsonl", "lines", "npy", "nemo", "lhotse", "kaldi", "fairseq", "espnet", "commonvoice",
    "speechbrain", "deepspeech", "audio", "parquet", "arrow", "coco", "images",
]  # fmt: skip
Dtype = Literal["float32", "float16", "bfloat16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


class ModelSettings(Section):
    factory: str | None = None
    """`file.py:name` or `package.module:name`: any callable that returns a module."""
    huggingface: str | None = None
    """A hub id or a folder with `config.json`. Weights are never read."""
    args: dict[str, Any] = {}
    """Arguments of the factory, or overrides of the Hugging Face config. For a factory, `config: {_CLASS_: GPTConfig,
    n_layer: 24}` builds that class of its module, or a `package.module:Name`, from the other keys."""
    task: str | None = None
    """The Hugging Face head, such as `base`, `causal-lm`, `masked-lm`, `seq2seq-lm`, `sequence-classification`, `ctc`
    or `speech-seq2seq`."""
    attention: Literal["sdpa", "eager", "flash_attention_2"] | None = None
    """`sdpa`, `eager` or `flash_attention_2`."""
    trust_remote_code: bool = False
    """Allow model code from the hub to run."""
    lora: dict[str, Any] | None = None
    """Arguments of peft's `LoraConfig`."""
    quantization: Literal["nf4", "int8"] | None = None
    """`nf4` or `int8`."""
    dtype: Dtype | None = None
    """The weights' dtype, where it is not the one that `training.precision` implies."""
    frozen: bool | list[str] = False
    """True for the whole model, or patterns of the names of parameters that get no gradient."""
    output: int | str | None = None
    """An index or key into what forward returns. A dict of losses is summed."""


class TensorSettings(Section):
    shape: list[int | str] | None = None
    """Numbers, `batch`, dims, or arithmetic on them with `+ - * // %`, such as `height // 8`."""
    dtype: Dtype | None = None
    """A torch dtype such as `int64`, or `fp32`, `fp16`, `bf16` or `long`. The default is the weights'."""
    mask_of: str | None = None
    """A dim. Gives an int64 `[batch, DIM]` mask that is 1 inside each sample."""
    lengths_of: str | None = None
    """A dim. Gives the int64 `[batch]` lengths of the samples, on the CPU."""
    padded: bool = True
    """Whether a mask of a fixed dim has any padding, which can change the attention kernel."""
    max: int | None = Field(default=None, ge=0, le=MAX_LENGTH)
    """The highest value of an integer tensor from which the model takes a size, such as a count of boxes."""


class OptimizerSettings(Section):
    name: str = "adamw"
    """A `torch.optim` class in any letter case, `module:name`, `adamw_8bit`, `paged_adamw`, `paged_adamw_8bit`, or
    the Hugging Face Trainer's name for one of these, such as `adamw_torch_fused`."""
    factory: str | None = None
    """Called as `function(model, **args)`. It returns the optimizer, or a list of them."""
    args: dict[str, Any] = {}
    """The optimizer's arguments."""


class TrainingSettings(Section):
    precision: Literal["fp32", "bf16-mixed", "fp16-mixed", "bf16", "fp16"] = "fp32"
    """`bf16-mixed` and `fp16-mixed` use autocast, as the Trainer's `bf16=True` and `fp16=True` do. `bf16` and `fp16`
    cast the weights themselves, which needs far less. Lightning's names work too."""
    gradient_accumulation: int = Field(default=1, ge=1)
    """Batches in an optimizer update."""
    gradient_checkpointing: bool | list[str] = False
    """True for the switch of transformers, diffusers or timm, or the names of the module classes to recompute."""
    reentrant_checkpointing: bool = False
    """Checkpoint with `use_reentrant=True`."""
    clip_grad_norm: float | None = Field(default=None, gt=0)
    """The norm to clip gradients to."""
    keep_output: Literal["until_loss", "until_step_end", "until_next_forward"] = "until_next_forward"
    """How long the model's output stays referenced. The default is what a plain loop does, `until_loss` is the
    Trainer's way, and `until_step_end` lies between."""
    zero_grad: Literal["after_step", "before_forward", "before_backward"] = "after_step"
    """Or `before_forward`, or `before_backward`."""
    set_to_none: bool = True
    """Whether `zero_grad` frees the gradients."""
    ema: bool = False
    """Keep a moving average of the weights on the GPU."""
    compile: bool | dict[str, Any] = False
    """True, or the arguments of `torch.compile`. The model is compiled whole, after it is wrapped or sharded."""
    loss_chunks: int | None = Field(default=None, ge=2, le=256)
    """A Hugging Face causal language model computes its logits and loss in so many chunks of tokens."""
    channels_last: bool = False
    """The memory format of the model and its images."""
    cudnn_benchmark: bool = False
    """As `torch.backends.cudnn.benchmark`."""
    step_function: str | None = None
    """Called as `function(models, batch)`, and returns the loss. `models["model"]` is the main one, and `batch` holds
    the inputs and targets."""
    padded: bool | None = None
    """Whether batches of a fixed dim hold padding, when `inputs` is left out. If unset, the worse of the two counts."""
    max_steps: int | None = Field(default=None, ge=1)
    """Stop the run after this many batches."""


class DistributedSettings(Section):
    strategy: Literal["ddp", "fsdp", "fsdp1", "zero1", "zero2", "zero3"]
    """`ddp`, `fsdp` (`fully_shard`), `fsdp1` (`FullyShardedDataParallel`), `zero1`, `zero2` or `zero3`."""
    world_size: int = Field(ge=1, le=MAX_WORLD_SIZE)
    """All the cards."""
    tensor_parallel: int = Field(default=1, ge=1, le=MAX_WORLD_SIZE)
    """Under `fsdp`: the ranks that share a layer, and so a batch."""
    tensor_parallel_plan: dict[str, str] = {}
    """For patterns of module names: `colwise`, `rowwise`, `colwise_gather_output` or `rowwise_split_input`. A Hugging
    Face model brings its own."""
    sequence_parallel: bool = False
    """Whether those ranks also split the tokens between the layers that they share."""
    wrap: list[str] = []
    """Names of the classes to shard as units."""
    wrap_min_parameters: int | None = Field(default=None, ge=1)
    """FSDP1: in place of `wrap`, make a unit of each module with so many parameters."""
    sharding: Literal["full_shard", "shard_grad_op", "no_shard"] = "full_shard"
    """FSDP1: or `shard_grad_op`, or `no_shard`."""
    replicas: int = Field(default=1, ge=1, le=MAX_WORLD_SIZE)
    """Hybrid sharding: the groups of cards that each shard a whole copy, such as one for each machine."""
    use_orig_params: bool = True
    """As in FSDP1."""
    gradient_as_bucket_view: bool = False
    """As in DDP."""
    find_unused_parameters: bool = False
    """As in DDP."""
    bucket_cap_mb: float | None = Field(default=None, gt=0)
    """As in DDP."""
    reshard_after_forward: bool | None = None
    """As in FSDP."""
    cpu_offload: bool = False
    """Keep the shards, or ZeRO's masters and optimizer, on the CPU."""
    param_dtype: Dtype | None = None
    """FSDP's mixed precision: the dtype of gathered parameters."""
    reduce_dtype: Dtype | None = None
    """The same for gradients."""
    deepspeed: str | None = None
    """A DeepSpeed JSON file. It gives the strategy, ZeRO's keys, the batch size, the accumulation and the precision
    where the config does not. An `auto` there leaves the value to the config."""
    offload_parameters: bool = True
    """ZeRO 3: whether `cpu_offload` moves the weights' partitions too."""
    reduce_bucket_size: Annotated[float, Field(ge=1, le=1e12)] | Literal["auto"] = 5e8
    """ZeRO: the elements in a bucket of gradients. `auto` is the Trainer's choice, the hidden size squared."""
    overlap_comm: bool = False
    """ZeRO 1 and 2: keep two buckets."""
    max_live_parameters: float = Field(default=1e9, ge=0)
    """ZeRO 3: the larger of `stage3_max_live_parameters` and `stage3_max_reuse_distance`."""

    @property
    def data_shards(self) -> int:
        return self.world_size // self.tensor_parallel


class GpuSettings(Section):
    name: str = "auto"
    """A card of `oomcheck gpus`, as `h100` or `8xh100`, or `auto` to ask CUDA. With the next three keys, any name."""
    memory: int | None = Field(default=None, gt=0)
    """Replaces the capacity."""
    capability: str | None = None
    """Replaces the compute capability, such as 8.9."""
    multiprocessors: int | None = Field(default=None, ge=1, le=10_000)
    """Replaces the number of streaming multiprocessors."""
    overhead: int | None = None
    """Replaces the memory taken by the context, NCCL and a display."""
    display: bool | None = None
    """Whether to keep room for a display. The default is true for a named GeForce or laptop card with no `overhead`."""
    count: int | None = Field(default=None, ge=1, le=MAX_WORLD_SIZE)
    """The cards that a command sees. The default is its launcher's number, or 1."""
    margin: float = 0.05
    """What must stay free for `fits`: a share of the capacity (`0.05`, `5%`) or a size."""
    allocator: str = ""
    """The text of `PYTORCH_CUDA_ALLOC_CONF`. If unset, that variable or `PYTORCH_ALLOC_CONF` of the environment."""
    memory_fraction: float | None = Field(default=None, gt=0, le=1)
    """What `torch.cuda.set_per_process_memory_fraction` is given."""
    cudnn_scratch_scale: float = Field(default=1.0, ge=0)
    """Multiplies the buffers whose size only cuDNN knows. 0 leaves them out."""

    @property
    def describes_card(self) -> bool:
        """Whether the card is given wholly here, and needs neither the catalogue nor CUDA."""
        return None not in (self.memory, self.capability, self.multiprocessors)


class HostSettings(Section):
    memory: int | None = Field(default=None, gt=0)
    """The main memory of one machine. The default is what `#SBATCH` lines ask for, or with `gpu: auto` this
    machine's."""


class DimSettings(Section):
    column: str | list[str] | None = None
    """The column that holds the lengths, or several whose lengths are added. Case and punctuation do not matter, and
    `a.b` or `a.0` reaches into JSON. Speech formats offer `duration`, in seconds."""
    longest_of: list[str] = []
    """Columns of which only the longest counts, added to `column`: the two answers of a preference pair."""
    file: str | list[str] | None = None
    """Another file that holds the column. Rows are matched by id, or by place if a file has no ids."""
    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    """As under `data`, for the dim's own `file`."""
    header: bool | None = None
    """The same."""
    quoting: bool | None = None
    """The same."""
    measure: Literal["characters", "words", "tokens", "items"] | None = None
    """`characters`, `words` or `tokens` for text. A list of numbers is measured in `items` by default."""
    tokenizer: str | None = None
    """A hub id, a folder or a `tokenizer.json`. Its special tokens and chat template count, and its own length limit
    does not."""
    min: float | None = Field(default=None, gt=0)
    """With `median` and `max`, instead of a column: lengths are made up on a log-normal curve."""
    median: float | None = Field(default=None, gt=0)
    """See `min`."""
    max: float | None = Field(default=None, gt=0)
    """See `min`."""
    scale: float = Field(default=1.0, gt=0)
    """Multiplies each value, which is then rounded up. This and the keys below apply in their order."""
    add: int = Field(default=0, ge=-MAX_LENGTH, le=MAX_LENGTH)
    """Added after scaling: special tokens, or a prompt."""
    drop_above: int | None = Field(default=None, ge=1, le=MAX_LENGTH)
    """Leave out longer samples."""
    stretch: float = Field(default=1.0, ge=1)
    """The most that augmentation lengthens a sample. Every sample is taken to be stretched so far."""
    truncate_to: int | None = Field(default=None, ge=1, le=MAX_LENGTH)
    """Cut longer samples to this length."""
    multiple_of: int = Field(default=1, ge=1, le=MAX_LENGTH)
    """Pad each batch up to a multiple of this."""

    @property
    def columns(self) -> list[str]:
        """Every column that the dim reads: those of `column`, and then those of `longest_of`."""
        return [*([self.column] if isinstance(self.column, str) else self.column or []), *self.longest_of]


class DataSettings(Section):
    file: str | list[str] | None = None
    """A length file, a folder, a glob, a shard range such as `part{0..127}.json`, or a list of them."""
    format: Format | None = None
    """Overrides the format that the file's name and content suggest."""
    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    """The character between cells, or `tab` or `space`, where it is not found by itself."""
    header: bool | None = None
    """Whether the first row of `file` names its columns, where that cannot be told."""
    quoting: bool | None = None
    """True if quotes in `file` enclose cells, as in CSV, and false if they are part of the text."""
    count: int | None = Field(default=None, ge=1, le=MAX_ROWS)
    """The number of samples, when there is no file."""
    id_column: str | None = None
    """The column that names each sample, where it is not found by itself."""
    sample_rate: float | None = Field(default=None, gt=0)
    """Gives `duration` to a file that counts audio samples, as fairseq's and ESPnet's do."""
    sampler: str = "shuffled"
    """`sequential`, `sorted`, `shuffled`, `sortagrad`, `group_by_length`, `dynamic`, `dynamic_sorted`, or
    `file.py:function`."""
    sampler_args: dict[str, Any] = {}
    """Further arguments of your own sampler."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Epoch e, counted from 0, is shuffled with `seed + e`."""
    epochs: int = Field(default=1, ge=1, le=MAX_EPOCHS)
    """The passes over the data."""
    exact_order: bool = False
    """The real loader gives exactly this order, so other orders need no check."""
    drop_last: bool = False
    """Leave out incomplete batches, except under `dynamic_sorted` or your own sampler."""
    group_size: int | None = Field(default=None, ge=1, le=MAX_ROWS)
    """For `group_by_length`: the batches that are sorted together. The default is the Hugging Face Trainer's."""
    budget: float | None = Field(default=None, gt=0)
    """For the dynamic samplers, in place of `batch_size`: the limit on samples x longest, in the first column's own
    unit."""
    buckets: int | None = Field(default=None, ge=1, le=10_000)
    """For `dynamic`: the number of buckets, each with an equal share of the total length."""
    bucket_edges: list[float] | None = None
    """For `dynamic`: the longest that each bucket but the last may hold, in the unit of `budget`."""
    max_batch_size: int | None = Field(default=None, ge=1, le=MAX_BATCH_SIZE)
    """For the dynamic samplers: the most samples in a batch."""
    quadratic_length: float | None = Field(default=None, gt=0)
    """Lhotse's `quadratic_duration`: a length d costs d + d^2 / this."""


class EvaluationSettings(Section):
    batch_size: int | None = Field(default=None, ge=1, le=MAX_BATCH_SIZE)
    """Defaults to the training batch size."""
    dims: dict[str, int | DimSettings] = {}
    """Replace the training dims of the same name."""
    data: DataSettings | None = None
    """The evaluation's own samples, with the keys of `data`."""
    steps: int = Field(default=3, ge=1)
    """The number of batches, when there is no `data`."""
    every: int | None = Field(default=None, ge=1)
    """Evaluate after every so many training steps. The default is after each epoch."""
    no_grad: bool = True
    """False if your loop forgets `torch.no_grad()`."""
    keep_outputs: bool = False
    """Concatenate the outputs and labels on the GPU for metrics, as the Hugging Face Trainer does."""
    generate: dict[str, Any] | None = None
    """The arguments of the model's `generate`, such as `{max_new_tokens: 256, num_beams: 4}`. It runs on each batch, as
    in `Seq2SeqTrainer`."""


class Settings(Section):
    command: str | list[str] | None = None
    """The command that trains, as text or a list. `{batch_size}` in it stands for `batch_size`."""
    folder: str | None = None
    """The command's working folder. The default is the config's."""
    patch: str | None = None
    """A unified diff that the command's files are taken to have. The files themselves stay as they are."""
    allow_network: bool = False
    """Let the command use the network. Without it, only files of the model hub are fetched, and never weights."""
    unguarded: bool = False
    """Run the command even where the system cannot keep it from changing files."""
    rehearse: Annotated[int, Field(ge=1)] | Literal["all"] | None = None
    """The steps that run before any is jumped over: 5,000 of a script or 256 of a config that changes as it runs, and
    fewer if they are costly. `all` never jumps, and runs every round of a loop over time."""
    hollow_calls: bool = True
    """With false, every step that runs is traced in full. It is slow, and serves to check oomcheck itself."""
    survey_timeout: float = Field(default=60, gt=0)
    """Seconds that reading one of the command's loaders for its shapes may take."""
    model: ModelSettings = Field(default_factory=ModelSettings)
    """In place of `command`: the model that oomcheck's own loop trains."""
    models: dict[str, ModelSettings] = {}
    """Further models by name, for `training.step_function`. They are outside LoRA, the optimizer and sharding."""
    batch_size: int = Field(default=1, ge=1, le=MAX_BATCH_SIZE)
    """On each GPU, for each forward pass."""
    dims: dict[str, int | DimSettings] = {}
    """Named sizes. Each is a number, or a mapping that gives each sample a length."""
    data: DataSettings | None = None
    """The samples and their order. Without it, a `model` runs three updates at the given dims."""
    inputs: dict[str, TensorSettings] | str | None = None
    """Tensors that are passed to the model by name. Or a function of `batch` and the dims that it names, whose dict is
    passed by name and whose tuple by position."""
    targets: dict[str, TensorSettings] = {}
    """Tensors that are passed to the loss by name."""
    loss: str = "model"
    """`model` (the output's `.loss`, or the output), `cross_entropy` (classes last), `mse`, `ctc` (`[batch, time,
    classes]`), `rnnt` or `asg`, which need `targets.labels`. Or a function, called as `function(output, **targets)`."""
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    """`optimizer: sgd` is short for `optimizer: {name: sgd}`."""
    training: TrainingSettings = Field(default_factory=TrainingSettings)
    """How a step runs."""
    evaluation: EvaluationSettings | None = None
    """Evaluation between training steps."""
    distributed: DistributedSettings | None = None
    """Several GPUs."""
    extensions: list[str] = []
    """Python files that declare the memory of native extensions."""
    bounds: dict[str, int | str] = {}
    """For a line that takes a size from values, the most that it can be, as in `{"net.py:12": 100 * batch}`. It serves
    `.item()`, a boolean index, `nonzero`, `unique`, NMS, and the rounds of a loop that ends on a value."""
    gpu: GpuSettings = Field(default_factory=GpuSettings)
    """`gpu: h100` is short for `gpu: {name: h100}`."""
    host: HostSettings = Field(default_factory=HostSettings)
    """The machine around the cards."""
    compile_any_size: bool = False
    """Trace compiled code with a dynamic batch dimension, so that one trace serves every size. Searches do so."""
    least_sizes: bool = False
    """Take the low end of each size that is known only by its bounds. A check does so to see if an overflow is sure."""
    allow_doubts: bool = False
    """Pass a job that could not be seen through as `tight`, in place of `unknown`."""
    trace_timeout: float = Field(default=240, gt=0)
    """Seconds that one trace may take before the verdict is `unknown`. A script's steps may take four times as long,
    and neither surveys nor compiling count."""
    advice_timeout: float = Field(default=300, gt=0)
    """Seconds that each search may take, and the same again for the remedies, where the job is rehearsed."""

    @property
    def given_batch_size(self) -> int | None:
        return self.batch_size if "batch_size" in self.model_fields_set else None

    def parsed_command(self) -> Command:
        assert self.command is not None and self.folder
        return parse_command(self.command, self.folder, batch_size=self.given_batch_size)

    @property
    def command_takes_batch_size(self) -> bool:
        return "{batch_size}" in str(self.command)
