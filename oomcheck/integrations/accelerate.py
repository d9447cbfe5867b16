"""Accelerate, whose loop needs little beyond the hooks that serve every script."""

from oomcheck.patching import patch_on_import

LOOPS = {"accelerate": "Accelerate"}


def install() -> None:
    # It sends a generator's state through the card and back, and this rank's own is the one that all would get.
    patch_on_import("accelerate.data_loader", "synchronize_rng_states", lambda *_, **__: None)
    # It chooses NCCL's transport by the card's name, and reading that would tie the trace to this one card.
    patch_on_import("accelerate.utils.environment", "check_cuda_p2p_ib_support", lambda: True)
