"""Reads a Python file, without running it, for what a `command` config needs."""

import ast
import re
from pathlib import Path
from typing import NamedTuple

from oomcheck.errors import InputError

_TRAINS = re.compile(r"backward|fit|\w*Trainer|LightningCLI")
_BATCH_FLAG = re.compile(r"--(per[-_](device|gpu)[-_])?((train|micro)[-_])?(batch[-_]?size|bs)")
_PARSES_TRAINING_ARGUMENTS = {"HfArgumentParser", "TrlParser"}


class ScriptSource(NamedTuple):
    only_models: list[str]
    """The module classes of a file that defines some and trains none."""
    batch_flag: str | None
    batch_size: int | None
    """That flag's default."""
    required: list[str]
    """The arguments without which argparse stops."""
    needs_launcher: bool


def read_script(path: Path) -> ScriptSource:
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except OSError as error:
        raise InputError(
            f"it cannot be read: {error.strerror}", "Name the script that trains.", file=str(path)
        ) from None
    except (SyntaxError, ValueError, RecursionError) as error:
        problem, line = f"this is not valid Python: {getattr(error, 'msg', error)}", getattr(error, "lineno", None)
        raise InputError(problem, "Check that Python runs it.", file=str(path), line=line) from None
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    called = {_last_name(call.func) for call in calls}
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    models = [each.name for each in classes if any(_last_name(base).endswith("Module") for base in each.bases)]
    trains = any(map(_TRAINS.fullmatch, called)) or bool(called & {"parse_args", "main", "train"})
    arguments = [_argument(call) for call in calls if _last_name(call.func) == "add_argument"]
    flags = [(name, options) for names, options in arguments for name in names if _BATCH_FLAG.fullmatch(name)]
    if called & _PARSES_TRAINING_ARGUMENTS:
        flags.append(("--per_device_train_batch_size", {"default": 8}))  # that of TrainingArguments
    default = flags[0][1].get("default") if flags else None
    return ScriptSource(
        only_models=[] if trains else models,
        batch_flag=flags[0][0] if flags else None,
        batch_size=default if isinstance(default, int) else None,
        required=[max(names, key=len) for names, options in arguments if names and _is_required(names, options)],
        needs_launcher="init_process_group" in called and "spawn" not in called,
    )


def _last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _argument(call: ast.Call) -> tuple[list[str], dict[str | None, object]]:
    """The names of one `add_argument`, and those of its options that are constants."""
    names = [each.value for each in call.args if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    return names, {each.arg: each.value.value for each in call.keywords if isinstance(each.value, ast.Constant)}


def _is_required(names: list[str], options: dict[str | None, object]) -> bool:
    return options.get("required") is True if names[0].startswith("-") else options.get("nargs") not in ("?", "*")
