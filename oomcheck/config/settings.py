"""The typed settings that a config file describes. After loading, every path in them is absolute."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Dtype = Literal["float32", "float16", "bfloat16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)


class ModelSettings(Section):
    factory: str | None = None
    """`file.py:name` or `package.module:name`: any callable that returns a module."""
    huggingface: str | None = None
    """A hub id or a folder with `config.json`. Weights are never read."""
    args: dict[str, Any] = {}
    """Arguments of the factory, or overrides of the Hugging Face config."""
    task: str | None = None
    """The Hugging Face head, such as `causal-lm`."""
    attention: Literal["sdpa", "eager", "flash_attention_2"] | None = None
    trust_remote_code: bool = False
    """Allow model code from the hub to run."""
    lora: dict[str, Any] | None = None
    """Arguments of peft's `LoraConfig`."""
    quantization: Literal["nf4", "int8"] | None = None
    dtype: Dtype | None = None
    """The weights' dtype, where it is not the one that `training.precision` implies."""
    frozen: bool | list[str] = False
    """True for the whole model, or patterns of the names of parameters that get no gradient."""
    output: int | str | None = None
    """An index or key into what forward returns."""


class TensorSettings(Section):
    shape: list[int | str] | None = None
    """Numbers, dims, or arithmetic on them such as `height // 8`."""
    dtype: Dtype | None = None
    """Defaults to the weights' dtype."""
    mask_of: str | None = None
    """An int64 `[batch, DIM]` mask that is 1 inside each sample."""
    lengths_of: str | None = None
    """The int64 `[batch]` lengths of the samples, on the CPU."""
    padded: bool = True
    """Whether a mask of a fixed dim has any padding."""


class OptimizerSettings(Section):
    name: str = "adamw"
    """A `torch.optim` class in any letter case, `module:name`, `adamw_8bit`, `paged_adamw` or `paged_adamw_8bit`."""
    factory: str | None = None
    """`file.py:function`, called with the model, that returns the optimizer."""
    args: dict[str, Any] = {}


class TrainingSettings(Section):
    precision: Literal["fp32", "bf16-mixed", "fp16-mixed", "bf16", "fp16"] = "fp32"
    gradient_accumulation: int = Field(1, ge=1)
    gradient_checkpointing: bool | list[str] = False
    """True for Hugging Face's switch, or the names of the module classes to recompute."""
    reentrant_checkpointing: bool = False
    clip_grad_norm: float | None = Field(None, gt=0)
    keep_output: Literal["until_loss", "until_step_end", "until_next_forward"] = "until_next_forward"
    """How long the model's output stays referenced."""
    zero_grad: Literal["after_step", "before_forward", "before_backward"] = "after_step"
    set_to_none: bool = True
    ema: bool = False
    """Keep a moving average of the weights on the GPU, updated after each optimizer step."""
    channels_last: bool = False
    cudnn_benchmark: bool = False
    step_function: str | None = None
    """`file.py:function`, called as `function(models, batch)`, that returns the loss."""
    max_steps: int | None = Field(None, ge=1)
    """Stop the run after this many batches."""


class DistributedSettings(Section):
    strategy: Literal["ddp", "fsdp", "zero1", "zero2", "zero3"]
    world_size: int = Field(ge=1)
    wrap: list[str] = []
    """Names of the classes to shard as units."""
    gradient_as_bucket_view: bool = False
    find_unused_parameters: bool = False
    bucket_cap_mb: float | None = Field(None, gt=0)
    reshard_after_forward: bool | None = None
    cpu_offload: bool = False
    param_dtype: Dtype | None = None
    """FSDP's mixed precision: the dtype of gathered parameters."""
    reduce_dtype: Dtype | None = None


class GpuSettings(Section):
    name: str = "auto"
    """A card of the catalogue, or `auto` to ask CUDA."""
    memory: int | None = None
    """Replaces the capacity. In bytes once loaded."""
    overhead: int | None = None
    """Replaces the memory taken outside the allocator. In bytes once loaded."""
    margin: float = 0.05
    """A share of the capacity when below 1, and otherwise bytes."""
    allocator: str = ""
    """The text of `PYTORCH_CUDA_ALLOC_CONF`."""
    memory_fraction: float | None = Field(None, gt=0, le=1)
    """What `torch.cuda.set_per_process_memory_fraction` is given."""
    cudnn_scratch_scale: float = Field(1.0, ge=0)
    """Multiplies the buffers whose size only cuDNN knows."""


class DimSettings(Section):
    column: str | None = None
    scale: float = 1.0
    truncate_to: int | None = None
    stretch: float = 1.0
    add: int = 0
    drop_above: int | None = None
    multiple_of: int = 1


class DataSettings(Section):
    file: str | list[str] | None = None
    sampler: str = "shuffled"
    seed: int = 0
    epochs: int = Field(1, ge=1)
    exact_order: bool = False
    drop_last: bool = False
    budget: float | None = None


class EvaluationSettings(Section):
    batch_size: int | None = Field(None, ge=1)
    """Defaults to the training batch size."""
    dims: dict[str, int | DimSettings] = {}
    """Replace the training dims of the same name."""
    data: DataSettings | None = None
    steps: int = Field(3, ge=1)
    """The number of batches, when there is no `data`."""
    every: int | None = Field(None, ge=1)
    """Evaluate after every so many training steps. The default is after each epoch."""
    no_grad: bool = True
    keep_outputs: bool = False
    """Concatenate the outputs and labels on the GPU for metrics, as the Hugging Face Trainer does."""


class Settings(Section):
    model: ModelSettings
    models: dict[str, ModelSettings] = {}
    """Further models, for `training.step_function`. They are outside LoRA and the optimizer."""
    batch_size: int = Field(1, ge=1)
    """On each GPU, for each forward pass."""
    dims: dict[str, int | DimSettings] = {}
    data: DataSettings | None = None
    inputs: dict[str, TensorSettings] | str | None = None
    """Passed to the model by name; or `file.py:function`, which gets the dims and returns a tree of tensors."""
    targets: dict[str, TensorSettings] = {}
    """Passed to the loss by name."""
    loss: str = "model"
    """`model`, `cross_entropy`, `mse`, `ctc`, `rnnt`, `asg` or `file.py:function`."""
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    training: TrainingSettings = Field(default_factory=TrainingSettings)
    evaluation: EvaluationSettings | None = None
    distributed: DistributedSettings | None = None
    extensions: list[str] = []
    """Python files that declare the memory of native extensions."""
    gpu: GpuSettings = Field(default_factory=GpuSettings)
    trace_timeout: float = Field(240, gt=0)
    """Seconds that one trace may take before the verdict is `unknown`."""
