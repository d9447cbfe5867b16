"""Tells oomcheck's own files, installed libraries' and the user's apart."""

import os
import site
import sys
import sysconfig
from functools import cache, lru_cache

PACKAGE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "")
"""The folder of oomcheck's own source, with a separator at its end."""


@cache
def library_folders() -> tuple[str, ...]:
    folders = {sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")}
    folders |= {*site.getsitepackages(), site.getusersitepackages()}
    folders |= {entry for entry in sys.path if os.path.basename(entry) in ("site-packages", "dist-packages")}
    return tuple(os.path.join(form(folder), "") for folder in folders for form in (os.path.abspath, os.path.realpath))


@lru_cache(2**14)  # each pass asks about every module that is loaded
def in_library(path: str) -> bool:
    return os.path.join(path, "").startswith(library_folders())


def is_users(path: str) -> bool:
    return not (path.startswith((PACKAGE, "<")) or in_library(path))


def is_users_module(name: str) -> bool:
    return name == "__main__" or is_users(getattr(sys.modules.get(name), "__file__", None) or "<")
