"""The arguments and flags that several commands share."""

from collections.abc import Sequence
from enum import Enum
from typing import Annotated, Any

from typer import Argument, Option


class TextOrJson(str, Enum):
    text = "text"
    json = "json"


def _file_or_none(path: str | None) -> str | None:
    return None if path == "-" else path


ConfigPath = Annotated[
    str, Argument(metavar="CONFIG", help="A YAML file that describes the job, or -- and the command that trains.")
]
Gpu = Annotated[
    str | None, Option("--gpu", metavar="NAME", help="A card of `oomcheck gpus`, as h100 or 8xh100, or auto.")
]
BatchSize = Annotated[int | None, Option("--batch-size", "-b", metavar="N", help="Replace the config's batch size.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Replace any dotted key. May be repeated.")
]
NoCache = Annotated[bool, Option("--no-cache", help="Trace again, and store nothing.")]
AllowNetwork = Annotated[bool, Option("--allow-network", help="Let a script use the network.")]
AllowDoubts = Annotated[bool, Option("--allow-doubts", help="Pass a job with doubts as tight, in place of unknown.")]
Unguarded = Annotated[bool, Option("--unguarded", help="Run a script even if nothing can keep it from changing files.")]
PlainFormat = Annotated[TextOrJson, Option("--format", "-f", help="Text or JSON.")]
Output = Annotated[
    str | None,
    Option("--output", "-o", metavar="FILE", callback=_file_or_none, help="Write to a file, whole or not at all."),
]


def permissions(allow_network: bool, unguarded: bool, allow_doubts: bool = False) -> dict[str, Any]:
    flags = {"allow_network": allow_network, "unguarded": unguarded, "allow_doubts": allow_doubts}
    return {key: True for key, given in flags.items() if given}


def overrides(
    assignments: Sequence[str] | None, gpu: str | None = None, batch_size: int | None = None
) -> dict[str, Any]:
    """A later `--set` wins over an earlier one and over the short flags, so a remedy can be added to any command."""
    changes: dict[str, Any] = {
        key: value for key, value in (("gpu.name", gpu), ("batch_size", batch_size)) if value is not None
    }
    for assignment in assignments or ():
        from oomcheck.config import parse_assignment  # slow, and so better imported once the worker has started

        key, value = parse_assignment(assignment)
        changes.pop(key, None)
        changes[key] = value
    return changes
