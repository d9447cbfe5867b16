"""The knobs in a file of settings or of Python code."""

import ast
import json
import operator
import re
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import yaml

from oomcheck.workloads.command.knobs.in_shell import knobs_in_shell
from oomcheck.workloads.command.knobs.knob import Gap, Knob, Spelling, Value, as_python, as_yaml, read_value

_KEY = re.compile(r"""(?P<name>[A-Za-z_][\w.]*)[ \t]*[=:][ \t]*(?P<value>\d[\d_]*|(?i:true|false))(?![\w.])""")
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}


def knobs_in_file(name: str, text: str) -> list[Knob]:
    """The knobs in a file, read as its suffix says. A file that cannot be parsed has none."""
    suffix = name.rpartition(".")[2]
    try:
        if suffix in ("yaml", "yml", "json"):
            # JSON is YAML but for its tabs, and a space in place of each moves nothing.
            root = yaml.compose(text.replace("\t", " "), yaml.SafeLoader)
            return list(_in_mapping(root, "", text, json.dumps if suffix == "json" else as_yaml))
        if suffix == "py":
            return list(_PythonKnobs(text))
    except (yaml.YAMLError, SyntaxError, ValueError, RecursionError):
        return []
    if suffix in ("toml", "ini", "cfg", "gin", "ipynb"):
        spelling: Spelling = json.dumps if suffix == "toml" else as_python
        return [
            Knob(each["name"], read_value(each["value"]), *each.span("value"), spelling) for each in _KEY.finditer(text)
        ]
    return list(knobs_in_shell(text))


def _in_mapping(node: Any, path: str, text: str, spelling: Spelling) -> Iterator[Knob]:
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        start, end = value.start_mark.index, value.end_mark.index
        if not isinstance(value, yaml.ScalarNode):
            yield from _in_mapping(value, f"{path}{key.value}.", text, spelling)
        elif start > key.start_mark.index:  # an alias has the place of its anchor
            if node.flow_style:
                gap = Gap(end, ', "{name}": {value}' if key.style else ", {name}: {value}")
            else:
                line_end = re.compile(r"\r?\n|\Z").search(text, end)
                assert line_end
                gap = Gap(line_end.start(), (line_end[0] or "\n") + " " * key.start_mark.column + "{name}: {value}")
            start = start if value.style else end - len(value.value)  # past an anchor or a tag
            form = "{value}" if start < end else " {value}"
            read = value.value if value.style else read_value(value.value or "null")
            yield Knob(f"{path}{key.value}", read, start, end, spelling, form, gap)


class _PythonKnobs:
    """The constants of a Python file, each named for its variable, keyword, key or parameter.

    An integer that is a call's positional argument may have no name.
    """

    def __init__(self, text: str) -> None:
        self._lines = re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text)
        self._starts = [0, *accumulate(map(len, self._lines))]
        self._has_mark = text.startswith("\ufeff")
        self._tree = ast.parse(text.removeprefix("\ufeff"))

    def __iter__(self) -> Iterator[Knob]:
        for node in ast.walk(self._tree):
            for name, value, form in _named_parts(node):
                if (constant := _constant(value)) is not ... and (name or type(constant) is int):
                    start = self._place(value.lineno, value.col_offset)
                    end = self._place(value.end_lineno or 0, value.end_col_offset or 0)
                    yield Knob(name, constant, start, end, as_python, gap=Gap(end, form) if form else None)

    def _place(self, line: int, column: int) -> int:
        """The index in the text of an `ast` position. Python counts columns in bytes, and not a byte order mark."""
        column += 3 * (self._has_mark and line == 1)
        return self._starts[line - 1] + len(self._lines[line - 1].encode()[:column].decode())


def _named_parts(node: ast.AST) -> Iterator[tuple[str, ast.expr, str]]:
    """Each value in the node with its name, and the form of a further setting beside it."""
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        are_tuples = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
        pairs = zip(target.elts, node.value.elts, strict=False) if are_tuples else [(target, node.value)]  # type: ignore[attr-defined]
        yield from ((re.sub(r"\W+", ".", ast.unparse(name)).strip("."), value, "") for name, value in pairs)
    elif isinstance(node, ast.Dict):
        keys = (key.value if isinstance(key, ast.Constant) else None for key in node.keys)
        named = zip(keys, node.values, strict=True)
        yield from ((key, value, ', "{name}": {value}') for key, value in named if isinstance(key, str))
    elif isinstance(node, ast.arguments):
        positional = zip(reversed([*node.posonlyargs, *node.args]), reversed(node.defaults), strict=False)
        pairs = [*positional, *zip(node.kwonlyargs, node.kw_defaults, strict=True)]  # type: ignore[list-item]
        yield from ((name.arg, value, "") for name, value in pairs if value)  # type: ignore[attr-defined]
    elif isinstance(node, ast.Call):
        first = node.args[0].value if node.args and isinstance(node.args[0], ast.Constant) else None
        label = (
            first if isinstance(first, str) else ""
        )  # as in `os.getenv("BATCH", 32)` and `option("--bs", default=8)`
        yield from ((label, value, "") for value in node.args[bool(label) :])
        for each in node.keywords:
            if each.arg:
                yield label if label and each.arg == "default" else each.arg, each.value, ", {name}={value}"


def _constant(node: ast.expr) -> Any:
    """An expression's value if a knob can have that value, and else `...`."""
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        left, right = _constant(node.left), _constant(node.right)
        return _ARITHMETIC[type(node.op)](left, right) if type(left) is type(right) is int and right else ...
    is_plain = isinstance(node, ast.Constant) and isinstance(node.value, Value)
    return node.value if is_plain else ...  # type: ignore[attr-defined]
