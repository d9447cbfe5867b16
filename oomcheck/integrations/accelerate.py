"""Accelerate, whose loop needs little beyond the hooks that serve every script."""

from oomcheck.patching import patch_on_import

LOOPS = {"accelerate": "Accelerate"}


def install() -> None:
    # It sends a generator's state through the card and back, and this rank's own is the one that all would get.
    patch_on_import("accelerate.data_loader", "synchronize_rng_states", lambda *_, **__: None)
