"""Keeps a name or a print of the user's from being read as a command by the CI system that logs it."""

import re

# GitHub's runner obeys a line that starts with `::` after any spaces, and the older `##[` anywhere in a line.
_COMMAND = re.compile(r"(?:^|(?<=[\r\n]))[^\S\r\n]*:(?=:)|##(?=\[)")


def defused(text: str) -> str:
    """The text with a backslash in each mark that starts a CI command. Defusing it again changes nothing."""
    return _COMMAND.sub(r"\g<0>\\", text)
