"""The folder that takes all that guarded code writes."""

import contextlib
import os
import shutil
import sys
import tempfile


def make_scratch() -> str:
    """Makes a private folder among the temporary files, and returns its real path."""
    # A Unix socket's path has at most 104 bytes on macOS, whose own temporary folder takes half of them.
    base = "/tmp" if sys.platform == "darwin" else None
    return os.path.realpath(tempfile.mkdtemp(prefix="oomcheck-", dir=base))


def remove_tree(folder: str) -> None:
    """Removes a folder with all in it, even parts without permissions, as an overlay's work folder is."""
    shutil.rmtree(folder, ignore_errors=True)
    if not os.path.exists(folder):
        return
    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
