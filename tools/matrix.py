"""Runs the tests on other versions of torch and transformers, and checks that the package installs.

Usage: python -m tools.matrix [NAME...]

Each name gets a new environment and a copy of the working tree, in a temporary folder that is removed afterwards.
A CUDA build of torch needs about 7 GB there. Packages come from wherever pip is configured to look, which for
`torch-2.13-cpu`, `wheel` and `git` must include PyTorch's CPU wheels. Exits 1 if any name fails.
`smoke` is CI's: a few tests on the row `transformers-4.57`, which borrow this environment's torch.
"""

import argparse
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

from tools.reference.judge import judge

ROOT = Path(__file__).resolve().parents[1]
NEWEST = "==newest"
CPU_TORCH = "torch==2.13.0+cpu"
USUAL_TORCH = ("torch==2.14.*", "torchvision==0.29.*")
VERSIONS = {
    "torch-2.6": (
        "torch==2.6.*",
        "torchvision==0.21.*",
        "transformers==4.52.*",
        "peft==0.15.*",
        "accelerate==1.7.*",
        "diffusers==0.33.*",
    ),
    "colab": ("torch==2.11.*", "torchvision==0.26.*", "transformers==5.15.*"),
    "torch-2.9": ("torch==2.9.*", "torchvision==0.24.*"),
    "torch-2.13-cpu": (CPU_TORCH,),
    "torch-2.14": USUAL_TORCH,
    "torch-newest": (f"torch{NEWEST}", "torchvision"),
    "transformers-4.57": (*USUAL_TORCH, "transformers==4.57.*"),
    "transformers-newest": (*USUAL_TORCH, f"transformers{NEWEST}"),
}
SMOKE_TESTS = (
    *("tests/script/test_recorded_scripts.py", "tests/job/test_generation.py", "tests/test_reference_cases.py"),
    *("-k", "trainer or generates or core-own-qwen3"),
)
INSTALLS = ("wheel", "git")
MAIN_JOBS = (
    "scripts/unfreezing/job.yaml",
    "cases/gate/gate-own-gpt.yaml",
    "cases/gate/gate-own-conformer-sequential.yaml",
)
"""Cases that need nothing but torch: a script, a model of fixed shapes, and one with a length file."""


class Failed(Exception):
    """A step did not succeed."""


def call(*command: str | Path, folder: Path = ROOT) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise Failed(
            f"`{' '.join(map(str, command))}` exited with {done.returncode}\n{(done.stdout + done.stderr)[-3000:]}"
        )
    return done.stdout


def copy_tree(to: Path) -> Path:
    """The working tree without what git ignores, so that a build leaves the checkout alone."""
    for name in call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"):
        if (ROOT / name).is_file():
            (to / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, to / name)
    return to


class Environment:
    def __init__(self, folder: Path) -> None:
        self.folder, self.python = folder, folder / "venv" / "bin" / "python"
        venv.create(folder / "venv", with_pip=True)

    def pip(self, *arguments: str | Path) -> str:
        return call(self.python, "-m", "pip", *arguments, folder=self.folder)

    def exact(self, requirement: str) -> str:
        """Names the newest release outright, so that pip cannot quietly settle for an older one."""
        if not requirement.endswith(NEWEST):
            return requirement
        name = requirement.removesuffix(NEWEST)
        return name + "==" + re.findall(r"\((.+)\)", self.pip("index", "versions", name))[0]

    def versions(self) -> str:
        return ", ".join(re.findall(r"^(?:torch|transformers)==.*", self.pip("list", "--format=freeze"), re.MULTILINE))


