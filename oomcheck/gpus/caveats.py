"""The guesses about how a real card may differ from the catalogue's."""

from collections.abc import Iterator

from oomcheck.gpus.cards import FROM_MULTIPROCESSORS, MIB, ListedCard
from oomcheck.gpus.names import cards_printed_as
from oomcheck.guesses import Guess, estimate, stated

# The driver prints the same name for these and for a smaller model, whose capacity no source gives.
_SMALLER_MODEL_GB = {"rtx-3050-8gb": 6, "rtx-3060": 8}

DISPLAY = estimate(
    "A display may hold 700 MiB of this card.",
    # In tools/accuracy/published/oom-messages.csv, the median on GeForce cards of which no job accounts for a part.
    700 * MIB,
    "Set `gpu.display: false` if it drives none.",
    key="gpu.display",
)
UNIFIED = stated(
    "This card shares its memory with the host. What the job keeps on the CPU, its loader's workers included, is not "
    "counted; add it to gpu.overhead.",
    key="gpu.overhead",
)


def context_caveat(card: ListedCard) -> Guess:
    """The guess that says how large the CUDA context is taken to be, and on what basis."""
    if card.overhead_measured:
        basis = "the median in public logs from this card"
    elif card.overhead_from == FROM_MULTIPROCESSORS:
        basis = "estimated from its multiprocessors, as this card has no measurement"
    else:
        basis = f"borrowed from {card.overhead_from}, as this card has no measurement"
    what = f"The CUDA context is taken to hold {card.overhead_bytes // MIB} MiB, {basis}; gpu.overhead replaces it."
    return stated(what, key="gpu.overhead")


def capacity_caveats(card: ListedCard, written: str) -> Iterator[Guess]:
    """Why the card that someone called `written` may have another capacity than the listed one."""
    if larger := cards_printed_as(written)[1:]:
        keys = " or ".join(other.key for other in larger)
        yield stated(f"The driver gives this name to two sizes. The smaller is taken; the other is {keys}.")
    if size := _SMALLER_MODEL_GB.get(card.key):
        yield stated(f"This is the {card.label_gb} GB model. For the {size} GB one of the same name, set gpu.memory.")
    if card.ecc is True:
        what = f"With ECC on, this card has {card.ecc_bytes // MIB:,} MiB less."
        remedy = f"Set `gpu.memory` to what yours has, which is {card.capacity_bytes // MIB}MiB with ECC."
        yield estimate(what, card.ecc_bytes, remedy, key="gpu.memory")
    if card.ecc is False:
        yield stated("The capacity is that with ECC off. With it on, the card has about 6% less; set gpu.memory.")
