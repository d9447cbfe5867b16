"""Tells you before launch whether a PyTorch training job will run out of GPU memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oomcheck.api import check, sweep
    from oomcheck.errors import InputError, OomcheckError, TraceError
    from oomcheck.integrations.extensions import extension
    from oomcheck.result import PredictedOverflow, Result

__version__ = "0.1.0"
__all__ = ["InputError", "OomcheckError", "PredictedOverflow", "Result", "TraceError", "check", "extension", "sweep"]

_HOMES = {
    "InputError": "errors",
    "OomcheckError": "errors",
    "PredictedOverflow": "result",
    "Result": "result",
    "TraceError": "errors",
    "check": "api",
    "extension": "integrations.extensions",
    "sweep": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'oomcheck' has no attribute {name!r}")
    return getattr(import_module(f"oomcheck.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
