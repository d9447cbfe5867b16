"""The guard on macOS, which has not been tried there: the whole worker runs under `sandbox-exec`."""

import json
import os
import sys
from collections.abc import Sequence

from oomcheck.errors import TraceError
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
    ]
    if relay_port is not None:
        rules += [
            '(deny network-outbound (remote ip "*:*"))',
            f'(allow network-outbound (remote tcp "localhost:{relay_port}"))',
        ]
    return "\n".join(rules)


def handed_over() -> tuple[str, int | None]:
    """The scratch folder and the relay's port that the wrapped command made for this worker."""
    if _HANDOVER not in os.environ:
        raise TraceError("The worker was not started under `sandbox-exec`, so the script was not run.")
    scratch, port = json.loads(os.environ.pop(_HANDOVER))
    return scratch, port


def main(network: int) -> None:
    """Starts the keeper, which must be outside the sandbox, and then becomes the worker inside it."""
    scratch = make_scratch()
    port = Keeper(scratch, relay=not network).port
    os.environ[_HANDOVER] = json.dumps([scratch, port])
    os.execvp("sandbox-exec", ["sandbox-exec", "-p", profile(scratch, port), *sys.argv[1:]])
