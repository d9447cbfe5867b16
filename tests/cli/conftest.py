import contextlib
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from analysis import scripted, toy

from oomcheck import api
from oomcheck.cli import main

TESTS = Path(__file__).parents[1]
LAUNCHER = f"""#!{sys.executable}
import sys
sys.path.insert(0, {str(TESTS)!r})
import oomcheck.api as api, oomcheck.cli, oomcheck.worker.client as client
api.Tracer = lambda cache, progress: client.Tracer(cache, {scripted.ENTRY!r}, progress)
oomcheck.cli.main()
"""


class ToyTracer(toy.Source):
    def expect(self, settings=None):
        pass


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A working folder with a toy job for each verdict, and a config that is wrong."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OOMCHECK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TERM", "xterm")
    for name in ("NO_COLOR", "FORCE_COLOR", "GITHUB_WORKSPACE"):
        monkeypatch.delenv(name, raising=False)
    text = scripted.write_job(tmp_path, "def build(**args):\n    return args\n", "fits.yaml").read_text()
    Path("oom.yaml").write_text(text.replace("batch_size: 8", "batch_size: 64"))
    Path("tight.yaml").write_text(text.replace("overhead: 0MiB", "overhead: 0MiB, margin: 0.9"))
    Path("unknown.yaml").write_text(text.replace("build'", "build', args: {refuses_batch: 8}"))
    Path("bad.yaml").write_text(text.replace("batch_size", "batchsize"))
    return tmp_path


@pytest.fixture
def real_cli(capfd):
    """Runs the command line in this process."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(arguments))
        return Ran(stop.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def cli(real_cli, monkeypatch):
    """The same with the toy tracer, and no worker."""
    monkeypatch.setattr(api, "Tracer", lambda cache, progress: contextlib.nullcontext(ToyTracer()))
    return real_cli


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Puts on the PATH an `oomcheck` whose worker is real, but has the toy tracer."""
    script = tmp_path / "bin" / "oomcheck"
    script.parent.mkdir()
    script.write_text(LAUNCHER)
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
