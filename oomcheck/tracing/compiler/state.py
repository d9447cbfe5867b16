"""What one pass knows of its compiled code."""

from oomcheck.meta.state import Compilation, current


def compilation() -> Compilation:
    return current().compilation
