"""The values of the Hugging Face Trainer's `optim`, as our optimizers. They follow its `trainer_optimizer.py`."""

import re
from typing import Any

from oomcheck.config.settings import OptimizerSettings
from oomcheck.errors import InputError

TRAINER_OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "adamw_torch": ("adamw", {}),
    "adamw_torch_fused": ("adamw", {"fused": True}),
    "adamw_hf": ("adamw", {"foreach": False}),  # transformers 4's own AdamW updated one tensor at a time
    "adamw_bnb_8bit": ("adamw_8bit", {}),
    "paged_adamw_32bit": ("paged_adamw", {}),
}
# These keep a state of their own, so taking one for AdamW could understate it.
_OF_OTHER_LIBRARIES = {
    r"(paged_)?(lion|ademamix)_(8|32)bit|paged_ademamix|ademamix|rmsprop_bnb(_(8|32)bit)?": "bitsandbytes",
    r"adamw_torch_[48]bit": "torchao",
    r"adamw_torch_xla": "torch_xla",
    r"adamw_torch_npu_fused": "torch_npu",
    r"adamw_apex_fused": "apex",
    r"adamw_anyprecision": "torchdistx",
    r"galore_(adamw|adamw_8bit|adafactor)(_layerwise)?": "galore_torch",
    r"apollo_adamw(_layerwise)?": "apollo_torch",
    r"(ada)?lomo": "lomo_optim",
    r"grokadamw": "grokadamw",
    r"schedule_free_(adamw|radam|sgd)": "schedulefree",
    r"stable_adamw": "optimi",
}


def from_trainer_name(optimizer: OptimizerSettings) -> OptimizerSettings:
    """The same optimizer under our name, with the arguments that the Trainer's name implies."""
    name = optimizer.name.lower().replace("-", "_")
    if optimizer.factory is not None:
        return optimizer
    if name in TRAINER_OPTIMIZERS:
        ours, implied = TRAINER_OPTIMIZERS[name]
        return optimizer.model_copy(update={"name": ours, "args": {**implied, **optimizer.args}})
    for pattern, library in _OF_OTHER_LIBRARIES.items():
        if re.fullmatch(pattern, name):
            remedy = "Check your training script itself, or build the optimizer in `optimizer.factory`."
            problem = f"the Trainer builds {name} with {library}, and there is no rule for its memory"
            raise InputError(problem, remedy, key="optimizer.name")
    return optimizer
