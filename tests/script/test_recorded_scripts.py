"""Scripts that were run to their end on the mock GPU, with what they measured there."""

import json
import shutil
from pathlib import Path

import pytest
from checking import checked

FOLDER = Path(__file__).resolve().parents[2] / "tools" / "reference" / "scripts"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", sorted(path.parent.name for path in FOLDER.glob("*/answer.json")))
def test_a_script_gets_its_recorded_answer_and_its_folder_stays_as_it_was(name, tmp_path):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    answer, before = json.loads((folder / "answer.json").read_text()), contents(folder)
    result = checked(str(folder / "job.yaml"))
    assert (result.verdict, result.doubts) == (answer.get("verdict", "fits"), [])
    assert result.peak_allocated_bytes == pytest.approx(answer["peak_allocated_bytes"], rel=0.02)
    if "failure_step" in answer:
        assert result.failure.step == answer["failure_step"]
    else:
        assert result.peak_reserved_bytes == pytest.approx(answer["peak_reserved_bytes"], rel=0.05)
    assert contents(folder) == before
