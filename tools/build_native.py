"""Builds the C extensions of pyproject.toml in place, if a source or a header has changed.

Usage: python -m tools.build_native

An installation goes on without an extension that does not compile. Here that is an error, since the tests would
otherwise pass on the replay in Python, or on a binary from before the change.
"""

import warnings
from pathlib import Path

from setuptools import setup
from setuptools.command.build_ext import build_ext


class RequiredBuild(build_ext):
    def run(self) -> None:
        for extension in self.extensions:
            extension.optional = False
            headers = {str(header) for source in extension.sources for header in Path(source).parent.rglob("*.h")}
            extension.depends = [*extension.depends, *sorted(headers), "pyproject.toml"]
        super().run()


if __name__ == "__main__":
    # Its remarks on pyproject.toml would bury the compiler's on every `make test`.
    warnings.filterwarnings("ignore", module="setuptools")
    setup(cmdclass={"build_ext": RequiredBuild}, script_args=["--quiet", "build_ext", "--inplace"])
