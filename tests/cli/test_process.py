"""The command as a process: terminals, pipes and signals."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("installed")
VERDICT_ALONE = ("--no-search", "--no-remedies")
RUN = ["oomcheck", "run", "fits.yaml"]
HANGING = """
import os, pathlib, time
def build():
    pathlib.Path("pid.tmp").write_text(str(os.getpid()))
    os.rename("pid.tmp", "pid")
    time.sleep(60)
"""


def on_terminal(**variables):
    ours, theirs = pty.openpty()
    with subprocess.Popen(RUN, stdout=theirs, stderr=theirs, env={**os.environ, **variables}):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 65536):
                shown += chunk
    os.close(ours)
    return shown.decode()


def test_a_terminal_gets_progress_and_colour_unless_it_declines():
    coloured = on_terminal()
    assert "Searching" in coloured and "\x1b[" in coloured.rpartition("FITS")[2]
    assert coloured.index("FITS") < coloured.rindex("Searching"), "the verdict does not wait for the searches"
    assert "\x1b" not in on_terminal(NO_COLOR="1").rpartition("FITS")[2]


def test_a_pipe_gets_plain_text_in_any_encoding():
    ran = subprocess.run(RUN, capture_output=True, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert ran.returncode == 0 and ran.stderr.startswith(b"FITS  The job needs") and ran.stderr.count(b"\n") == 1
    assert ran.stdout.startswith(b"FITS") and b"\x1b" not in ran.stdout and b"\\" not in ran.stdout


def test_json_is_alone_on_stdout_and_a_cached_rerun_needs_neither_the_model_nor_torch():
    Path("net.py").write_text("def build():\n    print('building')\n")
    listing = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    first = subprocess.run([*RUN, "-f", "json"], capture_output=True, text=True, env=listing)
    assert json.loads(first.stdout)["verdict"] == "fits" and "building" in first.stderr
    again = subprocess.run([*RUN, "-f", "json"], capture_output=True, text=True, env=listing)
    imported = {line.rpartition("|")[2].strip() for line in again.stderr.splitlines()}
    assert again.stdout == first.stdout and "typer" in imported and not imported & {"torch", "building"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_worker_traceback_or_file(number):
    Path("net.py").write_text(HANGING)
    with subprocess.Popen(
        [*RUN, "--output", "a.json"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as process:
        while not Path("pid").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(number)
        assert (process.communicate(timeout=20)[1], process.returncode) == (b"", 128 + number)
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)
    assert not [*Path().glob("a.json"), *Path().glob(".*.tmp")]


def test_a_closed_pipe_ends_quietly_after_the_files_are_written():
    reader, writer = os.pipe()
    os.close(reader)
    ran = subprocess.run([*RUN, *VERDICT_ALONE, "--also", "json=a.json"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ran.returncode, ran.stderr) == (141, b"")
    assert json.loads(Path("a.json").read_text())["verdict"] == "fits"


NOISY = """
import logging, os, sys, warnings, asyncio.log
def build():
    warnings.warn("a library's warning")
    library = logging.getLogger("library")
    library.handle(library.makeRecord("library", logging.WARNING, asyncio.log.__file__, 1, "loss_type", (), None))
    library.handle(library.makeRecord("library", logging.ERROR, asyncio.log.__file__, 1, "a real fault", (), None))
    logging.warning("the user's own")
    print("::error::printed", flush=True)
    os.write(2, b" :")
    os.write(2, b":error::native\\n")
"""


def test_libraries_are_quiet_and_the_users_prints_command_nothing():
    Path("net.py").write_text(NOISY)
    said = subprocess.run([*RUN, *VERDICT_ALONE], capture_output=True, text=True).stderr
    assert said.splitlines() == [
        "a real fault",
        "WARNING:root:the user's own",
        ":\\:error::printed",
        " :\\:error::native",
    ]


SLOW_AT_OTHER_SIZES = """
import sys, time, torch
size = int(sys.argv[1])
if size != 64:
    time.sleep(600)
net = torch.nn.Linear(8, 2**22).cuda()
optimizer = torch.optim.SGD(net.parameters())
for _ in range(3):
    net(torch.ones(size, 8, device="cuda")).square().sum().backward()
    optimizer.step()
"""


def test_a_pipe_gets_the_verdict_before_the_search_and_a_stop_prints_the_report():
    Path("train.py").write_text(SLOW_AT_OTHER_SIZES)
    flags = ["--gpu", "gtx-1650", "--unguarded", "-b", "64", "-f", "json", "--", "python", "train.py", "{batch_size}"]
    with subprocess.Popen([*RUN[: RUN.index("run") + 1], *flags], stdout=-1, stderr=-1, text=True) as process:
        assert process.stderr.readline().startswith("OOM  At step 1")
        process.terminate()
        report = json.loads(process.communicate(timeout=60)[0])
    assert process.returncode == 143 and report["verdict"] == "oom" and "was stopped" in report["notes"][0]
