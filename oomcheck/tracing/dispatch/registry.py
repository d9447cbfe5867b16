"""Checks that every operator which the dispatch mode treats specially still has its name."""

from oomcheck.cuda.names import require_operators
from oomcheck.cuda.rules import aten
from oomcheck.patching import require
from oomcheck.tracing.dispatch import nested
from oomcheck.tracing.dispatch.in_place import UNDONE
from oomcheck.tracing.dispatch.routing import AFTER
from oomcheck.tracing.dispatch.value_dependent import SPECIAL


def install() -> None:
    nested.install()
    require_operators(SPECIAL)
    for name in (*UNDONE, *AFTER):  # these stand for all their overloads
        require(aten, name)
