"""The module tree as people want to read it: the layers of a stack as one, and no trifles."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from oomcheck.result.details import ModuleMemory

LEAST_SHARE = 0.01
"""Of the peak. Smaller siblings are summed into one row."""
_MOST_LISTED = 4


@dataclass(frozen=True)
class Branch:
    label: str
    bytes: int
    breakdown: dict[str, int]
    children: list["Branch"]
    parameters: int = 0


def condense(root: ModuleMemory, *, everything: bool = False) -> Branch:
    """The module tree with each stack's layers joined and small modules summed.

    `everything` keeps each module apart.
    """
    return _branch("model", [root], 0 if everything else root.bytes * LEAST_SHARE, "(outside any submodule)")


def _branch(label: str, modules: Sequence[ModuleMemory], least: float, rest: str = "(itself)") -> Branch:
    """One branch for all of `modules`. Children below `least` bytes are summed, and `rest` labels what is in none."""
    groups = defaultdict(list)
    for child in (child for module in modules for child in module.children):
        groups["*" if least and child.name.isdecimal() and _has_twin(child, modules) else child.name].append(child)
    children = [_branch(_label(name, group), group, least) for name, group in groups.items()]
    total = _sum(modules)
    if children and (own := total - _sum(children)).total() > least:
        children.append(Branch(rest, own.total(), dict(own), []))
    children.sort(key=lambda child: -child.bytes)
    large, small = [each for each in children if each.bytes >= least], [each for each in children if each.bytes < least]
    if len(small) > 1:
        small = [
            Branch(
                f"({len(small)} smaller)",
                _sum(small).total(),
                dict(_sum(small)),
                [],
                sum(each.parameters for each in small),
            )
        ]
    return Branch(
        label,
        total.total(),
        dict(total),
        [*large, *small] if large else [],
        sum(module.parameters for module in modules),
    )


def _has_twin(child: ModuleMemory, parents: Sequence[ModuleMemory]) -> bool:
    """Whether a numbered sibling has as many weights, which marks the two as layers of one stack."""
    weights = child.breakdown.get("parameters", 0)
    return any(
        other.name.isdecimal() and other.name != child.name and _close(other.breakdown.get("parameters", 0), weights)
        for parent in parents
        for other in parent.children
    )


def _close(a: int, b: int) -> bool:
    """Whether two sizes are within a quarter of each other. The allocator rounds equal tensors to unequal blocks."""
    return abs(a - b) <= max(a, b) / 4


def _label(name: str, group: Sequence[ModuleMemory]) -> str:
    if name != "*":
        return name
    indices = sorted({int(module.name) for module in group})
    if len(indices) <= _MOST_LISTED:
        return ", ".join(map(str, indices))
    return f"{indices[0]}..{indices[-1]} ({len(indices)} layers)"


def _sum(parts: Sequence[ModuleMemory | Branch]) -> Counter[str]:
    return sum((Counter(part.breakdown) for part in parts), Counter())
