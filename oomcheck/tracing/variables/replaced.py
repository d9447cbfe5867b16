"""The functions and classes of libraries that the user's code replaces, as `F.relu = mine` does.

A library's model may call one from anywhere, so all of them are part of what a call of any model can read. That
line runs as `replacing(F, "relu").relu = mine`.
"""

import ast
import copy
import sys
from types import ModuleType
from typing import Any

from oomcheck.locations import is_users
from oomcheck.meta.call_sites import is_standard
from oomcheck.tracing.hook_calls import called_name, hook_call

_places: dict[tuple[int, str], tuple[Any, str]] = {}
"""Each module or class with the name of its attribute. They outlast a pass, since an import may have replaced them."""


def replacing(owner: Any, name: Any) -> Any:
    """Hears that the user's code is about to set this attribute, and gives its owner back."""
    module = sys.modules.get(owner.__module__) if issubclass(type(owner), type) else owner
    file = vars(module).get("__file__") if issubclass(type(module), ModuleType) else None
    if file and not (is_users(file) or is_standard(file)) and type(name) is str:
        _places[id(owner), name] = owner, name
    return owner


def replacements() -> list[Any]:
    """The functions and classes that stand in those places now."""
    found = (vars(owner).get(name) for owner, name in _places.values())
    return [each for each in found if callable(each)]


class StoreRewriter(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        for target in node.targets:
            if isinstance(target, ast.Attribute) and getattr(target.value, "id", "") != "self":
                target.value = hook_call("replacing", target.value, target.value, ast.Constant(target.attr))
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        call = node.value
        if isinstance(call, ast.Call) and called_name(call) == "setattr" and len(call.args) == 3:
            owner, name, _ = call.args
            if isinstance(name, ast.Name | ast.Constant):  # it is worked out twice
                call.args[0] = hook_call("replacing", owner, owner, copy.copy(name))
        return node
