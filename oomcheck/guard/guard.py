"""The guard of one worker, and of each pass that it forks."""

import os
import sys
import tempfile

from oomcheck.errors import TraceError
from oomcheck.guard import landlock, macos, seccomp
from oomcheck.guard.environment import likely_written, quiet_environment
from oomcheck.guard.keeper import Keeper
from oomcheck.guard.kinds import GuardKind
from oomcheck.guard.layer import Layer
from oomcheck.guard.local_sockets import carry_tcp_locally
from oomcheck.guard.native import NativePaths
from oomcheck.guard.overlay import enter_overlays
from oomcheck.guard.redirect import redirect_files
from oomcheck.guard.scratch import make_scratch, remove_tree

_ASSUMPTIONS: dict[GuardKind | None, str] = {
    "sandbox-exec": "The script ran under `sandbox-exec`. That guard is untested on macOS.",
    None: "The script ran unguarded: Python's writes were redirected, but native code and child processes could "
    "change files and reach the network.",
}


class Guard:
    """Keeps each pass of the user's code from changing files and, unless `network`, from reaching any host.

    Make it in the worker before any library is imported, since they read its environment variables then.
    `scratch` is the folder that takes all writes, and `assumptions` are sentences for the report.
    """

    def __init__(self, kind: GuardKind | None, *, network: bool) -> None:
        self.assumptions = [_ASSUMPTIONS[kind]] if kind in _ASSUMPTIONS else []
        self._kind, self._network, self._worker = kind, network, os.getpid()
        self._keeper: Keeper | None = None
        if kind == "sandbox-exec":
            self.scratch, self._port = macos.handed_over()
        else:
            self.scratch = make_scratch()
            self._keeper = Keeper(self.scratch, relay=not network)
            self._port = self._keeper.port
            if kind == "landlock" and not network and landlock.abi() < landlock.TCP_ABI:
                self._keeper.listen_locally()
        self._passes = f"{self.scratch}/pass"
        os.mkdir(self._passes)
        # Apart from those of the passes: libraries make temporary folders at import, and keep using them.
        _use_temporary_folder(f"{self.scratch}/tmp")
        os.environ.update(quiet_environment(self._passes, self._port))
        self._native_paths = NativePaths()

    def enter(self) -> None:
        """Guards this fork, which must have one thread, for good. Raises TraceError if the system refuses."""
        try:
            folder = f"{self._passes}/{os.getpid()}"
            os.mkdir(folder)
            direct = [self.scratch]
            if self._kind == "overlay":
                direct += self._enter_overlays(folder)
            elif self._kind == "landlock":
                self._enter_landlock(folder)
        except OSError as error:
            raise TraceError(
                f"The {self._kind} guard could not be set up ({error}), so the script was not run.",
                "OOMCHECK_GUARD=landlock selects the guard that needs no namespaces."
                if self._kind == "overlay"
                else "",
            ) from error
        if self._keeper:
            self._keeper.let_go()
        sys.dont_write_bytecode = True
        _use_temporary_folder(f"{folder}/tmp")
        if self._kind != "overlay":  # ninja and the compiler write there, and no redirect reaches them.
            os.environ["TORCH_EXTENSIONS_DIR"] = f"{folder}/extensions"
        # Under overlays too, for the folders that could not be given one.
        self._native_paths.layer = layer = Layer(folder, direct)
        redirect_files(layer)

    def _enter_overlays(self, folder: str) -> list[str]:
        covered, reliable = enter_overlays(self.scratch, folder, likely_written(), network=self._network)
        if self._keeper and not self._network:
            self._keeper.listen()
        if landlock.abi():
            landlock.restrict([self.scratch, *covered], ports=None)
        return reliable

    def _enter_landlock(self, folder: str) -> None:
        version = landlock.abi()
        landlock.restrict([self.scratch], ports=None if self._port is None else [self._port])
        tcp = version >= landlock.TCP_ABI
        seccomp.restrict(truncation=version >= landlock.TRUNCATE_ABI, network=self._network, tcp=tcp)
        if self._keeper and self._port is not None and not tcp:
            carry_tcp_locally(f"{folder}/ports", self._port, self._keeper.socket_path)

    def reset(self) -> None:
        """Discards what the passes so far wrote. Call it in the worker while none is running."""
        remove_tree(self._passes)
        os.makedirs(self._passes, exist_ok=True)

    def close(self) -> None:
        """Stops the relay and removes the scratch folder. In a fork it does nothing."""
        if os.getpid() != self._worker:
            return
        if self._keeper:
            self._keeper.stop()
        remove_tree(self.scratch)


def _use_temporary_folder(folder: str) -> None:
    os.mkdir(folder)
    os.environ["TMPDIR"] = tempfile.tempdir = folder
