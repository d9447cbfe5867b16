"""Tells from the source that a test only guards an error, so that its other side needs no pass."""

import ast
import inspect
import linecache
import re
import textwrap
import tokenize

_DEFINITION = re.compile(r"\s*(async\s+)?def\s")


def _function_around(file: str, number: int) -> tuple[ast.Module, int] | None:
    """The tree of the function around a line, and the line's number in it. A library's whole file is slow to parse."""
    lines = linecache.getlines(file)
    for start in reversed(range(min(number, len(lines)))):
        if _DEFINITION.match(lines[start]):
            try:
                block = inspect.getblock(lines[start:])
                if start + len(block) >= number:
                    return ast.parse(textwrap.dedent("".join(block))), number - start
            except (SyntaxError, tokenize.TokenError):
                return None
    return None


def only_checks(line: str) -> bool:
    """Whether the test at a `file:line` only guards an error, as an `assert` or an `if` that ends in `raise` does.

    The line must come from a pass that came to its end.
    """
    file, _, number = line.rpartition(":")
    found = _function_around(file, int(number)) if number.isdigit() else None
    if found is None:
        return False
    tree, within = found
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.Assert) and node.lineno <= within <= (node.test.end_lineno or 0):
            return isinstance(node, ast.Assert) or (not node.orelse and isinstance(node.body[-1], ast.Raise))
    return False
