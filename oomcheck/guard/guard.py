"""The guard of one worker, and of each pass that it forks."""

import itertools
import os
import sys
import tempfile
from typing import NamedTuple

from oomcheck.errors import TraceError
from oomcheck.guard import canary, landlock, macos, seccomp
from oomcheck.guard.calls import Rule
from oomcheck.guard.environment import likely_written, quiet_environment
from oomcheck.guard.keeper import Keeper
from oomcheck.guard.kinds import ON_LINUX, GuardKind
from oomcheck.guard.layer import Layer
from oomcheck.guard.native import NativePaths
from oomcheck.guard.network.local_sockets import carry_tcp_locally
from oomcheck.guard.outsiders import Family, Signals, Sockets, check_in_python
from oomcheck.guard.overlay import enter_overlays
from oomcheck.guard.read_only import enter_read_only
from oomcheck.guard.redirect import redirect_files
from oomcheck.guard.scratch import make_scratch, remove_tree
from oomcheck.guard.supervisor import Supervisor
from oomcheck.guard.writes import Writes

_SUPERVISED = ("landlock", "seccomp")
"""These have no namespace, and do not work without the supervisor."""
_ASSUMPTIONS: dict[GuardKind | None, str] = {
    "sandbox-exec": "The script ran under `sandbox-exec`. That guard passed its trial here, but is otherwise untested.",
    None: "The script ran unguarded: Python's writes were redirected, but native code and child processes could "
    "change files, signal other processes and reach the network.",
}


class Redirect(NamedTuple):
    """The part of a pass's guard that lies inside Python, and that a child's Python therefore does not inherit."""

    layer: Layer
    local_tcp: tuple[str, int, str] | None

    def join(self) -> None:
        """Gives a child's Python the pass's view of the files, and its local TCP if it has any."""
        sys.dont_write_bytecode = True
        NativePaths().layer = self.layer
        redirect_files(self.layer)
        if self.local_tcp:
            carry_tcp_locally(*self.local_tcp)


