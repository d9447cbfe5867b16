"""Installs all that the pass of a script needs, once in a process."""

import functools

from oomcheck.integrations import install as integrations
from oomcheck.run import pipeline, saving, steering
from oomcheck.tracing.patches import process_group


@functools.cache
def install() -> None:
    integrations.for_scripts()
    for part in (saving, process_group, pipeline, steering):
        part.install()
