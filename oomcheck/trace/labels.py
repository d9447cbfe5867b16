"""What an allocation is for, and in which part of a step it is made. The values are those of the JSON report."""

from enum import Enum


class Label(str, Enum):
    """An enum that prints as its value, as `enum.StrEnum` does from Python 3.11 on."""

    def __str__(self) -> str:
        return str.__str__(self)


GRADIENT_OF = "gradient of "
"""How the label of a weight's `.grad` starts."""
GATHER = "gather of the replicas' outputs"
"""The operator by which `DataParallel` joins them on its first card."""


class Phase(Label):
    SETUP = "setup"
    INPUTS = "inputs"
    FORWARD = "forward"
    LOSS = "loss"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    EVALUATION = "evaluation"
    SAVE = "save"
    LOAD = "load"


OUTSIDE_STEPS = (Phase.SAVE, Phase.LOAD)
"""These may come anywhere in a step, and are no part of its work."""


class Category(Label):
    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    ACTIVATIONS = "activations"
    KV_CACHE = "kv_cache"
    LOSS = "loss"
    WORKSPACE = "workspace"
    INPUTS = "inputs"
    OTHER = "other"
