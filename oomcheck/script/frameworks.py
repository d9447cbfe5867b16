"""The few things that the Trainer, Lightning and diffusers need beyond the hooks that serve every script."""

import functools
import inspect
import os
import traceback
from typing import Any

from oomcheck.guesses import stated
from oomcheck.meta.state import current
from oomcheck.patching import patch_on_import, wrap, wrap_on_import
from oomcheck.tracing import instrument

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_DENOISING_STEPS = 6
"""They all allocate alike, once a multistep scheduler has its history of up to four."""
_NAMES = {"transformers.trainer": "Trainer", **dict.fromkeys(_LIGHTNING, "Lightning"), "accelerate": "Accelerate"}


def framework_on_stack() -> str:
    """The name of the framework whose loop is running, or "" for none."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)]
    return next((name for package, name in _NAMES.items() if any(each.startswith(package) for each in modules)), "")


def _sample_briefly(call: Any, pipeline: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(call).bind(pipeline, *args, **kwargs)
    given.apply_defaults()
    steps = given.arguments.get("num_inference_steps")
    if isinstance(steps, int) and steps > _DENOISING_STEPS:
        given.arguments["num_inference_steps"] = _DENOISING_STEPS
        current().guess(stated(f"Of the {steps:,} steps of the diffusion pipeline, {_DENOISING_STEPS} were traced."))
    return call(*given.args, **given.kwargs)


@functools.cache
def _shorten(kind: type) -> None:
    if "__call__" in vars(kind):
        wrap(kind, "__call__", _sample_briefly)


def _register_modules(original: Any, pipeline: Any, **modules: Any) -> Any:
    """Every pipeline calls this as it is made. Each has a loop of its own, over a tensor, so none can be moved on."""
    _shorten(pipeline.__class__)
    return original(pipeline, **modules)


def install() -> None:
    """The modules that hold their loops are watched from the start, which spares a long run a second pass."""
    for module in ("trainer", "trainer_callback"):
        instrument.watch_on_import(f"transformers.{module}")
    # It only feeds a log line, and counts all the weights in each step.
    patch_on_import("transformers.trainer", "Trainer.floating_point_ops", lambda *_: 0)
    patch_on_import("transformers.trainer_callback", "EarlyStoppingCallback.on_evaluate", _never_stop)
    # It sends a generator's state through the card and back, and this rank's own is the one that all would get.
    patch_on_import("accelerate.data_loader", "synchronize_rng_states", lambda *_, **__: None)
    wrap_on_import("diffusers.pipelines.pipeline_utils", "DiffusionPipeline.register_modules", _register_modules)
    for package in _LIGHTNING:
        for loop in ("training_epoch_loop", "fit_loop", "evaluation_loop"):
            instrument.watch_on_import(f"{package}.loops.{loop}")
        patch_on_import(f"{package}.callbacks.early_stopping", "EarlyStopping._run_early_stopping_check", _never_stop)
        # With `devices=4` it starts the script again for each other rank.
        launcher = f"{package}.strategies.launchers.subprocess_script"
        patch_on_import(launcher, "_SubprocessScriptLauncher._call_children_scripts", _as_rank_zero)
        patch_on_import(launcher, "_launch_process_observer", lambda *_: None)
    fabric = "lightning.fabric.strategies.launchers.subprocess_script"
    patch_on_import(fabric, "_SubprocessScriptLauncher._call_children_scripts", _as_rank_zero)
    patch_on_import(fabric, "_launch_process_observer", lambda *_: None)


def _never_stop(*_: Any, **__: Any) -> None:
    """The metric is made up, and would never improve."""


def _as_rank_zero(launcher: Any) -> None:
    os.environ.update(LOCAL_RANK="0", NODE_RANK="0", WORLD_SIZE=str(launcher.num_processes * launcher.num_nodes))
    siblings = current().ranks.siblings
    siblings.count = launcher.num_processes - 1
    siblings.variables = {"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": os.environ["WORLD_SIZE"]}
