"""What one pass knows of its compiled code."""

from oomcheck.meta.state import Compilation, current


def compilation() -> Compilation:
    return current().compilation


def leave_uncompiled(reason: str) -> None:
    tracing = current()
    tracing.compilation.left_out = True
    tracing.doubts[
        f"The code under torch.compile is traced without compiling, since {reason}. Compiled code often needs less, "
        "but may need more, above all with gradient accumulation."
    ] = None
