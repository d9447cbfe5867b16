"""The Python that trains is picked up wherever a command starts it."""

import json
import os
import subprocess
import sys
import venv

import pytest
from checking import GIB, assumes

from oomcheck import InputError
from oomcheck.guard import kinds

ROWS = """
    import sys
    for _ in range(3):
        train(torch.zeros(int(sys.argv[1]), 64))
"""
FILES = {
    "run.sh": "set -euo pipefail\nmkdir -p out/logs\npython prepare.py\nexport PYTHONPATH=.\n"
    'python train.py "$(cat out/rows)" 2>&1 | tee out/logs/log\n',
    "prepare.py": "open('out/rows', 'w').write('4096')",
    "Makefile": "train:\n\tPYTHONPATH=. python train.py 4096\n",
    "child.py": "import subprocess, sys\nsys.exit(subprocess.call([sys.executable, 'train.py', '4096']))",
    "exec.py": "import os\nos.execvp('python', ['python', 'train.py', '4096'])",
}


@pytest.fixture(autouse=True)
def files(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)


@pytest.mark.parametrize(
    "command",
    [
        "make train",
        "python child.py",
        "python exec.py",
        "pip install absent-package && PATH=$(dirname %s):$PATH && PYTHONPATH=. python -O train.py 4096",
        "python train.py $((2048 * $(python -c 'import torch; print(torch.cuda.device_count() + 1)')))",
    ],
)
def test_the_figures_are_those_of_the_python_inside(check_script, command):
    inside = check_script(ROWS, command="python train.py 4096")
    result = check_script(ROWS, command=command.replace("%s", sys.executable))
    assert (result.verdict, result.peak_allocated_bytes) == ("fits", inside.peak_allocated_bytes), result.advice
    assert result.loop.command == "train.py 4096"


@pytest.mark.parametrize("guard", kinds.ON_LINUX[:3])
def test_a_shell_script_prepares_and_logs_and_leaves_nothing(check_script, tmp_path, monkeypatch, guard):
    monkeypatch.setenv("OOMCHECK_GUARD", guard)
    result = check_script(ROWS, command="bash run.sh")
    assert (result.verdict, result.run and result.run.batch_size) == ("fits", 4096), result.advice
    assert not (tmp_path / "out").exists()


def test_the_worst_of_several_trainings_decides(check_script):
    result = check_script(ROWS, command="for rows in 8 2000000 16; do python train.py $rows; done")
    assert (result.verdict, result.loop.trainings, result.loop.command) == ("oom", 3, "train.py 2000000")


def test_an_evaluation_that_follows_is_counted(check_script, tmp_path):
    (tmp_path / "test.py").write_text("import torch\ntorch.empty(20 * 2**30, dtype=torch.uint8, device='cuda')")
    result = check_script(ROWS, command="python train.py 8 && python test.py")
    assert (result.verdict, "`test.py` trains nothing" in result.doubts[0]) == ("unknown", True)


def test_trainings_side_by_side_share_their_card(check_script):
    code = f"""
        import os, sys, time
        kept = torch.empty({8 * GIB}, dtype=torch.uint8, device="cuda")
        open(sys.argv[1], "w").close()
        while not (os.path.exists("a") and os.path.exists("b")):
            time.sleep(0.01)
        train(torch.zeros(8, 64))
    """
    result = check_script(code, command="python train.py a & python train.py b & wait")
    assert (result.verdict, "at the same time" in result.doubts[0]) == ("unknown", True)


@pytest.mark.parametrize("step", ["ssh node true", "false"])
def test_a_step_that_did_not_run_is_a_doubt(check_script, step):
    result = check_script(ROWS, command=f"python train.py 8 && {step} && python train.py 2000000")
    assert (result.verdict, result.has_figures) == ("unknown", True)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_process_that_trains_untraced_is_a_doubt(check_script, method):
    code = f"""
        import multiprocessing, torch

        def work():
            torch.nn.Linear(4, 4).cuda()(torch.zeros(4).cuda()).sum().backward()

        if __name__ == "__main__":
            (process := multiprocessing.get_context("{method}").Process(target=work)).start()
            process.join()
            work()
    """
    assert "used the GPU untraced" in check_script(code, start="").doubts[0]


def test_a_python_without_oomcheck_is_named_with_the_line_that_installs_it(check_script, tmp_path):
    venv.create(tmp_path / "other")
    where = "import site; print(site.getsitepackages()[0])"
    libraries = subprocess.check_output([tmp_path / "other/bin/python", "-c", where], text=True).strip()
    os.mkdir(f"{libraries}/torch")
    with pytest.raises(InputError, match="other/bin/python -m pip install"):
        check_script(ROWS, command="source other/bin/activate && python train.py 8")


