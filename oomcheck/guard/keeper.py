"""The one process outside the guard. It serves the hub relay, and removes scratch when the worker is gone."""

import contextlib
import os
import select
import socket
import subprocess
import threading

from oomcheck.guard.scratch import remove_tree
from oomcheck.guard.system import own_program

_DEFAULT_ENDPOINT = "https://huggingface.co"
_WATCH_SECONDS = 0.1
# A pass's listener keeps its network namespace alive, so old ones are closed. The control socket and the worker's stay.
_MOST_LISTENERS, _LASTING_SOCKETS = 32, 2


class Keeper:
    """Starts the process, which lives as long as the one that made it. `port` is the relay's, if there is one."""

    def __init__(self, scratch: str, *, relay: bool) -> None:
        self.port: int | None = None
        self.socket_path = f"{scratch}/relay"
        self._control, theirs = socket.socketpair()
        endpoint = (os.environ.get("HF_ENDPOINT") or _DEFAULT_ENDPOINT).rstrip("/") if relay else None
        with theirs:
            self._process = subprocess.Popen(
                own_program("keeper", os.getpid(), theirs.fileno(), scratch, endpoint),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd="/",
                start_new_session=True,  # So that it can still clean up when the worker's whole group is killed.
            )
        self.pid = self._process.pid
        if relay:
            self.listen()

    def listen(self) -> None:
        """Makes the relay answer on the loopback of the caller's network namespace, at the same port in each."""
        with socket.create_server(("127.0.0.1", self.port or 0)) as listener:
            self.port = listener.getsockname()[1]
            socket.send_fds(self._control, [b"."], [listener.fileno()])

    def listen_locally(self) -> None:
        """Makes the relay answer at `socket_path` too."""
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self.socket_path)
            listener.listen()
            socket.send_fds(self._control, [b"."], [listener.fileno()])

    def let_go(self) -> None:
        """Closes this process's line to the keeper."""
        self._control.close()

    def stop(self) -> None:
        """Ends the process, and waits for it."""
        self.let_go()
        self._process.kill()
        self._process.wait()


def main(worker: int, control_descriptor: int, scratch: str, endpoint: str | None) -> None:
    """Serves each listening socket that is sent over the control socket, until the worker ends."""
    control = socket.socket(fileno=control_descriptor)
    watched = [control]
    if endpoint:
        from oomcheck.guard.network.relay import Relay  # The worker, which imports this module too, needs no HTTP.

        os.mkdir(f"{scratch}/hub")
        relay = Relay(endpoint, f"{scratch}/hub")
    poller = select.poll()
    poller.register(control, select.POLLIN)
    # The parent is watched, not a pipe: the worker's forks would hold a pipe open.
    while os.getppid() == worker:
        ready = {descriptor for descriptor, _ in poller.poll(_WATCH_SECONDS * 1000)}
        for sock in [sock for sock in reversed(watched) if sock.fileno() in ready]:
            if sock is not control:
                with contextlib.suppress(OSError):
                    threading.Thread(target=relay.serve, args=(sock.accept()[0],), daemon=True).start()
            elif descriptors := socket.recv_fds(control, 1, 1)[1]:
                watched.append(socket.socket(fileno=descriptors[0]))
                poller.register(watched[-1], select.POLLIN)
                if len(watched) > _MOST_LISTENERS:
                    poller.unregister(oldest := watched.pop(_LASTING_SOCKETS))
                    oldest.close()
            else:
                poller.unregister(control)
    remove_tree(scratch)
