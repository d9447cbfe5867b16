"""Keeps a script's early stopping from running out of patience. Its metric is made up, and would never improve."""

import ast


def without_impatience(node: ast.If) -> None:
    """Drops `count += 1` from the side of a test whose other side has `count = 0` and notes the new best value."""
    tested = {ast.unparse(part) for part in ast.walk(node.test) if isinstance(part, ast.Name | ast.Attribute)}
    for counting, resetting in ((node.body, node.orelse), (node.orelse, node.body)):
        stored = (part for each in resetting for part in ast.walk(each) if isinstance(part, ast.Name | ast.Attribute))
        if not any(isinstance(part.ctx, ast.Store) and ast.unparse(part) in tested for part in stored):
            continue
        reset = {
            ast.unparse(target)
            for statement in resetting
            if isinstance(statement, ast.Assign)
            for target in _set_to_zero(statement)
        }
        for at, statement in enumerate(counting):
            if _adds_one(statement) and ast.unparse(statement.target) in reset - tested:  # type: ignore[attr-defined]
                counting[at] = ast.copy_location(ast.Pass(), statement)


def _set_to_zero(statement: ast.Assign) -> list[ast.expr]:
    pairs = [(target, statement.value) for target in statement.targets]
    if isinstance(target := statement.targets[0], ast.Tuple) and isinstance(statement.value, ast.Tuple):
        pairs = list(zip(target.elts, statement.value.elts, strict=False))
    return [target for target, value in pairs if isinstance(value, ast.Constant) and value.value == 0]


def _adds_one(statement: ast.stmt) -> bool:
    return (
        isinstance(statement, ast.AugAssign)
        and isinstance(statement.op, ast.Add)
        and isinstance(statement.value, ast.Constant)
        and statement.value.value == 1
    )