def test_a_slurm_job_gets_its_ranks_and_reaches_no_scheduler(check_script, tmp_path):
    (tmp_path / "job.sbatch").write_text(
        "#SBATCH --nodes=2 --ntasks-per-node=4 --gres=gpu:4\nmodule load cuda\n"
        "test $(nvidia-smi -L | wc -l) = 4 && test $(scontrol show hostnames | wc -l) = 2 && srun python train.py\n"
    )
    code = """
        import os, torch
        torch.cuda.set_device(int(os.environ["SLURM_LOCALID"]))
        torch.nn.Linear(4, 4).cuda()(torch.zeros(4).cuda()).sum().backward()
    """
    result = check_script(code, start="", command="sbatch job.sbatch")
    assert (result.verdict, result.run and result.run.world_size) == ("fits", 8), result.advice


def notebook(*cells):
    return json.dumps({"nbformat": 4, "cells": [{"cell_type": "code", "source": cell} for cell in cells]})


def test_a_notebook_runs_cell_by_cell(check_script, tmp_path):
    cells = (
        "%pip install absent-package\n!apt-get install -y absent \\\n  other\n%matplotlib inline\n%env ROWS=4096",
        "%%writefile made.py\nimport os\nROWS = int(os.environ['ROWS'])",
        "from made import ROWS\nfrom train import *\ntorch.empty(2**30, dtype=torch.uint8, device='cuda')",
        "%%time\nfor _ in range(100_000):\n    train(torch.zeros(ROWS, 64))",
    )
    (tmp_path / "a.ipynb").write_text(notebook(*cells))
    result = check_script("", command="a.ipynb", rehearse=20)
    assert (result.verdict, result.run and result.run.batch_size) == ("fits", 4096), result.advice
    assert result.peak_allocated_bytes > GIB and result.loop.steps_skipped
    assert sorted(os.listdir(tmp_path)) == sorted(["a.ipynb", "train.py", *FILES])


def test_a_notebook_names_the_cell_and_line_that_fail(check_script, tmp_path):
    (tmp_path / "a.ipynb").write_text(notebook("a = 1", "\n!true\nb = a / 0"))
    assert "a.ipynb cell 2:3" in check_script("", command="a.ipynb").reason


def test_a_notebook_may_start_the_training(check_script, tmp_path):
    (tmp_path / "a.ipynb").write_text(notebook("rows = 512", "!python train.py {rows}"))
    assert assumes(check_script(ROWS, command="a.ipynb"), "`train.py 512`")


SPLIT = """
nn.DataParallel(model)(torch.zeros(2**16, 64, device="cuda")).sum().backward()
"""


@pytest.mark.parametrize(
    ("first_line", "command", "gpu"),
    [
        ("import os; os.environ['CUDA_VISIBLE_DEVICES'] = '0'", "python train.py", "2xt4"),
        ("", "CUDA_VISIBLE_DEVICES=0,1,2,3 python train.py", "1xt4"),
    ],
)
def test_a_script_has_only_the_cards_that_are_there_and_visible(check_script, first_line, command, gpu):
    start = f"{first_line}\nimport torch\nfrom torch import nn\nmodel = nn.Linear(64, 4096).cuda()"
    found = check_script(SPLIT, start=start, command=command, gpu=gpu)
    assert found.peak_allocated_bytes == check_script(SPLIT, start=start).peak_allocated_bytes


def test_each_task_of_a_slurm_array_is_checked(check_script, tmp_path):
    (tmp_path / "job.sh").write_text(
        "#!/bin/bash\n#SBATCH --gres=gpumem:20g,gpu:2\n#SBATCH --array=0-2%1\n"
        'test "$CUDA_VISIBLE_DEVICES" = 0,1 || exit 1\n'
        "ROWS=(8 131072 16)\npython train.py ${ROWS[$SLURM_ARRAY_TASK_ID]}\n"
    )
    result = check_script("import sys\ntrain(torch.zeros(int(sys.argv[1]), 64))", command="sbatch job.sh")
    assert (result.loop.trainings, result.peak_allocated_bytes > 2**30) == (3, True)
    with pytest.raises(InputError, match="array of 100 tasks"):
        check_script("", command="sbatch --array=1-100 job.sh")


def test_a_notebook_runs_what_it_chains_to_an_install(check_script, tmp_path):
    cell = {"cell_type": "code", "source": ["!pip install -q absent \\\n  more && python train.py"]}
    (tmp_path / "run.ipynb").write_text(json.dumps({"cells": [cell]}))
    assert check_script("train(torch.zeros(2**17, 64))", command="run.ipynb").peak_allocated_bytes > 2**30
