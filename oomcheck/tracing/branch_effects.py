"""Tells from its source whether a branch of the user's code could change what the job allocates."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Sequence

_HARMLESS_CALL = re.compile(
    r"""print\w*|pprint|log|log_\w+|debug|info|warn|warning|warning_once|error|write|flush|display|add_(scalars?|text)
    |set_(description|postfix)\w*|update|item|format|join|get_last_lr|time|perf_counter|monotonic|now|strftime|timedelta
    |len|int|float|str|round|abs|min|max|sum|mean|exp|size|get_rank|get_world_size|numel|synchronize|barrier|save""",
    re.VERBOSE,
)
"""Names of functions that report, keep time or do arithmetic on numbers."""
_LOGGERS = re.compile(r"log|bar|progress|meter|writer|wandb|tqdm", re.IGNORECASE)
_EXITS = ("exit", "quit", "_exit")


def _nodes(statements: Sequence[ast.stmt]) -> Iterator[ast.AST]:
    return (node for statement in statements for node in ast.walk(statement))


def _name_of(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def _is_harmless(call: ast.Call) -> bool:
    if _name_of(call) == "update":  # a progress bar's, and not that of a moving average of the weights
        return bool(_LOGGERS.search(ast.unparse(call.func)))
    return bool(_HARMLESS_CALL.fullmatch(_name_of(call)))


def may_allocate(statements: Sequence[ast.stmt]) -> bool:
    """Whether these statements call anything but functions that are known to make no large tensor."""
    return any(
        isinstance(node, ast.MatMult) or (isinstance(node, ast.Call) and not _is_harmless(node))
        for node in _nodes(statements)
    )


def leaves(statements: Sequence[ast.stmt]) -> bool:
    """Whether they may leave the loop's step, the function or the process."""
    return any(
        isinstance(node, ast.Break | ast.Continue | ast.Return | ast.Raise)
        or (isinstance(node, ast.Call) and _name_of(node) in _EXITS)
        for node in _nodes(statements)
    )


def names_read(statements: Sequence[ast.stmt]) -> Counter[str]:
    return Counter(
        node.id for node in _nodes(statements) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
    )


def only_reports(branch: ast.If, read_in_file: Counter[str]) -> bool:
    """Whether neither side allocates, leaves, or sets anything that other code reads, but for resetting a sum."""
    statements = [*branch.body, *branch.orelse]
    if may_allocate(statements) or leaves(statements):
        return False
    read_here = names_read(statements)
    for node in _nodes(statements):
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
            if isinstance(node, ast.Assign) and ast.unparse(node.value) in ("0", "0.0", "time.time()"):
                continue
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if not all(isinstance(each, ast.Name) and read_in_file[each.id] == read_here[each.id] for each in targets):
                return False
    return True
