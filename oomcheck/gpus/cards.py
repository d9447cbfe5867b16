"""The catalogue of cards in `cards.csv`."""

import csv
from dataclasses import dataclass
from functools import cache
from pathlib import Path

MIB = 1 << 20
FROM_MULTIPROCESSORS = "multiprocessors"


@dataclass(frozen=True)
class ListedCard:
    key: str
    name: str
    label_gb: int
    """The size that the card is sold as."""
    capacity_bytes: int
    """What CUDA reports as the total."""
    capability: tuple[int, int]
    multiprocessors: int
    overhead_bytes: int
    """The CUDA context and loaded kernels of one process."""
    overhead_from: str
    """The key of the card on which the overhead was measured, or `FROM_MULTIPROCESSORS`."""
    aliases: tuple[str, ...]
    source: str
    """Where the capacity comes from."""
    kind: str = "card"
    """`card`, `laptop`, `slice` for a MIG instance, or `unified` for one that shares the host's memory."""
    ecc: bool | None = None
    """Whether the capacity is that with ECC, for a card whose owner chooses and on which it takes memory."""
    slice_of: tuple[str, ...] = ()
    """The keys of the cards that can be cut into this slice."""
    display: bool = False
    """Whether it is of a kind that often drives a display: a GeForce, a TITAN or a laptop's."""

    @property
    def overhead_measured(self) -> bool:
        """False when the overhead is borrowed from another card, or estimated."""
        return self.overhead_from == self.key

    @property
    def ecc_bytes(self) -> int:
        """What ECC has taken of the listed capacity. Its check bits fill a sixteenth of GDDR memory."""
        return (self.label_gb << 30) // 16 if self.ecc else 0


def catalogue() -> list[ListedCard]:
    return list(_cards())


def whole_cards() -> list[ListedCard]:
    """The cards that a job can be moved to: no laptop's, no MIG slice, and none with unified memory."""
    return [card for card in _cards() if card.kind == "card"]


def unmeasured_overhead(capability: tuple[int, int], multiprocessors: int) -> tuple[int, str]:
    """The overhead of a card that has no measurement, and where it is from.

    A context grows with the multiprocessors. The line is fitted to tools/accuracy/published/oom-messages.csv. The V100,
    the A100, Hopper and the B200 lie well above it, so their kin borrow the largest figure of their own generation.
    """
    if capability in ((7, 0), (8, 0)) or capability[0] in (9, 10):
        peers = [row for row in _rows() if row["overhead_mib"] and _capability(row) == (capability[0], 0)]
        lender = max(peers, key=lambda row: int(row["overhead_mib"]))
        return int(lender["overhead_mib"]) * MIB, lender["key"]
    return round(40 + 3.4 * multiprocessors) * MIB, FROM_MULTIPROCESSORS


@cache
def _cards() -> list[ListedCard]:
    return [_card(row) for row in _rows()]


@cache
def _rows() -> list[dict[str, str]]:
    with Path(__file__).with_name("cards.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _capability(row: dict[str, str]) -> tuple[int, int]:
    major, minor = row["capability"].split(".")
    return int(major), int(minor)


def _card(row: dict[str, str]) -> ListedCard:
    capability, multiprocessors = _capability(row), int(row["multiprocessors"])
    if row["overhead_mib"]:
        overhead, lender = int(row["overhead_mib"]) * MIB, row["key"]
    else:
        overhead, lender = unmeasured_overhead(capability, multiprocessors)
    return ListedCard(
        key=row["key"],
        name=row["name"],
        label_gb=int(row["label_gb"]),
        capacity_bytes=int(row["cuda_total_mib"]) * MIB,
        capability=capability,
        multiprocessors=multiprocessors,
        overhead_bytes=overhead,
        overhead_from=lender,
        aliases=tuple(filter(None, row["aliases"].split("|"))),
        source=row["capacity_source"],
        kind=row["kind"] or "card",
        ecc={"on": True, "off": False, "": None}[row["ecc"]],
        slice_of=tuple(filter(None, row["slice_of"].split("|"))),
        display=bool(row["display"]),
    )