class Guard:
    """Keeps each pass of the user's code from changing files, from signalling other processes and, unless `network`,
    from reaching any host or service. Raises TraceError unless it proves that on a canary.

    Make it in the worker before any library is imported, since they read its environment variables then.
    `scratch` is the folder that takes all writes, and `assumptions` are sentences for the report.
    """

    def __init__(self, kind: GuardKind | None, *, network: bool, supervisor: Supervisor | None = None) -> None:
        self.assumptions = [_ASSUMPTIONS[kind]] if kind in _ASSUMPTIONS else []
        self._kind, self._network, self._worker = kind, network, os.getpid()
        self._landlock = landlock.abi() if kind in ("overlay", "landlock") else 0
        """The version of Landlock that it uses."""
        self._keeper: Keeper | None = None
        self._local_tcp: tuple[str, int, str] | None = None
        self._supervisor = supervisor or Supervisor()
        faults: list[str] = []
        if kind == "sandbox-exec":
            self.scratch, self._port, faults = macos.handed_over()
        else:
            self.scratch = make_scratch()
            self._keeper = Keeper(self.scratch, relay=not network)
            self._port = self._keeper.port
            if kind in _SUPERVISED and not network and self._landlock < landlock.TCP_ABI:
                self._keeper.listen_locally()
        self._passes = f"{self.scratch}/pass"
        os.mkdir(self._passes)
        if kind in ON_LINUX:
            faults = self._faults()
        if faults:
            self.close()
            raise self._refusal("; ".join(faults))
        # Apart from those of the passes: libraries make temporary folders at import, and keep using them.
        _use_temporary_folder(f"{self.scratch}/tmp")
        os.environ.update(quiet_environment(self._passes, self._port))
        self._native_paths = NativePaths()

    def enter(self) -> Redirect:
        """Guards this fork, which must have one thread, for good. Raises TraceError if the system refuses."""
        folder, layer = self._confine()
        sys.dont_write_bytecode = True
        _use_temporary_folder(f"{folder}/tmp")
        if self._kind != "overlay":  # ninja and the compiler write there, and no redirect reaches them.
            os.environ["TORCH_EXTENSIONS_DIR"] = f"{folder}/extensions"
        # Under overlays too, for the folders that could not be given one.
        self._native_paths.layer = layer
        redirect_files(layer)
        return Redirect(layer, self._local_tcp)

    def _confine(self) -> tuple[str, Layer]:
        """Puts this fork under the guard's protection, and returns the folder and the layer of this pass."""
        try:
            folder = f"{self._passes}/{os.getpid()}"
            os.mkdir(folder)
            covered: list[str] = []
            reliable: list[str] = []
            if self._kind == "overlay":
                covered, reliable = self._enter_overlays(folder)
            elif self._kind == "mounts":
                covered = enter_read_only(self.scratch, folder, network=self._network)
            elif self._kind in _SUPERVISED:
                self._enter_filters(folder)
            if self._keeper and self._kind in ("overlay", "mounts") and not self._network:
                self._keeper.listen()
            if self._keeper:
                self._keeper.let_go()
            layer = Layer(folder, [self.scratch, *reliable])
            if self._kind != "sandbox-exec":
                self._supervise(layer, [self.scratch, *covered])
        except OSError as error:
            raise self._refusal(str(error)) from error
        return folder, layer

    def _supervise(self, layer: Layer, own_folders: list[str]) -> None:
        """Puts this fork under the supervisor's rules for sockets, signals and writes, as far as its guard needs."""
        family = Family(self._worker, [self._keeper.pid] if self._keeper else [])
        signals, sockets = Signals(family), None if self._network else Sockets(family, own_folders)
        rules: list[Rule] = [sockets] if sockets else []
        if self._landlock < landlock.SCOPE_ABI:
            rules.append(signals)
        if self._kind in _SUPERVISED:
            self._supervisor.enter([*rules, Writes(layer)])
            return
        try:
            self._supervisor.enter(rules)
        except OSError:  # A process can have one supervisor only, and some container runtimes take the place.
            check_in_python(signals, sockets)

    def _faults(self) -> list[str]:
        """What a fork can do to a canary with this guard's protection alone, and no redirect to hide a hole."""
        with tempfile.TemporaryFile("w+", dir=self.scratch) as said:

            def trial(targets: canary.Targets) -> int:
                if child := os.fork():
                    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
                status = 1
                try:
                    self._confine()
                    canary.main(*targets)
                    status = 0
                except SystemExit as end:
                    status = int(end.code or 0)
                except Exception as error:
                    print(error.__cause__ or error, end="", file=said, flush=True)
                finally:
                    os._exit(status)

            found = canary.faults(trial, network=self._network)
            self.reset()
            said.seek(0)
            return [reason] if (reason := said.read()) else found

    def _refusal(self, why: str) -> TraceError:
        following = dict(itertools.pairwise(ON_LINUX)).get(self._kind) if self._kind else None
        other = f"OOMCHECK_GUARD={following} selects another guard. " if following else ""
        return TraceError(
            f"The {self._kind} guard could not be trusted here ({why}), so the script was not run.",
            f"{other}To run with no guard, as in a copy of the project, set OOMCHECK_GUARD=none and add --unguarded.",
        )

    def _enter_overlays(self, folder: str) -> tuple[list[str], list[str]]:
        covered, reliable = enter_overlays(self.scratch, folder, likely_written(), network=self._network)
        if self._landlock:
            landlock.restrict([self.scratch, *covered], ports=None)
        return covered, reliable

    def _enter_filters(self, folder: str) -> None:
        """Restricts this fork with seccomp and any Landlock, for the guards that have no namespace."""
        if version := self._landlock:
            landlock.restrict([self.scratch], ports=None if self._port is None else [self._port])
        tcp = version >= landlock.TCP_ABI
        seccomp.restrict(truncation=version >= landlock.TRUNCATE_ABI, network=self._network, tcp=tcp)
        if self._keeper and self._port is not None and not tcp:
            self._local_tcp = f"{folder}/ports", self._port, self._keeper.socket_path
            carry_tcp_locally(*self._local_tcp)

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
