"""Numba, which compiles a function's bytecode, and would refuse the calls that rewriting puts there."""

from oomcheck.patching import wrap_on_import
from oomcheck.tracing import instrument


def install() -> None:
    wrap_on_import("numba.core.bytecode", "get_code_object", lambda get, function: instrument.as_written(get(function)))
