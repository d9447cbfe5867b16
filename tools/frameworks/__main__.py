"""Checks a small job in each framework, and writes the table of docs/scripts.md.

Usage: python -m tools.frameworks [NAME...]

Each framework is installed into an environment of its own, which borrows this one's torch unless it needs an
older one. The jobs need no model hub.
Exits 1 if a job gets no verdict, has a doubt, or takes over two minutes.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from tools import markdown
from tools.frameworks.materials import write_materials
from tools.zoo import answers

HERE = Path(__file__).parent
RESULTS = HERE / "results.json"
SECONDS = 120
_BATCHES = "--per_device_train_batch_size 8 --num_train_epochs 1 --report_to none --output_dir out"


class Job(NamedTuple):
    package: str
    command: str
    """It runs beside the files of `jobs/` and the materials."""
    needs: tuple[str, ...] = ()


JOBS = {
    "TRL": Job("trl", f"trl sft --model_name_or_path model --dataset_name chat {_BATCHES}"),
    "Lightning": Job(
        "lightning", "python with_lightning.py fit --config lightning.yaml", ("jsonargparse[signatures]<5",)
    ),
    "DeepSpeed": Job("deepspeed", "deepspeed --num_gpus 2 with_deepspeed.py"),
    "LLaMA-Factory": Job("llamafactory", "llamafactory-cli train llamafactory.yaml", ("kernels<0.13",)),
    # It allows no later torch, and `===` keeps out a CPU build, which torchvision's wheel does not match.
    "axolotl": Job("axolotl", "axolotl train axolotl.yaml", ("torch===2.13.0", "torchvision==0.28.0")),
    "Unsloth": Job("unsloth", "python with_unsloth.py"),
    "ms-swift": Job(
        "ms-swift", f"swift sft --model model --model_type qwen2 --template qwen --dataset chat/train.jsonl {_BATCHES}"
    ),
    "torchtune": Job("torchtune", "tune run lora_finetune_single_device --config torchtune.yaml", ("torchao<0.14",)),
    "Keras": Job("keras", "KERAS_BACKEND=torch python with_keras.py"),
    "Ultralytics": Job("ultralytics", "yolo train model=yolov8n.yaml data=boxes.yaml epochs=3 imgsz=320 amp=False"),
    "MONAI": Job("monai", "python with_monai.py"),
}
_NO_TELEMETRY = ("AXOLOTL_DO_NOT_TRACK=1", "UNSLOTH_DISABLE_STATISTICS=1", "YOLO_OFFLINE=true", "HF_HUB_OFFLINE=1")


def environment(folder: Path, job: Job) -> Path:
    """Installs the job's framework, unless the folder has been used before, and gives its Python."""
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder)
        own = Path(sysconfig.get_path("purelib"))
        (folder / own.relative_to(sys.prefix) / "main.pth").write_text(f"{own}\n{HERE.parents[1]}\n")
        has_own_torch = any(each.startswith("torch==") for each in job.needs)
        wanted = job.package, *job.needs, *([] if has_own_torch else [f"torch=={version('torch')}"])
        subprocess.run([python, "-m", "pip", "install", "-q", *wanted], check=True)
    return python


def check(job: Job, python: Path, folder: Path) -> dict[str, object]:
    asking = f"from importlib.metadata import version; print(version({job.package!r}))"
    release = subprocess.check_output([python, "-c", asking], text=True).strip()
    flags = ["--gpu", "a100-40gb", "--no-cache", "--no-search", "--no-remedies", "-f", "json"]
    search = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"  # for the programs that it borrows
    words = ["env", search, *_NO_TELEMETRY, "timeout", str(2 * SECONDS), python, "-m", "oomcheck", "run", *flags]
    started = time.monotonic()
    done = subprocess.run([*words, "--", *shlex.split(job.command)], cwd=folder, capture_output=True, text=True)
    report = json.loads(done.stdout or "{}")
    verdict, seconds = report.get("verdict"), round(time.monotonic() - started)
    print(f"{job.package} {release}: {verdict} in {seconds} s.", report.get("reason", done.stderr), flush=True)
    print(*(report.get("loop_summary") or [report.get("advice", "")]), sep="\n", end="\n\n", flush=True)
    return {"version": release, "verdict": verdict, "seconds": seconds}


def write_table() -> None:
    results, rows = answers.load(RESULTS), []
    for name in (name for name in JOBS if name in results):
        found, words = results[name], JOBS[name].command.partition(" --")[0].split()[:3]
        verdict = f"`{found['verdict']}`" if found["verdict"] else "No answer"
        rows.append((name, found["version"], f"`{' '.join(words)}`", f"{verdict}, {found['seconds']} s"))
    table = markdown.table(("Framework", "Version", "Command", "Result"), rows)
    markdown.fill(markdown.DOCS / "scripts.md", {"frameworks": table})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(JOBS))
    parser.add_argument(
        "--environments", type=Path, metavar="FOLDER", help="keep the environments here, and reuse them"
    )
    options, missed = parser.parse_args(), []
    if unknown := set(options.names) - set(JOBS):
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(JOBS)}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(HERE / "jobs", Path(scratch, "jobs")))
        write_materials(folder)
        for name in options.names or JOBS:
            job = JOBS[name]
            found = check(
                job, environment((options.environments or Path(scratch)).absolute() / job.package, job), folder
            )
            answers.save({**answers.load(RESULTS), name: found}, RESULTS)
            if found["verdict"] != "fits" or int(str(found["seconds"])) > SECONDS:
                missed.append(name)
    write_table()
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
