"""cloudpickle and dill, which write a function's bytecode, for another process or for a cache's key.

Rewritten code could not run there, and would not have the key that the real run gave it.
"""

from types import CodeType
from typing import Any

from oomcheck.patching import require, when_imported, wrap_on_import
from oomcheck.tracing.instrument import as_written

_CLOUDPICKLES = ("cloudpickle", "joblib.externals.cloudpickle", "ray.cloudpickle")


def _in_cloudpickle(module: Any) -> None:
    table = require(module, "CloudPickler.dispatch_table")
    reduce = table[CodeType]
    table[CodeType] = lambda code: reduce(as_written(code))


def _save(original: Any, pickler: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    return original(pickler, as_written(value) if type(value) is CodeType else value, *args, **kwargs)


def install() -> None:
    for name in _CLOUDPICKLES:
        when_imported(name, _in_cloudpickle)
    wrap_on_import("dill", "Pickler.save", _save)
