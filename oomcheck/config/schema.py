"""The JSON Schema of a config file, for editors."""

import ast
import inspect
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, cast

from oomcheck.config import settings
from oomcheck.config.normalize import (
    CAPABILITY_PATTERN,
    DELIMITER_NAMES,
    DTYPE_ALIASES,
    PERCENT_PATTERN,
    PRECISION_ALIASES,
)
from oomcheck.config.settings import LOSSES, SAMPLERS, Settings
from oomcheck.units import SIZE_PATTERN

_TEXT = {"type": "string"}
_SIZE = {"type": "string", "pattern": SIZE_PATTERN}
_NULL = {"type": "null"}
_COLUMNS = {"type": "array", "items": {"type": ["string", "integer"]}}


def json_schema() -> dict[str, Any]:
    """Describes a file as people write it. Any key may be null or missing, since a base or a flag can set it."""
    schema, descriptions = Settings.model_json_schema(), dict(descriptions_of_keys())
    sections = {"Settings": schema, **schema["$defs"]}
    written: dict[tuple[str, str], list[dict[str, Any]]] = {
        ("Settings", "gpu"): [_TEXT, {"type": "integer"}],
        ("Settings", "optimizer"): [_TEXT],
        ("Settings", "extensions"): [_TEXT],
        ("Settings", "loss"): [{"enum": list(LOSSES)}],
        ("DataSettings", "sampler"): [{"enum": list(SAMPLERS)}],
        ("DimSettings", "column"): [{"type": "integer"}, _COLUMNS],
        ("DimSettings", "longest_of"): [_COLUMNS],
        ("DimSettings", "delimiter"): [{"enum": list(DELIMITER_NAMES)}],
        ("DataSettings", "delimiter"): [{"enum": list(DELIMITER_NAMES)}],
        ("GpuSettings", "capability"): [{"type": "number"}, {"type": "string", "pattern": CAPABILITY_PATTERN}],
        ("DistributedSettings", "wrap"): [_TEXT],
        ("GpuSettings", "name"): [{"type": "integer"}],
        ("GpuSettings", "memory"): [_SIZE],
        ("HostSettings", "memory"): [_SIZE],
        ("GpuSettings", "overhead"): [_SIZE],
        ("GpuSettings", "margin"): [_SIZE, {"type": "string", "pattern": PERCENT_PATTERN}],
        ("TrainingSettings", "precision"): [{"enum": [*PRECISION_ALIASES, 32]}],
    }
    dtypes: list[dict[str, Any]] = [{"enum": list(DTYPE_ALIASES)}, {"type": "string", "pattern": r"^torch\.\w+$"}]
    for title, section in sections.items():
        section.pop("required", None)
        for name, described in section["properties"].items():
            extra = dtypes if name.endswith("dtype") else written.get((title, name), [])
            section["properties"][name] = _widen({**described, **descriptions.get((title, name), {})}, extra)
    schema["properties"]["_BASE_"] = {
        "description": "Configs to start from. This file's keys win.",
        "anyOf": [_TEXT, {"type": "array", "items": _TEXT}, _NULL],
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "oomcheck config"}


def descriptions_of_keys() -> Iterator[tuple[tuple[str, str], dict[str, str]]]:
    """The docstring of each section's keys. pydantic can read them too, but would do so in every check."""
    for section in ast.parse(inspect.getsource(settings)).body:
        for key, after in pairwise(section.body) if isinstance(section, ast.ClassDef) else ():
            if isinstance(key, ast.AnnAssign) and isinstance(after, ast.Expr):
                text = inspect.cleandoc(ast.literal_eval(after.value))
                yield (cast(ast.ClassDef, section).name, ast.unparse(key.target)), {"description": text}


def _widen(described: dict[str, Any], extra: list[dict[str, Any]]) -> dict[str, Any]:
    """A key's schema that also allows the `extra` forms and null."""
    described.pop("title", None)
    notes: dict[str, Any] = {key: described.pop(key) for key in ("description", "default") if key in described}
    forms = [form for form in described.get("anyOf", [described]) if form != _NULL]
    for form in forms:
        if isinstance(form.get("additionalProperties"), dict):
            form["additionalProperties"] = _widen(form["additionalProperties"], [])
    return {**notes, "anyOf": [*forms, *extra, _NULL]}
