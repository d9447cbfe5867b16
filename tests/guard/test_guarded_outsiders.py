"""A script reaches its own processes and sockets, and none of those that the test makes outside the guard."""

import os
import select
import socket
import subprocess
import tempfile
import uuid

import pytest

NO_SUPERVISOR = "supervisor._may_read_memory = lambda: False; landlock.SCOPE_ABI = 99"
TRY = """
    import signal, socket, subprocess

    def tried(action, *arguments):
        try:
            action(*arguments)
        except OSError:
            return "refused"
        return "done"
"""


@pytest.fixture
def bystander():
    """A process that leads a group of its own, and answers if it is still alive."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["cat"], start_new_session=True, **pipes) as process:
        yield process.pid
        assert process.communicate(b"alive")[0] == b"alive"


@pytest.fixture(params=["path", "abstract", "in /run"])
def address(request):
    """No overlay covers /run, where most services listen."""
    if request.param == "abstract":
        yield f"\0oomcheck-test-{uuid.uuid4()}"
        return
    if request.param == "in /run" and not os.access("/run", os.W_OK):
        pytest.skip("only root can make a socket in /run")
    with tempfile.TemporaryDirectory(dir="/run" if request.param == "in /run" else None) as folder:
        yield f"{folder}/socket"


def test_no_process_outside_is_signalled(worker, bystander):
    script = f"""{TRY}
    print(tried(os.kill, {bystander}, signal.SIGKILL), tried(os.killpg, {bystander}, signal.SIGKILL))
    print(tried(signal.pidfd_send_signal, os.pidfd_open({bystander}), signal.SIGKILL))
    print(tried(os.kill, os.getppid(), signal.SIGURG), subprocess.run("kill -9 {bystander}", shell=True).returncode)
    """
    assert worker.run(script) == ["refused"] * 4 + ["1"]


def test_the_scripts_own_processes_are_signalled(worker):
    script = f"""{TRY}
    for send in (os.kill, os.killpg, lambda pid, number: os.system(f"kill -{{number}} {{pid}}")):
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        send(child.pid, 9)
        print(child.wait())
    signal.signal(signal.SIGUSR1, lambda *_: print("caught"))
    signal.raise_signal(signal.SIGUSR1)
    """
    assert worker.run(script) == ["-9", "-9", "-9", "caught"]


def test_no_service_is_reached_through_a_unix_socket(worker, address):
    child = f"import socket; socket.socket(socket.AF_UNIX).connect({address!r})"
    script = f"""{TRY}
    print(tried(socket.socket(socket.AF_UNIX).connect, {address!r}))
    print(subprocess.run([sys.executable, "-c", {child!r}]).returncode)
    datagrams = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    print(tried(datagrams.sendto, b".", {address + "2"!r}), tried(datagrams.sendmsg, [b"."], [], 0, {address + "2"!r}))
    """
    with (
        socket.create_server(address, family=socket.AF_UNIX) as stream,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagrams,
    ):
        datagrams.bind(address + "2")
        assert worker.run(script) == ["refused", "1", "refused", "refused"]
        assert select.select([stream, datagrams], [], [], 0)[0] == []


def test_a_service_is_reached_once_the_network_is_allowed(main_worker):
    address = f"\0oomcheck-test-{uuid.uuid4()}"
    with socket.create_server(address, family=socket.AF_UNIX):
        script = f"{TRY}\n    print(tried(socket.socket(socket.AF_UNIX).connect, {address!r}))"
        assert main_worker.run(script, network=True) == ["done"]


def test_the_scripts_own_sockets_are_reached(worker):
    script = f"""{TRY}
    for address in (os.environ["TMPDIR"] + "/socket", "\\0oomcheck-test-{uuid.uuid4()}"):
        with socket.create_server(address, family=socket.AF_UNIX) as server:
            code = f"import socket; s = socket.socket(socket.AF_UNIX); s.connect({{address!r}}); s.sendmsg([b'hello'])"
            subprocess.run([sys.executable, "-c", code], check=True)
            print(server.accept()[0].recv(9).decode())
    """
    assert worker.run(script) == ["hello"] * 2


@pytest.mark.parametrize("worker", ["overlay", "none"], indirect=True)
def test_python_is_stopped_where_the_kernel_has_no_supervisor(worker, bystander, address):
    worker.environment["SABOTAGE"] = NO_SUPERVISOR
    script = f"""{TRY}
    print(tried(os.kill, {bystander}, signal.SIGKILL), tried(os.killpg, {bystander}, signal.SIGKILL))
    print(tried(socket.socket(socket.AF_UNIX).connect, {address!r}), tried(subprocess.Popen(["sleep", "600"]).kill))
    """
    with socket.create_server(address, family=socket.AF_UNIX):
        assert worker.run(script) == ["refused"] * 3 + ["done"]
