"""What to say of a library that is older than oomcheck is written for.

Installing oomcheck must leave the user's libraries alone, so the package names no oldest release of them. An older
one is tried all the same, and named when the check then fails.
"""

import re
import sys
from collections.abc import Mapping

OLDEST = {"torch": (2, 6), "transformers": (4, 52), "peft": (0, 15)}
"""The oldest releases that the tests run on."""


def release_of(library: str) -> tuple[int, ...]:
    """The first two numbers of an imported library's version. Empty if it is not imported."""
    return tuple(map(int, re.findall(r"\d+", str(getattr(sys.modules.get(library), "__version__", "")))[:2]))


def too_old() -> dict[str, str]:
    """Each imported library that is older than `OLDEST` allows, with its release."""
    return {name: str(sys.modules[name].__version__) for name in OLDEST if () < release_of(name) < OLDEST[name]}


def remedy(old: Mapping[str, str]) -> str:
    """The way out of a failure that these libraries may have caused, or "" if there are none."""
    if not old:
        return ""
    installed = " and ".join(f"{name} {release}" for name, release in old.items())
    wanted = " ".join(f"'{name}>={_written(name)}'" for name in old)
    return (
        f"This environment has {installed}, which may be too old for oomcheck. Leave the one that you train in as it "
        f"is, and run the check in a copy of it after `pip install {wanted}`."
    )


def warnings(old: Mapping[str, str]) -> list[str]:
    """A warning for each old library, after a trace that succeeded. Torch is left out, as it has a self-check."""
    return [
        f"{name} {release} is older than the oldest release that oomcheck is tested on, {_written(name)}."
        for name, release in old.items()
        if name != "torch"
    ]


def _written(name: str) -> str:
    return ".".join(map(str, OLDEST[name]))
