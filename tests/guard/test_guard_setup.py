import os
import subprocess
import sys

import psutil
import pytest

from oomcheck.errors import InputError
from oomcheck.guard import strongest_guard, wrap_command
from oomcheck.guard.mounts import folders_to_cover, mounted


def test_the_environment_lowers_the_guard(monkeypatch):
    monkeypatch.setenv("OOMCHECK_GUARD", "none")
    assert strongest_guard() is None
    monkeypatch.setenv("OOMCHECK_GUARD", "landlock")
    assert strongest_guard() != "overlay"
    monkeypatch.setenv("OOMCHECK_GUARD", "landlok")
    with pytest.raises(InputError, match="Did you mean `landlock`"):
        strongest_guard()


def test_a_folder_with_a_mount_inside_is_covered_piece_by_piece(tmp_path):
    for name in ("plain", "home/code", "home/my data", "home/archive"):
        (tmp_path / name).mkdir(parents=True)
    table = f"1 0 8:1 / {tmp_path}/home/my\\040data rw - nfs a rw\n2 0 8:2 / {tmp_path}/home/archive ro - ext4 b ro"
    covered = folders_to_cover(mounted(table), [], str(tmp_path))
    assert covered == [str(tmp_path / name) for name in ("home/code", "home/my data", "plain")]


def test_nothing_is_left_after_the_worker_is_killed(main_worker):
    command = main_worker.command("print(guard.scratch, flush=True); sys.stdin.read()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=main_worker.project, env=main_worker.environment, **pipes) as worker:
        scratch = worker.stdout.readline().strip()
        children = psutil.Process(worker.pid).children()
        (keeper,) = [child for child in children if "guard.keeper" in " ".join(child.cmdline())]
        assert os.path.isdir(scratch)
        worker.kill()
    for _ in range(600):
        if psutil.wait_procs([keeper], 0.1)[0] or keeper.status() == psutil.STATUS_ZOMBIE:
            break
    assert not os.path.exists(scratch)


def test_macos_starts_the_worker_under_sandbox_exec(unguarded_worker, tmp_path):
    stand_in = tmp_path / "sandbox-exec"
    stand_in.write_text('#!/bin/sh\necho "$2"; shift 2; exec "$@"\n')
    stand_in.chmod(0o755)
    unguarded_worker.environment["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    unguarded_worker.kind, unguarded_worker.prefix = "sandbox-exec", wrap_command("sandbox-exec", [])
    printed = " ".join(unguarded_worker.run("os.remove('notes.txt'); print(*guard.assumptions)"))
    assert "(deny file-write*)" in printed
    assert "untested" in printed
    assert wrap_command("overlay", [sys.executable]) == [sys.executable]
