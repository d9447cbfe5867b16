import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from oomcheck.guard import kinds, landlock, seccomp

HERE = Path(__file__).parent
WITHOUT_ADMIN = ["setpriv", "--bounding-set=-sys_admin"]


class Worker:
    """Runs scripts under one kind of guard, in a project that has old checkpoints."""

    def __init__(self, root, kind, abi="", prefix=()):
        self.root, self.kind, self.abi, self.prefix = root, kind, abi, list(prefix)
        self.project, self.home = root / "project", root / "home"
        for name in ("project/out/checkpoint-1/model.bin", "project/notes.txt", "home/.netrc", "elsewhere/data.txt"):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text("real")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "XDG_"))}
        self.environment = inherited | {"HOME": str(self.home), "PYTHONPATH": str(HERE.parent.parent)}

    def command(self, *scripts, network=False, imports=""):
        options = [self.kind, "network" if network else "", self.abi, imports]
        return [*self.prefix, sys.executable, str(HERE / "guarded_worker.py"), *options, *map(textwrap.dedent, scripts)]

    def run(self, *scripts, **options):
        """Returns the words that the scripts print, having checked that they succeeded and changed no file."""
        before = self.files()
        command = self.command(*scripts, **options)
        done = subprocess.run(
            command, cwd=self.project, env=self.environment, capture_output=True, text=True, timeout=120
        )
        assert self.files() == before
        assert done.returncode == 0, done.stderr[-6000:]
        return done.stdout.split()

    def files(self):
        return {
            path: (status.st_mode, status.st_mtime_ns, status.st_ctime_ns, path.is_file() and path.read_bytes())
            for path in self.root.rglob("*")
            for status in [path.lstat()]
        }


def make_worker(root, way, hub):
    if sys.platform != "linux":
        pytest.skip("these guards need Linux")
    if way.startswith("overlay") and not kinds._overlays_work():
        pytest.skip("this system allows no overlay in a namespace")
    if way.startswith("landlock") and not (landlock.abi() and seccomp.is_available()):
        pytest.skip("this kernel lacks Landlock or seccomp")
    if way in ("seccomp", "mounts") and not kinds._works(way):
        pytest.skip(f"this system has no {way} guard")
    if way == "overlay-as-user":
        trial = [*WITHOUT_ADMIN, "unshare", "-Urm", "true"]
        if os.geteuid() or not shutil.which("setpriv") or subprocess.run(trial, capture_output=True).returncode:
            pytest.skip("only root has a second way to an overlay, and it needs setpriv and user namespaces")
        worker = Worker(root, "overlay", prefix=WITHOUT_ADMIN)
    else:
        worker = Worker(root, *way.split("-"))
    worker.environment["HF_ENDPOINT"] = hub.url
    return worker


@pytest.fixture(params=["overlay", "overlay-as-user", "landlock", "landlock-1", "seccomp", "mounts"])
def worker(request, tmp_path, hub):
    """Each way that the kernel guards. `landlock-1` uses only what the first Landlock had."""
    return make_worker(tmp_path, request.param, hub)


@pytest.fixture(params=["overlay", "landlock"])
def main_worker(request, tmp_path, hub):
    """The two main ways, for tests that import large libraries."""
    return make_worker(tmp_path, request.param, hub)


@pytest.fixture
def unguarded_worker(tmp_path, hub):
    return make_worker(tmp_path, "none", hub)


@pytest.fixture
def staged():
    """A file directly in /dev/shm and one in a folder there, which the test must leave as they are."""
    if not os.access("/dev/shm", os.W_OK):
        pytest.skip("this system has no /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        paths = [Path(f"{folder}.bin"), Path(folder, "data.bin")]
        for path in paths:
            path.write_text("real")

        def state():
            return [(path.read_text(), path.stat().st_ctime_ns) for path in paths], os.listdir(folder)

        before = state()
        try:
            yield [str(path) for path in paths]
            assert state() == before
        finally:
            paths[0].unlink(missing_ok=True)


class Recorder(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path, self.headers["Authorization"]))
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        status, headers, body = self.server.pages.get(self.path, (404, {"X-Error-Code": "EntryNotFound"}, b""))
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


def serve():
    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.requests, server.pages, server.url = [], {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub():
    """A loopback server that stands for the model hub. It serves `pages` and records `requests`."""
    yield from serve()


@pytest.fixture
def other_server():
    yield from serve()
