"""What the rewriters of source share: how rewritten code calls the tracer, and the nodes that they look for."""

import ast
from types import CodeType

HOOKS = "__oomcheck__"
"""The builtin that holds the hooks."""


def is_rewritten(code: CodeType) -> bool:
    return HOOKS in code.co_names


def called_name(call: ast.AST) -> str:
    """The last name of what is called, as `mod` in `np.mod(step, 8)`. Anything but such a call gives ""."""
    return getattr(call.func, "attr", getattr(call.func, "id", "")) if isinstance(call, ast.Call) else ""


def hook_call(hook: str, place: ast.AST | None, *arguments: ast.expr | int) -> ast.Call:
    """A call of the hook with this dotted name. It takes its line and columns from `place`."""
    function: ast.expr = ast.Name(HOOKS, ast.Load())
    for name in hook.split("."):
        function = ast.Attribute(function, name, ast.Load())
    call = ast.Call(function, [ast.Constant(each) if isinstance(each, int) else each for each in arguments], [])
    return ast.copy_location(call, place) if place else call


def could_be_number(node: ast.expr) -> bool:
    return not isinstance(node, ast.JoinedStr) and (
        not isinstance(node, ast.Constant) or type(node.value) in (int, float)
    )


def is_remainder(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod) and could_be_number(node.left)
