"""Builds a model, and applies the techniques that the config asks for, in a visible order."""

import contextlib
import functools
import inspect
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from oomcheck.config.arguments import built_arguments
from oomcheck.config.references import resolve
from oomcheck.config.settings import ModelSettings, Settings, TrainingSettings
from oomcheck.errors import InputError
from oomcheck.integrations.bitsandbytes import layers as bitsandbytes
from oomcheck.integrations.bitsandbytes import real as real_bitsandbytes
from oomcheck.integrations.transformers.loading import remote_code
from oomcheck.model_script import chunked_loss, huggingface
from oomcheck.model_script.libraries import BITSANDBYTES, DEEPSPEED
from oomcheck.suggest import suggest

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
_COMPILERS: "WeakKeyDictionary[nn.Module, Any]" = WeakKeyDictionary()


def weights_dtype(spec: ModelSettings, training: TrainingSettings) -> torch.dtype:
    return getattr(torch, spec.dtype) if spec.dtype else HALF.get(training.precision, torch.float32)


def _construct(spec: ModelSettings, training: TrainingSettings, key: str) -> nn.Module:
    dtype = weights_dtype(spec, training)
    with remote_code(spec.trust_remote_code):
        if spec.factory is None:
            return huggingface.build(spec, dtype, key)
        factory = resolve(spec.factory, f"{key}.factory")
        model = factory(**built_arguments(spec.args, factory, f"{key}.args"))
    if not isinstance(model, nn.Module):
        problem = f"it returned a {type(model).__name__}"
        raise InputError(problem, "Make it return a torch.nn.Module.", key=f"{key}.factory")
    if isinstance(model, torch._dynamo.OptimizedModule):  # it is compiled again last, so that names keep their meaning
        _COMPILERS[model._orig_mod], model = model.dynamo_ctx, model._orig_mod
    if spec.attention:
        huggingface.set_attention(model, spec.attention, key)
    # A factory that chose half precision itself keeps it, unless the config names a dtype.
    return model if dtype == torch.float32 and not spec.dtype else nn.Module.to(model, dtype)


