"""The remedy for a name that is not among the known ones."""

import difflib
from collections.abc import Iterable

_MOST_LISTED = 24


def suggest(name: object, known: Iterable[str], kind: str = "choices") -> str:
    """Names the nearest known name, or lists them all when none is near."""
    by_lower = {choice.lower(): choice for choice in known}
    if not by_lower:
        return f"There are no {kind}."
    if near := difflib.get_close_matches(str(name)[:100].lower(), by_lower, n=1, cutoff=0.65):
        return f"Did you mean `{by_lower[near[0]]}`?"
    listed = [choice[:40] for choice in by_lower.values()][:_MOST_LISTED]
    more = f" and {len(by_lower) - len(listed)} more" if len(by_lower) > len(listed) else ""
    return f"The {kind} are: {', '.join(listed)}{more}."
