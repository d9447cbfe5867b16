"""Which guard the passes of a job get."""

from typing import TYPE_CHECKING, Any

from oomcheck.errors import InputError

if TYPE_CHECKING:
    from oomcheck.config.settings import Settings


def guard_for(settings: "Settings") -> dict[str, Any] | None:
    """The arguments of `Guard`. A script must have one. A config's own code gets one if that costs it nothing."""
    from oomcheck.guard import strongest_guard

    if settings.command is None:
        runs_own_code = (
            any(spec.factory for spec in (settings.model, *settings.models.values())) or settings.training.step_function
        )
        kind = strongest_guard() if runs_own_code else None
        return {"kind": kind, "network": True} if kind in ("overlay", "landlock") else None
    if (kind := strongest_guard()) is None and not settings.unguarded:
        raise InputError(
            "this system cannot keep the script from changing your files, and it would overwrite "
            "checkpoints with fake weights",
            "Use Linux 5.13 or later, or macOS. To run it all the same, as in a copy of the project, add --unguarded.",
            key="command",
        )
    return {"kind": kind, "network": settings.allow_network}
