import os
import subprocess
import sys
import tempfile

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


def as_on_macos(worker, folder, body):
    stand_in = folder / "sandbox-exec"
    stand_in.write_text(f'#!/bin/sh\necho "$2"; shift 2\n{body}\n')
    stand_in.chmod(0o755)
    worker.environment["PATH"] = f"{folder}:{os.environ['PATH']}"
    worker.kind, worker.prefix = "sandbox-exec", wrap_command("sandbox-exec", [])


def test_macos_starts_the_worker_under_sandbox_exec(unguarded_worker, tmp_path):
    as_on_macos(unguarded_worker, tmp_path, 'case "$*" in *guard.canary*) ;; *) exec "$@";; esac')
    printed = " ".join(unguarded_worker.run("os.remove('notes.txt'); print(*guard.assumptions)"))
    assert "(deny file-write*)" in printed
    assert "(deny signal)" in printed
    assert "untested" in printed
    assert wrap_command("overlay", [sys.executable]) == [sys.executable]


def refusal(worker, sabotage=""):
    worker.environment["SABOTAGE"] = sabotage
    command = worker.command("print('the script ran')")
    done = subprocess.run(command, cwd=worker.project, env=worker.environment, capture_output=True, text=True)
    assert "the script ran" not in done.stdout
    assert "OOMCHECK_GUARD=none" in done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("body", "faults"),
    [
        ('exec "$@"', ["was changed", "Unix socket", "TCP port", "signalled"]),
        ("exit 65", ["ended with the status 65"]),
    ],
    ids=["stops nothing", "rejects the profile"],
)
def test_a_sandbox_that_fails_its_canary_is_refused(unguarded_worker, tmp_path, body, faults):
    as_on_macos(unguarded_worker, tmp_path, body)
    said = refusal(unguarded_worker)
    assert [fault for fault in faults if fault not in said] == []


@pytest.mark.parametrize(
    ("sabotage", "fault"),
    [
        ("overlay._cover = overlay._set_read_only = landlock.restrict = lambda *_, **__: True", "was changed"),
        (
            "outsiders.Sockets.check = lambda *_: None; mounts._SYSTEM_FOLDERS += (tempfile.gettempdir(),)",
            "Unix socket",
        ),
        ("outsiders.Signals.check = lambda *_: None; landlock.SCOPE_ABI = 99", "signalled"),
        (
            "def install(*_, **__): raise OSError(16, 'busy')\nfilters.install = install; landlock.restrict = install",
            "busy",
        ),
    ],
    ids=["files", "sockets", "signals", "set-up"],
)
def test_a_guard_that_fails_its_canary_is_refused(main_worker, sabotage, fault):
    if "_SYSTEM_FOLDERS" in sabotage and main_worker.kind == "overlay" and tempfile.gettempdir() != "/tmp":
        pytest.skip("an overlay hides the canary's socket")
    assert fault in refusal(main_worker, sabotage)
