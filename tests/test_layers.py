"""Each package imports only from the layers below it, and the caller's side never imports torch."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "oomcheck"
LAYERS = [
    {"builtin_functions", "errors", "locations", "releases", "suggest"},
    {"units", "patching", "processes", "chatter", "guesses"},
    {"forks", "trace", "result", "config", "data", "gpus", "allocator", "guard", "command"},
    {"meta"},
    {"cuda"},
    {"tracing"},
    {"integrations"},
    {"model_script", "run"},
    {"analysis", "worker"},
    {"workloads"},
    {"cli", "report", "api", "verify", "starter"},
    {"__init__", "__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
WITH_TORCH = (
    "meta",
    "cuda",
    "tracing",
    "integrations",
    "model_script",
    "run",
    "starter",
    "verify.gpu_process",
    "verify.peaks",
)


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in PACKAGE.rglob("*.py")}


def imports_of(path):
    """The modules of oomcheck that a file names anywhere, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("oomcheck"):
            base = node.module.partition(".")[2]
            for alias in node.names:
                inner = f"{base}.{alias.name}".lstrip(".")
                if inner in MODULES or base:
                    yield inner if inner in MODULES else base
        elif isinstance(node, ast.Import):
            yield from (alias.name[9:] for alias in node.names if alias.name.startswith("oomcheck."))


EDGES = {
    (name.split(".")[0], other.split(".")[0], name) for name, path in MODULES.items() for other in imports_of(path)
}


def test_no_package_imports_from_a_layer_above_it():
    assert [(module, target) for source, target, module in EDGES if LEVEL[target] > LEVEL[source]] == []


def test_packages_form_no_circle():
    graph = {}
    for source, target, _ in EDGES:
        graph.setdefault(source, set()).update({target} - {source})
    assert "cli" in list(graphlib.TopologicalSorter(graph).static_order())


def test_the_analysis_knows_neither_kind_of_config():
    named = re.compile(r"\bSettings\b|settings\.training|oomcheck\.command")
    assert [path.name for path in (PACKAGE / "analysis").rglob("*.py") if named.search(path.read_text())] == []


def test_the_other_packages_import_no_torch():
    names = [name for name in MODULES if not name.startswith((*WITH_TORCH, "__"))]
    code = "".join(f"import oomcheck.{name}\n" for name in names) + "import sys\nprint('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=PACKAGE.parent)
    assert done.stdout.strip() == "False", done.stderr


def test_a_patch_needs_its_target():
    from types import SimpleNamespace

    from oomcheck.errors import TraceError
    from oomcheck.patching import patch, wrap

    library = SimpleNamespace(__name__="library", inner=SimpleNamespace(double=lambda x: 2 * x))
    wrap(library, "inner.double", lambda original, x: original(x) + 1)
    assert library.inner.double(2) == 5
    with pytest.raises(TraceError, match=r"library has no `inner\.renamed`"):
        patch(library, "inner.renamed", None)


def test_a_module_whose_patch_failed_is_never_imported_without_it(tmp_path, monkeypatch):
    from oomcheck import patching

    (tmp_path / "renaming.py").write_text("load = 'real'\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(patching, "_waiting", {})
    patching.patch_on_import("renaming", "gone", None)
    for _ in range(2):
        with pytest.raises(patching.MissingTarget):
            __import__("renaming")
