"""A wheel holds the whole package and works away from the checkout. `make matrix` installs one for real."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
BUILT = ("__pycache__", "*.so", "*.pyd")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "oomcheck", folder / "oomcheck", ignore=shutil.ignore_patterns(*BUILT))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def unpacked(source, tmp_path_factory):
    """Built with a compiler that always fails, since installing must not need one."""
    pytest.importorskip("setuptools", minversion="74.1")
    folder, build = tmp_path_factory.mktemp("site"), "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, env={**os.environ, "CC": "false"}, check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(folder)
    return folder


def files(folder):
    found = (path for path in (folder / "oomcheck").rglob("*") if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(folder) for path in found if "__pycache__" not in path.parts}


def test_wheel_holds_every_file_of_the_package(source, unpacked):
    assert files(unpacked) == files(source)


def test_wheel_checks_a_job_away_from_the_checkout(unpacked, tmp_path):
    job = {
        "model": {"factory": "torch.nn:Linear", "args": {"in_features": 4096, "out_features": 4096}},
        "batch_size": 8,
        "inputs": {"input": {"shape": ["batch", 4096]}},
        "targets": {"labels": {"shape": ["batch", 4096]}},
        "loss": "mse",
        "gpu": "t4",
    }
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    script = f"import oomcheck.cli as cli; assert cli.__file__.startswith({str(unpacked)!r}); cli.main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "run", "job.yaml", "--format", "json"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(unpacked), "OOMCHECK_CACHE_DIR": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["verdict"] == "fits"
    assert report["max_safe_batch_size"] > 8
