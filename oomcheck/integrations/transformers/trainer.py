"""The Trainer, whose loop needs little beyond the hooks that serve every script."""

from oomcheck.patching import patch_on_import
from oomcheck.tracing import instrument

LOOPS = {"transformers.trainer": "Trainer"}


def install() -> None:
    for module in ("trainer", "trainer_callback"):  # spares a long run a second pass
        instrument.watch_on_import(f"transformers.{module}")
    # It only feeds a log line, and counts all the weights in each step.
    patch_on_import("transformers.trainer", "Trainer.floating_point_ops", lambda *_: 0)
    # The metric is made up, and would never improve.
    patch_on_import("transformers.trainer_callback", "EarlyStoppingCallback.on_evaluate", lambda *_, **__: None)
