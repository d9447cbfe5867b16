import pytest

from oomcheck.config import load_config

GIB = 2**30


@pytest.mark.parametrize(
    ("lines", "flags", "card", "count", "memory"),
    [
        ("--gres=gpu:4\n#SBATCH --mem=200G  # a node", "", "auto", 4, 200 * GIB),
        ("--gres gpu:h100:8", "", "h100", 8, None),
        ("--gres=gpu:h100:8", "--gres=gpu:l4:2 -p long --mem 1024", "l4", 2, GIB),
        ("-N 2 --gpus=t4:8 --mem-per-gpu=10G", "", "t4", 4, 40 * GIB),
        ("--ntasks-per-node=2 --gpus-per-task=1 -c 4 --mem-per-cpu=1G", "", "auto", 2, 8 * GIB),
        ("--mail-type END\n#SBATCH --wckey speech\n#SBATCH --gres=gpu:4", "--mail-user me", "auto", 4, None),
        ("--ntasks=4 --ntasks-per-node=2 --gpus=8", "", "auto", 4, None),
        ("--mem=0 --exclusive\ntrue\n#SBATCH --gres=gpu:4", "", "auto", None, None),
    ],
)
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_job_describes_its_machine(tmp_path, lines, flags, card, count, memory, end):
    (tmp_path / "job.sh").write_text(f"#!/bin/bash\n#SBATCH {lines}\n", newline=end)
    settings = load_config({"command": f"sbatch {flags} job.sh --mem 5", "folder": str(tmp_path)}).settings
    assert (settings.gpu.name, settings.gpu.count, settings.host.memory) == (card, count, memory)


def test_the_name_of_a_card_can_give_their_number(tmp_path):
    (tmp_path / "job.sh").write_text("#SBATCH --gres=gpu:t4:2\n")
    gpu = load_config({"command": "sbatch job.sh", "folder": str(tmp_path)}, {"gpu.name": "8xh100"}).settings.gpu
    assert (gpu.name, gpu.count) == ("h100", 8)
