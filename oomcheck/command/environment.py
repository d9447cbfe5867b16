"""The environment variables that a launcher gives its first rank."""

import contextlib
import io
import os
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from oomcheck.command.command import Command, bad_command

_PORT = "29500"
_LOOPBACK = "127.0.0.1"


def rank_environment(command: Command) -> dict[str, str]:
    """The variables to add to this process's own, so that it is rank 0. Those of the command line are among them.

    Call it in the script's working folder. For `accelerate launch` it imports accelerate, and so torch.
    """
    if command.launcher == "accelerate":
        return command.environment | _accelerate_variables(command)
    if command.launcher == "deepspeed":  # As deepspeed/launcher/launch.py sets them.
        machines = str(command.ranks // command.local_ranks)
        own = {"CROSS_RANK": "0", "CROSS_SIZE": machines, "LOCAL_SIZE": str(command.local_ranks)}
        return command.environment | _rank_variables(command) | own
    return command.environment | (_torchrun_variables(command) if command.launcher else {})


def _rank_variables(command: Command) -> dict[str, str]:
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(command.ranks)}
    return ranks | {"MASTER_ADDR": _LOOPBACK, "MASTER_PORT": _PORT}


def _torchrun_variables(command: Command) -> dict[str, str]:
    """As `LocalElasticAgent` sets them, except that no agent holds the store."""
    variables = _rank_variables(command) | {
        "LOCAL_WORLD_SIZE": str(command.local_ranks),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": str(command.ranks // command.local_ranks),
        "ROLE_NAME": "default",
        "ROLE_RANK": "0",
        "ROLE_WORLD_SIZE": str(command.ranks),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }
    if command.local_ranks > 1 and "OMP_NUM_THREADS" not in {**os.environ, **command.environment}:
        variables["OMP_NUM_THREADS"] = "1"
    return variables


def _accelerate_variables(command: Command) -> dict[str, str]:
    before = dict(os.environ)
    complaint = io.StringIO()
    try:
        os.environ.update(command.environment)
        with contextlib.redirect_stderr(complaint):
            variables, is_distributed = _ask_accelerate(command)
    except ImportError as error:
        remedy = "Run oomcheck in the environment that trains."
        raise bad_command(f"`accelerate launch` cannot run here: {error}.", remedy) from error
    except (SystemExit, ValueError, TypeError, OSError, RuntimeError, AssertionError) as error:
        reason = complaint.getvalue().strip().rpartition("\n")[2] if isinstance(error, SystemExit) else error
        raise bad_command(
            f"`accelerate launch` refuses this: {reason}", "Correct its flags or its config file."
        ) from error
    finally:
        os.environ.clear()
        os.environ.update(before)
    changed = {name: str(value) for name, value in variables.items() if before.get(name) != value}
    if is_distributed:
        return _torchrun_variables(command) | changed
    return changed | ({"MASTER_ADDR": _LOOPBACK} if "MASTER_ADDR" in changed else {})


def _ask_accelerate(command: Command) -> tuple[dict[str, str], bool]:
    """Follows accelerate's `launch_command` up to the point where it starts processes."""
    commands = import_module("accelerate.commands.launch")
    preparation = import_module("accelerate.utils.launch")

    # Left to itself, accelerate would count this machine's cards.
    words = ["--num_processes", str(command.ranks), *command.launcher_arguments]
    arguments = commands.launch_command_parser().parse_args([*words, "script"])
    arguments, config, precision_in_config = commands._validate_launch_command(arguments)
    with _every_port_free(preparation):
        if arguments.use_deepspeed and not arguments.cpu:
            fields = [
                *(config.deepspeed_config if config else ()),
                *(["mixed_precision"] if precision_in_config else ()),
            ]
            arguments.deepspeed_fields_from_accelerate_config = ",".join(fields)
            return preparation.prepare_deepspeed_cmd_env(arguments)[1], True
        distributes = arguments.multi_gpu or arguments.use_fsdp or arguments.use_megatron_lm or command.ranks > 1
        if distributes and not arguments.cpu:
            return preparation.prepare_multi_gpu_env(arguments), True
        return preparation.prepare_simple_launcher_cmd_env(arguments)[1], False


@contextlib.contextmanager
def _every_port_free(preparation: Any) -> Iterator[None]:
    """Keeps accelerate from probing its port, which a real run on this machine may be using."""
    real, preparation.is_port_in_use = preparation.is_port_in_use, lambda *_: False
    try:
        yield
    finally:
        preparation.is_port_in_use = real
