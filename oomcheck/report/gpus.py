"""The table of the catalogue."""

from collections.abc import Sequence

from oomcheck.gpus import ListedCard
from oomcheck.report.screen import Screen
from oomcheck.units import format_bytes


def render(cards: Sequence[ListedCard], screen: Screen) -> str:
    rows = [
        [
            screen.paint(card.key, "code"),
            card.name,
            format_bytes(card.capacity_bytes),
            ".".join(map(str, card.capability)),
            f"{'' if card.overhead_measured else '~'}{card.overhead_bytes >> 20} MiB",
        ]
        for card in cards
    ]
    screen.table(["Key", "Name", "Capacity", "Compute", "Overhead"], rows, "llrrr")
    screen.gap()
    screen.wrap(
        "Capacity is the least that CUDA was seen to report. Overhead is the CUDA context; with ~ it is "
        "estimated. For a card that is not here, set gpu.memory, gpu.capability and gpu.multiprocessors.",
        "dim",
    )
    return screen.text()
