"""The guard on macOS, which has not been tried there: the whole worker runs under `sandbox-exec`."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence

from oomcheck.errors import TraceError
from oomcheck.guard import canary
from oomcheck.guard.keeper import Keeper
from oomcheck.guard.kinds import GuardKind
from oomcheck.guard.scratch import make_scratch
from oomcheck.guard.system import own_program

_HANDOVER = "OOMCHECK_SANDBOX"


def wrap_command(kind: GuardKind | None, argv: Sequence[str], *, network: bool = False) -> list[str]:
    """The command that starts the worker `argv` for this kind of guard. Only macOS changes it."""
    return [*own_program("macos", int(network)), *argv] if kind == "sandbox-exec" else list(argv)


def profile(scratch: str, relay_port: int | None) -> str:
    """The sandbox's rules, in which the last that matches wins. Without a relay, the network is open."""
    rules = [
        "(version 1)",
        "(allow default)",
        "(deny file-write*)",
        f"(allow file-write* (subpath {json.dumps(scratch)}))",
        '(allow file-write* (regex #"^/dev/(null|zero|tty.*|ptmx|dtracehelper|fd/.*)$"))',
        "(deny signal)",
        "(allow signal (target same-sandbox))",
    ]
    if relay_port is not None:
        rules += [
            "(deny network-outbound)",
            f"(allow network-outbound (remote unix-socket (subpath {json.dumps(scratch)})))",
            f'(allow network-outbound (remote tcp "localhost:{relay_port}"))',
        ]
    return "\n".join(rules)


def handed_over() -> tuple[str, int | None, list[str]]:
    """The scratch folder and the relay's port that the wrapped command made, and the faults that its canary showed."""
    if _HANDOVER not in os.environ:
        raise TraceError("The worker was not started under `sandbox-exec`, so the script was not run.")
    scratch, port, faults = json.loads(os.environ.pop(_HANDOVER))
    return scratch, port, faults


def main(network: int) -> None:
    """Starts the keeper and tries the canary, which must be outside the sandbox, and then becomes the worker inside."""
    scratch = make_scratch()
    port = Keeper(scratch, relay=not network).port
    sandbox = ["sandbox-exec", "-p", profile(scratch, port)]

    def trial(targets: canary.Targets) -> int:
        command = [*sandbox, *own_program("canary", *targets)]
        return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL).returncode

    faults = canary.faults(trial, network=bool(network))
    os.environ[_HANDOVER] = json.dumps([scratch, port, faults])
    # A worker that is refused runs no script. It must still start, to say why.
    command = sys.argv[1:] if faults else [*sandbox, *sys.argv[1:]]
    os.execvp(command[0], command)
