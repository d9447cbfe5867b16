"""Turns the `gpu` section of a config into the card that the job is held against."""

from dataclasses import replace

from oomcheck.config.settings import DistributedSettings, GpuSettings
from oomcheck.errors import InputError
from oomcheck.gpus.cards import MIB, Card, borrow_overhead
from oomcheck.gpus.gpu import Gpu
from oomcheck.gpus.names import find_card
from oomcheck.gpus.query import LocalDevice, query_device

NCCL_BYTES = 1536 * MIB
"""The top of the 0.5 to 1.5 GiB that public reports give for one communicator."""


def resolve_gpu(settings: GpuSettings, distributed: DistributedSettings | None = None) -> Gpu:
    """`gpu.overhead` replaces the context and NCCL. What other processes hold on a local card is added to it."""
    if settings.name.strip().lower() == "auto":
        card, others = _local_card(query_device())
    else:
        card, others = find_card(settings.name), 0
    capacity = card.capacity_bytes if settings.memory is None else settings.memory
    margin = int(settings.margin * capacity if settings.margin < 1 else settings.margin)
    overhead, assumptions = settings.overhead, []
    if overhead is None:
        overhead = card.overhead_bytes
        assumptions.append(_context_assumption(card))
        if distributed and distributed.world_size > 1:
            overhead += NCCL_BYTES
            assumptions.append(
                f"NCCL is taken to hold {NCCL_BYTES // MIB} MiB on each card, the top of what is reported for one "
                "communicator; set gpu.overhead if the job makes several process groups."
            )
    elif overhead >= capacity:
        raise InputError(
            f"an overhead of {overhead // MIB} MiB leaves nothing of a card of {capacity // MIB} MiB",
            "Give only the memory taken outside PyTorch's allocator, such as 500MiB.",
            key="gpu.overhead",
        )
    if not 0 <= margin < capacity:
        raise InputError(
            f"a margin of {margin // MIB} MiB does not fit a card of {capacity // MIB} MiB",
            "Give a share such as 0.05, or a size such as 1GiB.",
            key="gpu.margin",
        )
    if others >= MIB:
        assumptions.append(f"Other processes hold {others // MIB} MiB of this card now, and are taken to keep it.")
    return Gpu(
        key=card.key,
        name=card.name,
        capacity_bytes=capacity,
        overhead_bytes=overhead + others,
        margin_bytes=margin,
        capability=card.capability,
        multiprocessors=card.multiprocessors,
        other_processes_bytes=others,
        assumptions=tuple(assumptions),
    )


def _local_card(device: LocalDevice) -> tuple[Card, int]:
    """The card, with the catalogue's overhead if it is listed there, and what other processes hold of it."""
    capability = (device.major, device.minor)
    try:
        card = find_card(device.name)
    except InputError:
        overhead, lender = borrow_overhead(capability, device.multiprocessors)
        card = Card("auto", device.name, 0, 0, capability, 0, overhead, lender, (), "CUDA")
    card = replace(
        card,
        name=device.name,
        capacity_bytes=device.total,
        capability=capability,
        multiprocessors=device.multiprocessors,
    )
    if device.others is not None:
        return card, device.others
    # The asking process had a context of its own, which the overhead already stands for.
    return card, max(device.total - (device.free or 0) - card.overhead_bytes, 0)


def _context_assumption(card: Card) -> str:
    basis = (
        "the median in public logs from this card"
        if card.overhead_measured
        else f"a cautious figure borrowed from {card.overhead_from}, as this card has no measurement"
    )
    return f"The CUDA context is taken to hold {card.overhead_bytes // MIB} MiB, {basis}; gpu.overhead replaces it."
