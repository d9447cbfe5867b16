"""The table of a sweep."""

from collections.abc import Sequence

from oomcheck.report.screen import Screen
from oomcheck.report.wording import yaml_value
from oomcheck.result.sweep import SweepRow
from oomcheck.units import format_bytes


def render(rows: Sequence[SweepRow], screen: Screen) -> str:
    keys = list(rows[0].set)
    limit = "Safe budget" if any(row.max_safe_budget is not None for row in rows) else "Safe batch"
    cells = [
        [
            *(screen.paint(yaml_value(row.set[key])) for key in keys),
            screen.paint(row.gpu_name),
            format_bytes(row.capacity_bytes),
            screen.paint(_limit(row), "bold"),
            format_bytes(row.need_bytes) if row.need_bytes else "",
            screen.paint(row.verdict, row.verdict),
        ]
        for row in rows
    ]
    screen.table([*keys, "GPU", "Capacity", limit, "Need", "Verdict"], cells, "l" * len(keys) + "lrrrl")
    screen.gap()
    screen.wrap("Need and verdict are for the batches that the job has now.", "dim")
    if any(row.max_likely_batch_size for row in rows):
        screen.wrap("A batch size with ~ would fit but for a doubt.", "dim")
    for reason in dict.fromkeys(row.reason for row in rows if row.reason):
        screen.wrap(reason, "tight", lead="! ", lead_style="tight")
    return screen.text()


def _limit(row: SweepRow) -> str:
    if row.max_likely_batch_size:
        return f"~{row.max_likely_batch_size:,}"
    limit = row.max_safe_batch_size if row.max_safe_budget is None else row.max_safe_budget
    return "?" if limit is None else f"{limit:,.10g}" if limit else "none"
