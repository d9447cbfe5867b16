"""Runs as each Python of a checked command starts, since its folder leads `PYTHONPATH`.

That may be any Python, with nothing installed. It goes on as it is until it imports torch, and then starts again under
the tracer.
"""

import importlib.machinery
import importlib.util
import os
import subprocess
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
_FOLDER = os.environ.get("OOMCHECK_PASS", "")
_BOOT = "from oomcheck.run.children.child import main; main()"
_NEEDED = ("fvcore", "numpy", "pydantic", "yaml")
_HAS_OOMCHECK = sys.version_info >= (3, 10)


def _load_oomcheck() -> None:
    """Imports oomcheck by its path, since the folder around it may hold another environment's libraries."""
    spec = importlib.util.spec_from_file_location("oomcheck", os.path.join(_PACKAGE, "__init__.py"))
    assert spec and spec.loader
    sys.modules["oomcheck"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["oomcheck"])


def _leave_note(name: str, text: str) -> None:
    with open(os.path.join(_FOLDER, name), "w") as file:
        file.write(text)


class _AtTorch:
    """A finder that finds nothing, and restarts this Python under the tracer when torch is imported."""

    def __init__(self) -> None:
        self._folder, self._variables = os.getcwd(), dict(os.environ)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch":
            sys.meta_path.remove(self)
            if importlib.util.find_spec(name):
                self.restart()

    def restart(self) -> None:
        if not (_HAS_OOMCHECK and all(map(importlib.util.find_spec, _NEEDED))):
            _leave_note("foreign", sys.executable)
            os._exit(1)
        from oomcheck.run.children import joining

        joining.note_traced(has_ended=False)
        sys.stdout.flush()
        os.chdir(self._folder)
        options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        os.execve(sys.executable, [sys.executable, *options, "-c", _BOOT, *sys.orig_argv[1:]], self._variables)


def _is_install(words: "list[str]") -> bool:
    names = [os.path.basename(word).rstrip("0123456789.") for word in words]
    return "pip" in names[:3] and not {"install", "uninstall"}.isdisjoint(words)


def _is_another_rank() -> bool:
    """Whether this is a later rank of those that a loop in a shell starts. The first stands for all."""
    return os.environ.get("RANK", "0") != "0" and "WORLD_SIZE" in os.environ and "OOMCHECK_IN_PYTHON" not in os.environ


def _run_the_hidden_one() -> None:
    """Runs the environment's own `sitecustomize`, if any, since Python takes only the first."""
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _start() -> None:
    words = getattr(sys, "orig_argv", sys.argv)
    if _is_install(words) or _is_another_rank():
        os._exit(0)
    _run_the_hidden_one()
    if _HAS_OOMCHECK:
        _load_oomcheck()
        from oomcheck.run.children import joining

        joining.join_guard()
        if "--multiprocessing-fork" in words:  # it holds pipes to its parent, and cannot start again
            joining.report_any_use_of_cards()
            return
    if _BOOT in words:
        return
    finder = _AtTorch()
    if sys.argv[0] in ("", "-") and importlib.util.find_spec("torch"):  # its code can be read only once
        finder.restart()
    sys.meta_path.insert(0, finder)


if __name__ == "sitecustomize" and os.path.isdir(_FOLDER):
    _start()