def _freeze(model: nn.Module, patterns: bool | Sequence[str], key: str) -> None:
    parameters = dict(model.named_parameters())
    for pattern in ["*"] if patterns is True else patterns or ():
        names = [name for name in parameters if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not names and patterns is not True:
            remedy = suggest(pattern, {name.split(".")[0] for name in parameters}, "top-level names")
            raise InputError(f"no parameter's name matches {pattern!r}", remedy, key=f"{key}.frozen")
        for name in names:
            parameters[name].requires_grad_(False)


def modules_of_classes(model: nn.Module, names: Sequence[str], key: str) -> list[nn.Module]:
    present = {type(module).__name__ for module in model.modules()}
    for name in names:
        if name not in present:
            raise InputError(f"the model has no module of the class {name}", suggest(name, present, "classes"), key=key)
    return [module for module in model.modules() if type(module).__name__ in names]


def _recomputed(forward: Any, reentrant: bool, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=reentrant)


def _checkpoint(model: Any, training: TrainingSettings) -> None:
    wanted, reentrant, key = (
        training.gradient_checkpointing,
        training.reentrant_checkpointing,
        "training.gradient_checkpointing",
    )
    if isinstance(wanted, list):
        for module in modules_of_classes(model, wanted, key):
            module.forward = functools.partial(_recomputed, module.forward, reentrant)
    elif wanted and getattr(model, "supports_gradient_checkpointing", False):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    elif wanted and getattr(model, "_supports_gradient_checkpointing", False):
        model.enable_gradient_checkpointing()
    elif wanted and hasattr(model, "set_grad_checkpointing"):
        model.set_grad_checkpointing(True)
    elif wanted:
        remedy = "List the classes of the modules to recompute, as in `gradient_checkpointing: [Block]`."
        raise InputError("this model has no switch for checkpointing", remedy, key=key)


def _add_lora(model: nn.Module, arguments: dict[str, Any]) -> nn.Module:
    peft = huggingface.require("peft", "model.lora")
    try:
        return peft.get_peft_model(model, peft.LoraConfig(**arguments))
    except (TypeError, ValueError) as error:
        raise InputError(str(error).strip(), "Give the arguments of peft's LoraConfig.", key="model.lora") from None


def _load_with_bitsandbytes(model: Any, spec: ModelSettings, training: TrainingSettings) -> None:
    """Has transformers' own quantiser swap the layers, before peft wraps them. Other models are left to `quantize`."""
    all_frozen = spec.lora is not None or spec.frozen is True
    if not (spec.quantization and all_frozen and hasattr(type(model), "from_pretrained")):
        return
    dtype = HALF.get(training.precision[:4], weights_dtype(spec, training))
    flag = "load_in_4bit" if spec.quantization == "nf4" else "load_in_8bit"
    with bitsandbytes.stored_in_half(model.parameters()):
        real_bitsandbytes.load_quantised(
            model, {flag: True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
        )
    model.config._is_quantized = True


def build_main(settings: Settings, libraries: Collection[str], *, sharded: bool) -> nn.Module:
    """Builds the main model.

    A model that will be sharded stays on the meta device, as one that is too large for a card must. One that will be
    quantised stays on the CPU.
    """
    spec, training = settings.model, settings.training
    if spec.lora is not None:
        huggingface.require("peft", "model.lora")  # it makes tensors as it is imported, which must not be meta ones
    # FSDP1 makes each unit anew from the meta device, which would undo ties between weights.
    # DeepSpeed partitions a model that it is handed, one weight at a time.
    from_cpu = DEEPSPEED in libraries or (settings.distributed is not None and settings.distributed.strategy == "fsdp1")
    with torch.device("meta") if sharded and not from_cpu else contextlib.nullcontext():
        model = _construct(spec, training, "model")
        if training.channels_last:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if not sharded and not spec.quantization:
            nn.Module.cuda(model)
        if BITSANDBYTES in libraries and not sharded:
            _load_with_bitsandbytes(model, spec, training)
        _freeze(model, spec.frozen, "model")
        _checkpoint(model, training)
        if training.loss_chunks:
            chunked_loss.apply(model, training.loss_chunks)
        if spec.lora is not None:
            model = _add_lora(model, spec.lora)
    return model.train()


def compiled(model: nn.Module, arguments: bool | dict[str, Any]) -> Any:
    """The model, compiled as the config asks, or else as its factory had it."""
    if arguments is False:
        return next((again(model) for part, again in _COMPILERS.items() if part in model.modules()), model)
    arguments = arguments if isinstance(arguments, dict) else {}
    try:
        inspect.signature(torch.compile).bind(model, **arguments)
        return torch.compile(model, **arguments)
    except (TypeError, RuntimeError) as error:
        problem = str(error).strip().splitlines()[0][:200]
        raise InputError(problem, "Give the arguments of `torch.compile`.", key="training.compile") from None


def build_other(name: str, settings: Settings, libraries: Collection[str]) -> nn.Module:
    """Builds one of the config's further `models`, on the card unless it will be quantised."""
    spec, key = settings.models[name], f"models.{name}"
    if spec.lora is not None:
        raise InputError("only the main model takes LoRA", "Move it to `model.lora`.", key=f"{key}.lora")
    model = _construct(spec, settings.training, key)
    if not spec.quantization:
        nn.Module.cuda(model)
    elif BITSANDBYTES in libraries:
        _load_with_bitsandbytes(model, spec, settings.training)
    _freeze(model, spec.frozen, key)
    return model.train(spec.frozen is not True)


def quantize(model: nn.Module, spec: ModelSettings, training: TrainingSettings, key: str) -> None:
    """Quantises the frozen linear layers, if the config asks for it, and then moves the rest to the GPU."""
    if not spec.quantization:
        return
    if getattr(model, "hf_quantizer", None):  # bitsandbytes itself has done it, and LoRA's weights are left
        nn.Module.cuda(model)
        return
    layers = [layer for layer in bitsandbytes.eligible_layers(model) if not layer.weight.requires_grad]
    if not layers:
        remedy = "Quantised weights cannot be trained. Set `model.lora`, or `frozen`."
        raise InputError("the model has no frozen linear layer to quantise", remedy, key=f"{key}.quantization")
    sharded = layers[0].weight.is_meta
    dtype = HALF.get(training.precision[:4], weights_dtype(spec, training))
    if sharded or not any(hasattr(type(part), "from_pretrained") for part in model.modules()):
        bitsandbytes.quantize(layers, spec.quantization, dtype)
    else:
        bitsandbytes.load_and_prepare(model, layers, spec.quantization, dtype)
    module: Any
    for module in model.modules():
        # peft's layers for bitsandbytes leave this cast to autocast.
        if training.precision.endswith("-mixed") and hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False
        if hasattr(type(module), "set_attn_implementation"):
            module.config._is_quantized = True
    if not sharded:
        nn.Module.cuda(model)
