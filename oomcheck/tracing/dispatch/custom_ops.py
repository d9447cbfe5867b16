"""An operator from `torch.library.custom_op` has a kernel in Python, which is then its own rule."""

from collections.abc import Callable
from typing import Any

from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload

from oomcheck.meta.state import current
from oomcheck.tracing.dispatch.op_cache import RuleLedger
from oomcheck.tracing.patches.data_ptr import NativeCalls

Rule = Callable[[Any, Any], Any]


def rule_for(operator: OpOverload, otherwise: Rule) -> Rule:
    """The rule that runs a custom operator's own Python kernel.

    `otherwise` serves for any other operator, and for a kernel that turns out to need native code.
    """

    def rule(args: Any, kwargs: Any) -> Any:
        tracing, kernels = current(), definition._backend_fns
        native_calls = tracing.part(NativeCalls)
        before = len(native_calls)
        try:
            result = kernels.get("cuda", kernels.get(None))(*args, **kwargs)
            if len(native_calls) == before:
                return result
            del result
        except Exception:  # as where its extension is not built
            pass
        del native_calls[before:]
        assert isinstance(tracing.ledger, RuleLedger)
        tracing.ledger.restart()
        return otherwise(args, kwargs)

    definition: Any = OPDEFS.get(operator.name())
    return otherwise if definition is None else rule
