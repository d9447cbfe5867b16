"""The variables and programs by which a pass reaches whatever its command starts."""

import json
import os
import shlex
import subprocess
import sys
from importlib import metadata
from typing import Any, NoReturn

from oomcheck.command.stand_ins import CARD, ELSEWHERE, FOLDER, STAND_INS
from oomcheck.locations import PACKAGE
from oomcheck.patching import patch_all

IN_PYTHON = "OOMCHECK_IN_PYTHON"
"""Is set for the children of a traced Python, which has chosen their number of cards itself."""
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_STAND_IN = "import sys; sys.path.append(sys.argv.pop(1)); from oomcheck.command.stand_ins import main; main()"

# A shell script often replaces PYTHONPATH, so each Python program is started through this, which mends it.
_DETOUR = """#!/bin/sh
export PYTHONPATH={startup}${{PYTHONPATH:+:$PYTHONPATH}}
IFS=:
for folder in $PATH; do
    program=$folder/${{0##*/}}
    if [ "$folder" != {programs} ] && [ -f "$program" ] && [ -x "$program" ]; then exec "$program" "$@"; fi
done
echo "${{0##*/}}: command not found" >&2
exit 127
"""
# Activating an environment puts its programs first, so bash puts ours back in front before each command.
_BASH_START = """[ -z {earlier} ] || . {earlier}
oomcheck_programs={programs}
set -T
trap '[[ $PATH == "$oomcheck_programs":* ]] || PATH=$oomcheck_programs:$PATH' DEBUG
"""


def prepare(folder: str, *, has_shell: bool) -> None:
    """Sets this process's variables. `folder` is the one that the processes of the pass share."""
    os.mkdir(programs := f"{folder}/bin")
    python = [sys.executable, "-I", "-S", "-c", _STAND_IN, os.path.dirname(os.path.dirname(PACKAGE))]
    _add_programs(programs, f'#!/bin/sh\nexec {shlex.join(python)} "${{0##*/}}" "$@"\n', {*STAND_INS, *ELSEWHERE})
    if has_shell:
        names = {"python", "python3", f"python3.{sys.version_info.minor}", "torchrun", "accelerate", "deepspeed"}
        names |= metadata.entry_points(group="console_scripts").names
        detour = _DETOUR.format(startup=shlex.quote(_STARTUP), programs=shlex.quote(programs))
        _add_programs(programs, detour, names - set(os.listdir(programs)))
        with open(f"{folder}/bash", "w") as file:
            earlier = shlex.quote(os.environ.get("BASH_ENV", ""))
            file.write(_BASH_START.format(earlier=earlier, programs=shlex.quote(programs)))
        os.environ["BASH_ENV"] = file.name
    _put_first("PATH", programs, os.path.dirname(sys.executable))
    _put_first("PYTHONPATH", _STARTUP)
    os.environ.update({FOLDER: folder, "UV_NO_SYNC": "1", "UV_CACHE_DIR": f"{folder}/uv"})


def describe_cards(name: str, capacity: int, count: int | None) -> None:
    """Tells the stand-in of `nvidia-smi` which cards to report."""
    os.environ[CARD] = json.dumps([name, capacity // 2**20, count])


def keep_this_process() -> None:
    """Has `os.exec` and its kin start a child, since this process must live to report."""

    def run(path: Any, words: Any, variables: Any = None) -> NoReturn:
        sys.exit(subprocess.run(words, executable=os.path.abspath(path), env=variables).returncode)

    patch_all(os, {"execv": run, "execve": run})


def _add_programs(folder: str, text: str, names: set[str]) -> None:
    first, *others = names
    with open(os.open(f"{folder}/{first}", os.O_WRONLY | os.O_CREAT, 0o700), "w") as file:
        file.write(text)
    for name in others:
        os.symlink(first, f"{folder}/{name}")


def _put_first(variable: str, *entries: str) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [*entries, os.environ.get(variable)]))
