"""Installs all that the pass of a script needs, once in a process."""

import functools

from oomcheck.integrations import install as integrations
from oomcheck.run import saving, steering
from oomcheck.run.ranks import fullest
from oomcheck.tracing.patches import process_group


@functools.cache
def install() -> None:
    integrations.for_scripts()
    for part in (saving, process_group, fullest, steering):
        part.install()
