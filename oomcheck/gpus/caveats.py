"""Sentences about how a real card may differ from the catalogue's."""

from oomcheck.gpus.cards import MIB, Card
from oomcheck.gpus.names import cards_printed_as

# The driver prints the same name for these and for a smaller model, whose capacity no source gives.
_SMALLER_MODEL_GB = {"rtx-3050-8gb": 6, "rtx-3060": 8}


def context_caveat(card: Card) -> str:
    basis = (
        "the median in public logs from this card"
        if card.overhead_measured
        else f"a cautious figure borrowed from {card.overhead_from}, as this card has no measurement"
    )
    return f"The CUDA context is taken to hold {card.overhead_bytes // MIB} MiB, {basis}; gpu.overhead replaces it."


def capacity_caveats(card: Card, written: str) -> list[str]:
    """Why the card that someone called `written` may have another capacity than the listed one."""
    caveats = []
    if larger := cards_printed_as(written)[1:]:
        keys = " or ".join(other.key for other in larger)
        caveats.append(f"The driver gives this name to two sizes. The smaller is taken; the other is {keys}.")
    if size := _SMALLER_MODEL_GB.get(card.key):
        caveats.append(f"This is the {card.label_gb} GB model. For the {size} GB one of the same name, set gpu.memory.")
    if card.ecc is True:
        caveats.append("The capacity is that with ECC on. With it off, the card has about 6% more; set gpu.memory.")
    if card.ecc is False:
        caveats.append("The capacity is that with ECC off. With it on, the card has about 6% less; set gpu.memory.")
    return caveats


UNIFIED_CAVEAT = (
    "This card shares its memory with the host. What the job keeps on the CPU, its loader's workers included, is not "
    "counted; add it to gpu.overhead."
)
