"""What the source of a branch says of its sides, which tells whether one is worth another pass."""

import ast
import functools

from oomcheck.meta.values.choices import line_of

_MAKE_TEXT = ("print", "str", "int", "round")


@functools.cache
def _statement_at(line: str) -> ast.If | ast.Assert | None:
    path, _, number = line.rpartition(":")
    with open(path, "rb") as file:
        tests = (node for node in ast.walk(ast.parse(file.read())) if isinstance(node, ast.If | ast.Assert))
    return next((node for node in tests if node.lineno <= int(number) <= (node.test.end_lineno or 0)), None)


def is_check(branch: str) -> bool:
    """Whether one side only raises. Real values do not take that side."""
    node = _statement_at(line_of(branch))
    return isinstance(node, ast.Assert) or (
        node is not None and not node.orelse and isinstance(node.body[-1], ast.Raise)
    )


def raising_side(check: str) -> bool:
    """The outcome of the test on which a check raises."""
    node = _statement_at(line_of(check))
    assert node
    is_negated = isinstance(node.test, ast.UnaryOp) and isinstance(node.test.op, ast.Not)
    return isinstance(node, ast.If) != is_negated


def has_no_code(branch: str, outcome: bool) -> bool:
    """Whether this side is the missing `else` of an `if` on a single comparison, whose other side skips nothing."""
    node = _statement_at(line_of(branch))
    is_bare = isinstance(node, ast.If) and isinstance(node.test, ast.Compare) and not node.orelse
    return is_bare and not outcome and not leaves(branch)


def leaves(branch: str) -> bool:
    """Whether a side of the branch leaves its loop, its iteration or its function."""
    node = _statement_at(line_of(branch))
    exits = ast.Return | ast.Continue | ast.Break | ast.Raise
    return node is not None and any(isinstance(each, exits) for each in ast.walk(node))


def only_makes_text(branch: str) -> bool:
    """Whether both sides do no more than print or return a formatted text, as when a time is put into words."""
    node = _statement_at(line_of(branch))
    return isinstance(node, ast.If) and all(map(_is_harmless, ast.walk(node)))


def _is_harmless(node: ast.AST) -> bool:
    if isinstance(node, ast.If):  # with no `else`, a `return` decides whether what follows is run
        return bool(node.orelse) or not any(isinstance(each, ast.Return) for each in ast.walk(node))
    if isinstance(node, ast.Call):
        return _formats(node) or ast.unparse(node.func) in _MAKE_TEXT
    if isinstance(node, ast.Return):
        return _formats(node.value)
    return isinstance(node, ast.Expr) or not isinstance(node, ast.stmt | ast.NamedExpr | ast.Yield | ast.YieldFrom)


def _formats(node: ast.expr | None) -> bool:
    """Whether an expression formats a value into a text.

    A fixed text does not count: later code may test it as a name.
    """
    if isinstance(node, ast.JoinedStr):
        return any(isinstance(part, ast.FormattedValue) for part in node.values)
    method = node.func if isinstance(node, ast.Call) else None
    return isinstance(method, ast.Attribute) and isinstance(method.value, ast.Constant)


def _builds_up(statement: ast.AST) -> bool:
    """Whether a statement is a further test, sets a variable from its own value, or lengthens a list."""
    if isinstance(statement, ast.Assign):
        read = set(map(ast.unparse, ast.walk(statement.value)))
        return any(ast.unparse(target) in read for target in statement.targets)
    if isinstance(statement, ast.Attribute):
        return statement.attr in ("append", "extend")
    return isinstance(statement, ast.If | ast.AugAssign)


def may_do_more_later(branch: str, outcome: bool) -> bool:
    """Whether this side depends on a further test, or adds to a variable, as the next stage of a curriculum does."""
    node = _statement_at(line_of(branch))
    if not isinstance(node, ast.If):
        return False
    side = node.body if outcome else node.orelse
    return isinstance(node.test, ast.BoolOp) or any(_builds_up(each) for part in side for each in ast.walk(part))
