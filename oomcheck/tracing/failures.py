"""Says why a job could not be traced, and the way out."""

import re

from oomcheck.errors import TraceError
from oomcheck.meta.call_sites import failing_line
from oomcheck.tracing.dispatch.default_rule import UntraceableOperator

_NATIVE = re.compile(r"cuda|\bmeta\b|pointer|triton|nvcc|\.so\b", re.IGNORECASE)
_COMPILED_NAME = re.compile(r"cuda|(^|[._])(C|ext|cpp|kernels?)$")
"""How the compiled part of a package is named by custom, as in `torchvision._C` and `selective_scan_cuda`."""


def declaration(target: str) -> str:
    """The remedy that shows how to declare the memory of `target` as an extension."""
    return f'''Declare its memory in a file, and list that file under `extensions` in the config:

    import oomcheck

    @oomcheck.extension("{target}")
    def declared(memory, x, *args, **kwargs):
        memory.scratch(4 * x.numel())          # bytes that it holds while it runs
        memory.save(x)                         # what it keeps for backward
        return memory.tensor(x.shape, x.dtype)  # what it returns'''


def _at(line: str) -> str:
    return f" at {line}" if line else ""


def native_call(line: str) -> TraceError:
    reason = f"The code{_at(line)} hands a tensor's address to native code, whose memory cannot be traced."
    return TraceError(reason, declaration("package.module:function"), "oomcheck")


def _missing_module(name: str, where: str) -> TraceError:
    remedy = "Install it, or run oomcheck in the environment that you train in."
    if is_compiled := _COMPILED_NAME.search(name):
        remedy += f" If it is a native extension that cannot be built here: {declaration(f'{name}:function')}"
    return TraceError(
        f"The job imports `{name}`{where}, which is not installed.", remedy, None if is_compiled else "script"
    )


def explain(error: BaseException) -> TraceError:
    """The TraceError that says what the job raised, where, and what to do about it."""
    where = _at(failing_line(error))
    if isinstance(error, UntraceableOperator):
        return TraceError(f"The operator {error.name}{where} cannot be traced.", declaration(error.name), "oomcheck")
    if isinstance(error, SystemExit):
        return TraceError(
            f"The job called exit({error.code!r}){where}.", "Keep that call out of the code that the config names."
        )
    if isinstance(error, ModuleNotFoundError) and error.name:
        return _missing_module(error.name, where)
    message = ": ".join(part for part in (type(error).__name__, str(error).strip().split("\n")[0][:400]) if part)
    remedy = "Check that the job runs with the shapes and dtypes in the config."
    if _NATIVE.search(message):
        remedy += f" If that line needs a native extension: {declaration('package.module:function')}"
    return TraceError(f"The job raised {message.rstrip('.')}{where}.", remedy)
