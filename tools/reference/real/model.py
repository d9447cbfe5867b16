"""Builds the model and its optimizer, and puts them on the GPU."""

import functools
from fnmatch import fnmatchcase

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tools.mockcuda.weightless import Weightless
from tools.reference.real.case import Case
from tools.reference.real.tensors import weights_dtype

TASKS = {
    "base": "AutoModel",
    "causal-lm": "AutoModelForCausalLM",
    "masked-lm": "AutoModelForMaskedLM",
    "seq2seq-lm": "AutoModelForSeq2SeqLM",
    "sequence-classification": "AutoModelForSequenceClassification",
    "image-classification": "AutoModelForImageClassification",
    "ctc": "AutoModelForCTC",
    "speech-seq2seq": "AutoModelForSpeechSeq2Seq",
}


def build_model(case: Case) -> nn.Module:
    """On the GPU, except under FSDP, where it stays on the meta device until it is sharded."""
    if case.section("distributed").get("strategy") == "fsdp":
        with torch.device("meta"):
            return adapt(case, construct(case))
    with Weightless():
        model = construct(case)
    return adapt(case, model.cuda())


def construct(case: Case) -> nn.Module:
    spec = case.config["model"]
    if "factory" in spec:
        model = case.resolve(spec["factory"])(**spec.get("args", {})).to(weights_dtype(case))
    else:
        model = from_huggingface(case)
    return model.to(memory_format=torch.channels_last) if case.section("training").get("channels_last") else model


def from_huggingface(case: Case) -> nn.Module:
    import transformers
    from transformers.initialization import no_init_weights

    spec = case.config["model"]
    local = case.folder / spec["huggingface"]
    settings = transformers.AutoConfig.from_pretrained(local if local.is_dir() else spec["huggingface"])
    settings.update({"use_cache": False, **spec.get("args", {})})
    with no_init_weights():
        auto = getattr(transformers, TASKS[spec["task"]])
        model = auto.from_config(settings, dtype=weights_dtype(case), attn_implementation=spec.get("attention"))
    model.tie_weights()
    return model


def adapt(case: Case, model: nn.Module) -> nn.Module:
    spec, training = case.config["model"], case.section("training")
    frozen = spec.get("frozen", False)
    for name, parameter in model.named_parameters():
        if frozen is True or any(fnmatchcase(name, pattern) for pattern in frozen or ()):
            parameter.requires_grad_(False)
    recomputed, reentrant = training.get("gradient_checkpointing"), training.get("reentrant_checkpointing", False)
    if recomputed is True:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    elif recomputed:
        for module in model.modules():
            if type(module).__name__ in recomputed:
                recompute(module, reentrant)
    if "lora" in spec:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(**spec["lora"]))
    return model.train()


def recompute(module: nn.Module, reentrant: bool) -> None:
    forward = module.forward

    def checkpointed(*args: object, **kwargs: object) -> object:
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=reentrant)

    module.forward = checkpointed


def make_optimizer(case: Case, model: nn.Module) -> torch.optim.Optimizer:
    name = case.section("optimizer").get("name", "adamw").lower()
    kind = next(kind for key, kind in vars(torch.optim).items() if key.lower() == name and isinstance(kind, type))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return kind(trainable, **case.section("optimizer").get("args", {}))