def run_tests(requirements: tuple[str, ...], environment: Environment) -> None:
    source = copy_tree(environment.folder / "source")
    environment.pip("install", *map(environment.exact, requirements), "--editable", f"{source}[huggingface,data]")
    # Whatever is installed next must leave these as they are.
    pinned = environment.versions().split(", ")
    # torchvision's usual wheels do not import beside a CPU build of torch, and timm needs torchvision.
    if any(requirement.startswith("torchvision") for requirement in requirements):
        environment.pip("install", *pinned, "--editable", f"{source}[dev]")
    else:
        environment.pip("install", *pinned, "pytest", "pytest-xdist", "hypothesis", "diffusers")
    call(environment.python, "-m", "compileall", "-q", "oomcheck", "tools", folder=source)
    command = [environment.python, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "4", "--dist", "loadfile"]
    if subprocess.run(command, cwd=source).returncode:
        raise Failed(f"tests fail with {environment.versions()}")


def run_smoke_tests(environment: Environment) -> None:
    own = Path(sysconfig.get_path("purelib"))
    (environment.folder / "venv" / own.relative_to(sys.prefix) / "main.pth").write_text(f"{own}\n{ROOT}\n")
    environment.pip("install", VERSIONS["transformers-4.57"][-1], "accelerate", "datasets", "kernels", "peft")
    # The plugins among the borrowed packages may need the newer libraries.
    command = ["env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", str(environment.python), "-m", "pytest", "-q", *SMOKE_TESTS]
    if subprocess.run(command, cwd=ROOT).returncode:
        raise Failed(f"tests fail with {environment.versions()}")


def check_install(way: str, extra: list[str], environment: Environment) -> None:
    """`git` installs the last commit, and `wheel` the working tree."""
    folder, package = environment.folder, f"git+{ROOT.as_uri()}"
    if way == "wheel":
        environment.pip("wheel", "--no-deps", "--wheel-dir", folder, copy_tree(folder / "source"))
        shutil.rmtree(folder / "source")
        package = str(next(folder.glob("oomcheck-*.whl")))
    environment.pip("install", package, *(extra or [CPU_TORCH]))
    reference = shutil.copytree(ROOT / "tools/reference", folder / "jobs", ignore=shutil.ignore_patterns("lengths"))
    outside = ["env", "-C", folder, "-u", "PYTHONPATH", f"OOMCHECK_CACHE_DIR={folder / 'cache'}"]
    for name in MAIN_JOBS:
        command = [*map(str, outside), str(environment.python.with_name("oomcheck"))]
        if faults := judge(reference / name, command).faults:
            raise Failed(f"{name}: {'; '.join(faults)}")


def run(name: str, folder: Path, extra: list[str]) -> tuple[bool, str]:
    try:
        environment = Environment(folder)
        if name in INSTALLS:
            check_install(name, extra, environment)
        elif name == "smoke":
            run_smoke_tests(environment)
        else:
            run_tests(VERSIONS[name], environment)
        return True, environment.versions()
    except Failed as failure:
        print(failure, flush=True)
        return False, str(failure).splitlines()[0]


def main() -> None:
    names = ["smoke", *INSTALLS, *VERSIONS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(names))
    parser.add_argument("--keep", action="store_true", help="keep each environment, to look into a failure")
    parser.add_argument(
        "--with",
        dest="extra",
        action="append",
        default=[],
        metavar="REQUIREMENT",
        help="for `wheel` and `git`, install this in place of the CPU build of torch",
    )
    options, outcomes = parser.parse_args(), []
    if unknown := set(options.names) - set(names):
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(names)}")
    for name in options.names or names:
        started, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix=f"oomcheck-{name}-"))
        print(f"{name}, in {folder}", flush=True)
        try:
            passed, detail = run(name, folder, options.extra)
        finally:
            if not options.keep:
                shutil.rmtree(folder)
        outcomes.append(
            (passed, f"{'ok' if passed else 'FAIL':4} {name:20} {time.monotonic() - started:5.0f} s  {detail}")
        )
    print("\n".join(line for _, line in outcomes))
    sys.exit(not all(passed for passed, _ in outcomes))


if __name__ == "__main__":
    main()
