"""The default overheads against public out-of-memory messages.

Usage: PYTHON -m tools.accuracy.overheads

published/oom-messages.csv has the figures of each message in MiB, and its source: the page, or a GitHub search for the
figures. The overhead is what the process has in use, less what PyTorch has reserved. The card is mostly inferred from
the capacity and the overhead. It, the number of cards, the kind of work and the note are model-labelled.
"""

import csv
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from oomcheck.config.settings import GpuSettings
from oomcheck.gpus import Gpu, OtherRanks, find_card, resolve_gpu
from oomcheck.gpus.cards import MIB
from oomcheck.gpus.ranks import nccl_range
from tools.markdown import table

_ROUNDING = 32
"""A message gives its larger figures to a hundredth of a GiB, and three of them make the overhead."""


class Message(NamedTuple):
    gpu: Gpu
    """With the defaults, and one communicator if the job had several cards."""
    several_cards: bool
    overhead_mib: int

    @property
    def excess_mib(self) -> int:
        """What the job held beyond the default's low end."""
        return self.overhead_mib - self.gpu.overhead_bytes // MIB

    @property
    def is_covered(self) -> bool:
        """Whether a job that `fits` has room for that."""
        return self.excess_mib * MIB <= self.gpu.uncertain_bytes + self.gpu.margin_bytes

    @property
    def kind(self) -> str:
        if self.several_cards:
            low, high = (end // MIB for end in nccl_range(self.gpu.capability))
            return f"Several cards, NCCL {low:,} to {high:,}"
        return "One card, measured" if find_card(self.gpu.key).overhead_measured else "One card, estimated"


def messages() -> list[Message]:
    """Those that give both a card and an overhead."""
    with (Path(__file__).with_name("published") / "oom-messages.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["card"] and row["overhead_mib"]]
    return [_message(row["card"], row["gpus"] == "multi", int(row["overhead_mib"])) for row in rows]


def _message(card: str, several: bool, overhead_mib: int) -> Message:
    return Message(resolve_gpu(GpuSettings(name=card), OtherRanks(int(several))), several, overhead_mib)


def summary() -> str:
    by_kind = defaultdict(list)
    for message in messages():
        by_kind[message.kind].append(message)
    rows = [
        (
            kind,
            len(found),
            f"{median(each.excess_mib for each in found):+,.0f}",
            sum(each.excess_mib < -_ROUNDING for each in found),
            sum(not each.is_covered for each in found),
        )
        for kind, found in sorted(by_kind.items())
    ]
    return table(("Job", "Messages", "Median less the default, MiB", "Below the default", "Past the margin"), rows)


if __name__ == "__main__":
    print(summary())
