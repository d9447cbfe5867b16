import contextlib
import os
import sys
import time

import pytest
from mock import ROOT

from oomcheck import InputError


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("raise ValueError('no such split')", "ValueError"),
        ("raise SystemExit(3)", "exited"),
        ("input('Go on? ')", "waits for input"),
        ("import absent_package", "absent_package"),
        ("import time; time.sleep(600)", "seconds"),
    ],
)
def test_a_script_that_stops_is_unknown_with_its_line_and_output(check_script, code, said):
    result = check_script(f"print('last words', flush=True)\n{code}\n", trace_timeout=4 if "sleep" in code else 240)
    assert result.verdict == "unknown"
    assert said in result.reason
    assert "train.py:19" in result.reason
    assert "last words" in result.advice


@pytest.mark.parametrize(
    "code",
    [
        "model(torch.zeros(4, 64).cuda())",
        "for (x,) in loader:\n    train(x)\n    raise SystemExit",
        "for (x,) in loader:\n    train(x)\n    import os; os._exit(0)",
        "for step, (x,) in enumerate(loader):\n    train(x)\n    if step == 70:\n        raise RuntimeError",
    ],
)
def test_a_script_that_never_finishes_its_training_never_fits(check_script, code):
    assert check_script(code).verdict == "unknown"


def test_a_missing_script_is_bad_input(check_script):
    with pytest.raises(InputError, match=r"absent\.py"):
        check_script("", command="python absent.py")


def test_no_process_outlives_a_kill(tmp_path):
    psutil = pytest.importorskip("psutil")
    (tmp_path / "train.py").write_text("import subprocess\nsubprocess.run(['sleep', '600'])\n")
    command = [sys.executable, "-m", "oomcheck", "run", "--gpu", "t4", "--no-cache", "--", "python", "train.py"]
    process = psutil.Popen(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(ROOT)})

    def is_sleeping():
        with contextlib.suppress(psutil.Error):
            return any(child.name() == "sleep" for child in process.children(recursive=True))

    while not is_sleeping():
        assert process.poll() is None
        time.sleep(0.1)
    family = process.children(recursive=True)
    process.kill()
    _, alive = psutil.wait_procs(family, timeout=30)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
