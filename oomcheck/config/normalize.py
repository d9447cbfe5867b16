"""Turns what people write (relative paths, sizes with units, one item for a list) into what the settings hold."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from oomcheck.config import paths
from oomcheck.config.settings import LOSSES
from oomcheck.config.tree import ConfigTree
from oomcheck.errors import InputError
from oomcheck.units import parse_size

Rule = Callable[[Any, Path], Any]

PERCENT_PATTERN = r"^\s*(\d{1,2}(?:\.\d+)?)\s*%\s*$"
CAPABILITY_PATTERN = r"^\s*(?:([1-9]\d?)(?:\.(\d))?|sm_?([1-9]\d?)(\d)[af]?)\s*$"
DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
DTYPE_ALIASES = {
    **{"fp32": "float32", "float": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"},
    **{"double": "float64", "long": "int64"},
}
PRECISION_ALIASES = {
    **{"32": "fp32", "32-true": "fp32", "float32": "fp32", "16-mixed": "fp16-mixed"},
    **{"16-true": "fp16", "float16": "fp16", "bf16-true": "bf16", "bfloat16": "bf16"},
}


def _size(value: Any, folder: Path) -> int:
    size = parse_size(value)
    if 0 < size < 2**20 and not str(value).strip()[-1].isalpha():
        raise InputError(f"{value} has no unit", f"Write {value}GiB or {value}MiB, whichever you mean.")
    return size


def _margin(value: Any, folder: Path) -> float:
    """A margin as a share of the capacity, below 1, or else as bytes."""
    if percent := re.match(PERCENT_PATTERN, str(value)):
        return float(percent[1]) / 100
    try:
        if not isinstance(value, bool) and 0 <= float(value) < 1:
            return float(value)
    except (ValueError, OverflowError):
        pass
    try:
        return _size(value, folder)
    except InputError:
        remedy = "Write a share of the capacity, such as 0.05 or 5%, or a size, such as 1GiB."
        raise InputError(f"{value!r} is not a margin", remedy) from None


def _capability(value: Any, folder: Path) -> str:
    match = re.match(CAPABILITY_PATTERN, str(value).lower(), re.ASCII)
    # 86 is sm_86 without its point, and no card has a major version near it.
    if not match or int(match[1] or match[3]) >= 30:
        remedy = "Write it as 8.6. `nvidia-smi --query-gpu=compute_cap --format=csv` prints it."
        raise InputError(f"{str(value)[:60]!r} is not a compute capability", remedy)
    return f"{match[1] or match[3]}.{match[2] or match[4] or 0}"


def _delimiter(value: str, folder: Path) -> str:
    delimiter = DELIMITER_NAMES.get(value.lower(), value)
    if len(delimiter) != 1:
        raise InputError(f"{value[:60]!r} is not one character", 'Write one such as "|", or tab, or space.')
    return delimiter


def _text(rule: Rule) -> Rule:
    """Applies `rule` to strings only, and leaves a value of another type for validation to report."""
    return lambda value, folder: rule(value, folder) if isinstance(value, str) else value


def _name(value: Any, folder: Path) -> Any:
    return str(value) if type(value) is int else value


def _dtype(value: str, folder: Path) -> str:
    name = value.lower().removeprefix("torch.")
    return DTYPE_ALIASES.get(name, name)


def _lower(value: str, folder: Path) -> str:
    return value.lower()


def _precision(value: Any, folder: Path) -> Any:
    name = str(value).lower()
    return PRECISION_ALIASES.get(name, name if isinstance(value, str) else value)


def _loss(value: str, folder: Path) -> str:
    return value.lower() if value.lower() in LOSSES else paths.name_or_reference(value, folder)


def _sampler(value: str, folder: Path) -> str:
    return paths.reference(value, folder) if ":" in value else value.lower().replace("-", "_")


def _one_or_many(rule: Rule) -> Rule:
    """Applies `rule` to a lone string, and makes a list of the result."""
    return _text(lambda value, folder: [rule(value, folder)])


def _same(value: Any, folder: Path) -> Any:
    return value


_MODEL = r"(model|models\.[^.]+)"
_RUN = r"(evaluation\.)?"
_RULES: list[tuple[str, Rule]] = [
    (rf"{_MODEL}\.factory|optimizer\.factory|training\.step_function|inputs", _text(paths.reference)),
    (r"loss", _text(_loss)),
    (r"folder", _text(paths.existing_folder)),
    (r"command\.\d+", lambda word, _: str(word) if type(word) in (int, float) else word),
    (r"optimizer\.name", _text(paths.name_or_reference)),
    (rf"{_MODEL}\.huggingface|{_RUN}dims\.[^.]+\.tokenizer", _text(paths.hub_id_or_folder)),
    (rf"{_RUN}(data|dims\.[^.]+)\.file(\.\d+)?", _text(paths.data_file)),
    (rf"{_RUN}data\.sampler", _text(_sampler)),
    (r"extensions", _one_or_many(paths.existing_file)),
    (r"extensions\.\d+", _text(paths.existing_file)),
    (r"distributed\.deepspeed", _text(paths.existing_file)),
    (r"distributed\.wrap", _one_or_many(_same)),
    (r"gpu\.(memory|overhead)|host\.memory", _size),
    (r"gpu\.margin", _margin),
    (r"gpu\.capability", _capability),
    (rf"gpu\.name|{_RUN}dims\.[^.]+\.(column(\.\d+)?|longest_of\.\d+)", _name),
    (rf"{_RUN}(data|dims\.[^.]+)\.delimiter", _text(_delimiter)),
    (rf"({_MODEL}|(inputs|targets)\.[^.]+)\.dtype|distributed\.(param|reduce)_dtype", _text(_dtype)),
    (r"training\.precision", _precision),
    (rf"{_RUN}(data\.format|dims\.[^.]+\.measure)|distributed\.(strategy|sharding)", _text(_lower)),
    (rf"{_MODEL}\.(attention|quantization)|training\.(keep_output|zero_grad)", _text(_lower)),
]


def normalize(tree: ConfigTree, key: str = "") -> Any:
    """Plain data that is ready for validation."""
    prefix = f"{key}." if key else ""
    if isinstance(tree.value, dict):
        return {name: normalize(child, f"{prefix}{name}") for name, child in tree.value.items()}
    if isinstance(tree.value, list):
        return [normalize(child, f"{prefix}{index}") for index, child in enumerate(tree.value)]
    for pattern, rule in _RULES:
        if tree.value is not None and re.fullmatch(pattern, key):
            try:
                return rule(tree.value, tree.origin.folder)
            except InputError as error:
                raise tree.error(error.problem, error.remedy, key) from None
    return tree.value
