"""Lightning and Fabric: their loops are watched, and one rank stands for those that they would start."""

import os
from typing import Any

from oomcheck.meta.state import current
from oomcheck.patching import patch_on_import
from oomcheck.tracing import instrument

LOOPS = dict.fromkeys(("lightning.pytorch", "pytorch_lightning"), "Lightning")


def _never_stop(*_: Any, **__: Any) -> None:
    """Skips the check for an early stop, since the metric is made up and would never improve."""


def _as_rank_zero(launcher: Any) -> None:
    """Sets rank 0's variables and notes the other ranks, where the launcher would start them."""
    os.environ.update(LOCAL_RANK="0", NODE_RANK="0", WORLD_SIZE=str(launcher.num_processes * launcher.num_nodes))
    siblings = current().ranks.siblings
    siblings.count = launcher.num_processes - 1
    siblings.variables = {"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": os.environ["WORLD_SIZE"]}


def install() -> None:
    for package in LOOPS:
        for loop in ("training_epoch_loop", "fit_loop", "evaluation_loop"):  # spares a long run a second pass
            instrument.watch_on_import(f"{package}.loops.{loop}")
        patch_on_import(f"{package}.callbacks.early_stopping", "EarlyStopping._run_early_stopping_check", _never_stop)
    for package in (*LOOPS, "lightning.fabric"):
        launcher = f"{package}.strategies.launchers.subprocess_script"  # it starts the script again for each rank
        patch_on_import(launcher, "_SubprocessScriptLauncher._call_children_scripts", _as_rank_zero)
        patch_on_import(launcher, "_launch_process_observer", lambda *_: None)
