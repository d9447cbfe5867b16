"""Finds the files of a data set that is a folder of them."""

import os
from collections.abc import Callable


def files_below(top: str, is_wanted: Callable[[str], bool]) -> list[str]:
    """The sorted paths of the files whose name is wanted. Links are followed, but not round in a circle."""

    def refuse(error: OSError) -> None:
        raise error

    seen, paths = set(), []
    for folder, folders, files in os.walk(top, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(folder))
        folders[:] = [name for name in folders if os.path.realpath(os.path.join(folder, name)) not in seen]
        # macOS leaves a `._name` beside each file that it copies.
        paths += [os.path.join(folder, name) for name in files if is_wanted(name) and not name.startswith("._")]
    return sorted(paths)
