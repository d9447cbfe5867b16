"""Whatever a model does to the worker process, the caller gets an answer that names the user's line."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from analysis import scripted, toy

from oomcheck.config import load_config, wire
from oomcheck.errors import InputError
from oomcheck.worker import client
from oomcheck.worker.client import Tracer

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")


def check(folder, code, more="", **options):
    with Tracer(None, scripted.ENTRY) as tracer:
        return toy.check(load_config(scripted.write_job(folder, code, more=more)), source=tracer, **options)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_a_trace_survives_the_pipe(tmp_path):
    through_worker = check(tmp_path, "def build():\n    return {'layers': 3}\n", search=True, details=True)
    direct = toy.check(toy.config(layers=3), search=True)
    assert through_worker.to_dict() == {**direct.to_dict(), "config": str(tmp_path / "job.yaml")}


@pytest.mark.parametrize("args", [{}, {"refuses_batch": 2}])
def test_a_batch_of_one_and_the_search_above_it_are_traced_side_by_side(tmp_path, monkeypatch, args):
    monkeypatch.setattr(client, "cores", lambda: 2)
    code = f"import os\ndef build():\n    open(f'{tmp_path}/{{os.getpid()}}.pid', 'w').close()\n    return {args}\n"
    job = load_config(scripted.write_job(tmp_path, code), {"batch_size": 1})
    with Tracer(None, scripted.ENTRY) as tracer:
        result = toy.check(job, source=tracer, search=True)
    direct = toy.check(toy.config({"batch_size": 1}, **args), search=True)
    assert result.to_dict() == {**direct.to_dict(), "config": str(job.path)}
    workers = [int(path.stem) for path in tmp_path.glob("*.pid")]
    assert len(workers) >= 2
    assert wait_for(lambda: not any(map(is_running, workers)))


def test_what_the_model_prints_goes_to_standard_error(tmp_path, capfd):
    code = "import os, sys\ndef build():\n    print('{python}')\n    os.write(1, b'native')\n    sys.stdin.read()\n"
    assert check(tmp_path, code).verdict == "fits"
    out, err = capfd.readouterr()
    assert out == ""
    assert "{python}" in err
    assert "native" in err


@pytest.mark.parametrize(
    ("statement", "said"),
    [
        ("raise ValueError('bad width')", "ValueError: bad width"),
        ("json.loads('{')", "JSONDecodeError"),
        ("sys.exit(0)", "SystemExit"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("os._exit(7)", "exit code 7"),
        ("os._exit(0)", "exit code 0"),
        pytest.param("ctypes.string_at(0)", "crashed", marks=posix),
        pytest.param("os.abort()", "crashed", marks=posix),
    ],
)
def test_a_model_that_stops_gives_unknown_with_its_line(tmp_path, statement, said):
    result = check(tmp_path, f"import ctypes, json, os, sys\ndef build():\n    {statement}\n")
    assert (result.verdict, result.exit_code()) == ("unknown", 3)
    assert f"{tmp_path / 'net.py'}:3" in result.reason
    assert said in result.reason
    assert result.advice
    assert result.peak_allocated_bytes is None


@pytest.mark.parametrize("statement", ["time.sleep(600)", "re.match('(a+)+$', 'a' * 99 + 'b')"])
def test_a_model_that_hangs_gives_unknown_with_its_line(tmp_path, statement):
    result = check(tmp_path, f"import re, time\ndef build():\n    {statement}\n", "trace_timeout: 1")
    assert result.verdict == "unknown"
    assert "net.py:3" in result.reason
    assert "trace_timeout" in result.advice


@posix
def test_a_worker_that_cannot_even_time_itself_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "GRACE_SECONDS", 0.1)
    code = "import os, signal\ndef build():\n    os.kill(os.getpid(), signal.SIGSTOP)\n"
    assert "still running" in check(tmp_path, code, "trace_timeout: 0.5").reason


@posix
def test_a_killed_worker_points_to_host_memory(tmp_path):
    assert "host memory" in check(tmp_path, "import os\ndef build():\n    os.kill(os.getpid(), 9)\n").reason


@posix
def test_a_crash_is_seen_although_a_child_holds_the_pipe(tmp_path):
    code = "import os, time\ndef build():\n    if not os.fork():\n        time.sleep(600)\n    os.abort()\n"
    assert "crashed" in check(tmp_path, code).reason


def test_bad_input_found_in_the_worker_keeps_its_key(tmp_path):
    with pytest.raises(InputError) as raised:
        check(tmp_path, "def biuld():\n    pass\n")
    assert raised.value.key == "model.factory"


def test_a_tracer_that_cannot_be_imported_gives_unknown():
    with Tracer(None, "no_such_module:trace") as tracer:
        assert "could not start" in toy.check(toy.config(), source=tracer).reason


def test_the_worker_sees_no_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert (
        check(tmp_path, "import os\ndef build():\n    assert not os.getenv('CUDA_VISIBLE_DEVICES')\n").verdict == "fits"
    )


@posix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_no_worker_outlives_an_interrupted_caller(tmp_path, number):
    marker = tmp_path / "pid"
    code = f"import os, time\ndef build():\n    os.symlink(str(os.getpid()), {str(marker)!r})\n    time.sleep(600)\n"
    caller = (
        "import signal, sys\nfrom analysis import scripted, toy\nfrom oomcheck.config import load_config\n"
        "from oomcheck.worker.client import Tracer\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "try:\n    with Tracer(None, scripted.ENTRY) as tracer:\n"
        "        toy.check(load_config(sys.argv[1]), source=tracer)\nexcept KeyboardInterrupt:\n    sys.exit(130)\n"
    )
    command = [sys.executable, "-c", caller, str(scripted.write_job(tmp_path, code))]
    with subprocess.Popen(command, cwd=Path(__file__).parent, stderr=subprocess.PIPE, text=True) as process:
        assert wait_for(marker.is_symlink)
        process.send_signal(number)
        assert process.communicate(timeout=60)[1] == ""
    assert wait_for(lambda: not is_running(int(os.readlink(marker))))


def test_settings_keep_tuples_and_keys_on_the_wire():
    value = {"sizes": (1, [2, (3,)]), "labels": {0: "a", (1, 2): None}}
    assert wire.decode(wire.encode(value)) == value


def test_an_object_among_the_settings_is_refused_by_its_key():
    with pytest.raises(InputError) as raised:
        wire.encode({"model": {"args": {"layer": object()}}})
    assert raised.value.key == "model.args.layer"
