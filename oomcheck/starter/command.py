"""Drafts a `command` config: for a training script, a framework's own config file, or a whole command line."""

import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from oomcheck.config import foreign, yaml_reader
from oomcheck.config.paths import missing_file
from oomcheck.errors import InputError
from oomcheck.starter.script_source import read_script
from oomcheck.starter.writing import USUAL_BATCH_SIZE, batch_line, gpu_line, setting

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


class CommandDraft(NamedTuple):
    line: str
    comment: str = ""
    batch_words: str = ""
    """What gives it `{batch_size}`, if that is known."""
    batch_size: object = None
    hints: Sequence[str] = ()


def draft_for(target: str | Sequence[str]) -> CommandDraft | None:
    """The draft of a command for `target`, or None if it names a model.

    `target` is what `init` was given, or the words of a command.
    """
    if not isinstance(target, str):
        return CommandDraft(target[0] if len(target) == 1 else _join(target))
    path = Path(target)
    if path.suffix.lower() not in (".py", *_CONFIG_SUFFIXES):
        foreign.refuse_code(path)
        return None
    if os.path.isdir(path):
        return None
    if not os.path.isfile(path):
        raise InputError("there is no such file", missing_file(path), file=target)
    return _for_script(target) if path.suffix.lower() == ".py" else _for_recipe(target)


def _join(words: Sequence[str]) -> str:
    return " ".join(word if word == "{batch_size}" else shlex.quote(word) for word in words)


def _for_script(file: str) -> CommandDraft:
    source = read_script(Path(file))
    if source.only_models:
        remedy = f"Add the class, as in {file}:Net. It defines {', '.join(source.only_models)}."
        remedy += f" If it is the script after all, write `oomcheck init -- python {shlex.quote(file)}`."
        raise InputError(f"{file} has models, but does not seem to train one", remedy)
    needs = f", of which it requires {' '.join(source.required)}" if source.required else ""
    launcher = f"It joins a process group. For several cards, start with `torchrun --nproc_per_node 8 {file}`."
    return CommandDraft(
        _join(["python", file]),
        f"guess: add the arguments that you train with{needs}",
        f"{source.batch_flag} {{batch_size}}" if source.batch_flag else "",
        source.batch_size,
        [launcher] if source.needs_launcher else [],
    )


def _for_recipe(file: str) -> CommandDraft:
    """The draft for a training framework's own config file. Raises InputError for any other file."""
    keys = yaml_reader.read_file(Path(file)).plain()
    keys = keys if isinstance(keys, dict) else {}
    if recipe := foreign.recipe_of(keys, Path(file)):
        comment = f"guess: {recipe.guess}" if recipe.guess else recipe.what
        return CommandDraft(_join([*recipe.program, file]), comment, recipe.batch_override, keys.get(recipe.batch_key))
    foreign.refuse_foreign(keys, Path(file))
    if keys.keys() & {"command", "_BASE_"} or {"model", "gpu"} <= keys.keys():
        raise InputError("this is a config already", f"Check it with `oomcheck run {shlex.quote(file)}`.", file=file)
    remedy = "Give the command that trains from it, as in `oomcheck init -- python train.py --config FILE`."
    if "model_type" in keys:
        remedy = "For a Hugging Face model, name the folder that holds this file."
    raise InputError("this is not a config of axolotl, LLaMA-Factory or TRL", remedy, file=file)


def command_text(draft: CommandDraft, folder: str, gpu: str, *, gpu_guessed: bool, batch_size: int | None) -> str:
    """The text of a `command` config that will be saved in `folder`.

    The command runs in the working folder, where it was typed.
    """
    back = Path(os.path.relpath(os.path.realpath("."), os.path.realpath(folder))).as_posix()
    lines = [
        "# A training job for `oomcheck run`. The script runs unchanged, with no GPU, and changes no file.",
        setting("command", draft.line, draft.comment),
    ]
    if back != ".":
        lines.append(setting("folder", back, "where the command runs"))
    lines += [
        *_batch(draft, batch_size),
        *(f"# {' '.join(hint.split())}" for hint in draft.hints),
        gpu_line(gpu, guessed=gpu_guessed),
    ]
    return "\n".join(lines) + "\n"


def _batch(draft: CommandDraft, given: int | None) -> Iterator[str]:
    """The config's lines on the batch size.

    The script's own batch size is left in force: a copy of it here would hide a later change to it.
    """
    if "{batch_size}" in draft.line or given is not None:
        yield batch_line(given)
    elif draft.batch_words:
        size = int(str(draft.batch_size)) if str(draft.batch_size).isdecimal() else USUAL_BATCH_SIZE
        yield f"# To let the search rerun it at other batch sizes, add `{draft.batch_words}` to the command, and:"
        yield setting("# batch_size", size)
    else:
        yield "# To let the search rerun it at other batch sizes, put {batch_size} in the command and set `batch_size`."
