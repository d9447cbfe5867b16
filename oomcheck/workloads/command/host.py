"""Holds a script's tensors on the host against the memory of its machine."""

import os
from dataclasses import replace

from oomcheck.result import Failure, Result
from oomcheck.trace.labels import Category, Phase
from oomcheck.units import format_bytes as size
from oomcheck.workloads.command.workload import CommandWorkload


def with_host(result: Result, job: CommandWorkload) -> Result:
    """Adds the main memory that the script needs.

    The figure is a lower bound, so it can make the verdict `oom`, and never `fits`.
    """
    need, line, limit = job.script.host_bytes, job.script.host_line, _limit(job)
    result = replace(result, host_bytes=need)
    if limit is None or need <= limit or result.verdict == "oom":
        return result
    failure = Failure(
        epoch=0,
        step=None,
        phase=Phase.SETUP.value,
        module="",
        operator="",
        request_bytes=need,
        tensor_bytes=need,
        category=Category.OTHER.value,
        line=line,
        shape=[],
        dtype="",
        note="",
        allocated_bytes=need,
        reserved_bytes=need,
        free_bytes=limit,
        fragmentation=False,
        batch_size=job.batch_size,
        dims={},
        steps_done=None,
        progress=None,
        rank=0,
        sample_ids=[],
        device="host",
    )
    whose = "The tensors of a machine's ranks take" if job.script.ranks > 1 else "The job's tensors take"
    place = f" at {line}" if line else ""
    reason = f"{whose} at least {size(need)} of main memory{place}, and the host has {size(limit)}."
    return replace(result, verdict="oom", reason=reason, failure=failure, fault=None)


def _limit(job: CommandWorkload) -> int | None:
    """The host's memory in bytes, or None if unknown. A job held against the local card runs on this machine."""
    if job.settings.host.memory or job.gpu.platform == "unknown":
        return job.settings.host.memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
