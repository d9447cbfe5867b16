"""From a model, a script or a command to the text of its config."""

import json
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oomcheck.config import paths
from oomcheck.errors import InputError, TraceError
from oomcheck.gpus import find_card
from oomcheck.gpus.query import query_device
from oomcheck.processes import python_command
from oomcheck.starter.command import command_text, draft_for
from oomcheck.starter.sketch import Sketch
from oomcheck.starter.writing import config_text

USUAL_GPU = "a100-80gb"
MOST_SECONDS = 240


def draft_config(
    model: str | Sequence[str],
    folder: str,
    args: Mapping[str, Any],
    task: str | None,
    gpu: str | None,
    batch_size: int | None = None,
) -> str:
    """The text of a first config for a model, a script or a command.

    `folder` is where the config will be, since its paths are relative to that.
    """
    card = _card(gpu)
    if command := draft_for(model):
        if args or task:
            remedy = "Give a script's arguments in its command, as in `oomcheck init -- python train.py --lr 3e-4`."
            raise InputError("--arg and --task are for a model", remedy)
        return command_text(command, folder, card or USUAL_GPU, gpu_guessed=card is None, batch_size=batch_size)
    assert isinstance(model, str)
    if ":" in model and not os.path.exists(model):
        if task:
            raise InputError("--task is for Hugging Face models", "Leave it out for a model of your own.")
        key, source = "factory", paths.reference(model, Path.cwd())
    else:
        key, source = "huggingface", paths.hub_id_or_folder(model, Path.cwd())
    sketch = _probe({"key": key, "source": source, "args": dict(args), "task": task})
    if os.path.isabs(source):
        source = Path(os.path.relpath(source, os.path.realpath(folder))).as_posix()
        source = f"./{source}" if key == "huggingface" and not source.startswith(".") else source
    return config_text(key, source, sketch, card or USUAL_GPU, gpu_guessed=card is None, batch_size=batch_size)


def _card(name: str | None) -> str | None:
    """The value for `gpu`: the named card's key, or `auto`. None if no card is named and this machine has none."""
    if name is not None:
        return "auto" if name.lower() == "auto" else find_card(name).key
    try:
        query_device()
    except InputError:
        return None
    return "auto"


def _probe(request: dict[str, Any]) -> Sketch:
    """Sketches the model in another process, where its code may print, exit or crash."""
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange.json")
        exchange.write_text(json.dumps(request, default=str))
        command = python_command("oomcheck.starter.probe", str(exchange))
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, start_new_session=True) as process:
            try:
                status = process.wait(MOST_SECONDS)
            except subprocess.TimeoutExpired:
                raise TraceError(f"{request['source']} was not built within {MOST_SECONDS} seconds.") from None
            finally:
                process.kill()
        answer = json.loads(exchange.read_text())
    if "problem" in answer:
        raise InputError(answer["problem"], answer["remedy"])
    if "sketch" not in answer:
        reason = answer.get("raised", f"ended its process with exit code {status}")
        raise TraceError(f"Loading {request['source']} {reason}", "Check that Python can import it.")
    return Sketch(**answer["sketch"])
