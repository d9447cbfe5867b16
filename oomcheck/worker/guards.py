"""Which guard the passes of a job get."""

from typing import TYPE_CHECKING, Any

from oomcheck.errors import InputError
from oomcheck.forks import CAN_FORK

if TYPE_CHECKING:
    from oomcheck.config.settings import Settings


def runs_own_code(settings: "Settings") -> bool:
    """Whether the job is a script, or a config that names a factory or a step function."""
    if settings.command is not None:
        return True
    specs = (settings.model, *settings.models.values())
    return any(spec.factory for spec in specs) or bool(settings.training.step_function)


def guard_for(settings: "Settings") -> dict[str, Any] | None:
    """The arguments of `Guard`. A script must have one. A config's own code gets one if that costs it nothing."""
    from oomcheck.guard import strongest_guard, why_no_guard

    if settings.command is None:
        kind = strongest_guard() if runs_own_code(settings) else None
        return {"kind": kind, "network": True} if kind not in (None, "sandbox-exec") else None
    if not CAN_FORK:
        raise InputError("a script cannot be checked on Windows itself", "Run oomcheck in WSL 2.", key="command")
    if (kind := strongest_guard()) is None and not settings.unguarded:
        raise InputError(
            "this system cannot keep the script from changing your files, and it would overwrite "
            "checkpoints with fake weights",
            f"{why_no_guard()} To run it all the same, as in a copy of the project, add --unguarded.",
            key="command",
        )
    return {"kind": kind, "network": settings.allow_network}
