"""What was learned or guessed of a model, as plain data that passes between processes."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Sketch:
    args: dict[str, Any] = field(default_factory=dict)
    guessed_args: list[str] = field(default_factory=list)
    default_args: dict[str, Any] = field(default_factory=dict)
    """The factory's further arguments, with their defaults."""
    default_fields: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Likewise for each argument that is a dataclass."""
    task: str | None = None
    output: int | str | None = None
    dims: dict[str, int] = field(default_factory=dict)
    inputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    optional_inputs: list[str] = field(default_factory=list)
    targets: dict[str, dict[str, Any]] = field(default_factory=dict)
    loss: str = "model"
