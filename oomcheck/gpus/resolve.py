"""Turns the `gpu` section of a config into the card that the job is held against."""

from dataclasses import replace

from oomcheck.config.settings import DistributedSettings, GpuSettings
from oomcheck.errors import InputError
from oomcheck.gpus.cards import MIB, Card, borrow_overhead
from oomcheck.gpus.caveats import UNIFIED_CAVEAT, capacity_caveats, context_caveat
from oomcheck.gpus.gpu import Gpu, Platform
from oomcheck.gpus.names import cards_printed_as, find_card
from oomcheck.gpus.query import LocalDevice, local_platform, query_device
from oomcheck.guesses import stated

NCCL_BYTES = 1536 * MIB
"""The top of the 0.5 to 1.5 GiB that public reports give for one communicator."""


def resolve_gpu(settings: GpuSettings, distributed: DistributedSettings | None = None) -> Gpu:
    """`gpu.overhead` replaces the context and NCCL. What other processes hold on a local card is added to it."""
    platform: Platform = "unknown"
    others, caveats = 0, []
    if settings.describes_card:
        card = _described_card(settings)
    elif settings.name.strip().lower() == "auto":
        (card, others), platform = _local_card(query_device()), local_platform()
    else:
        card = find_card(settings.name)
        caveats = capacity_caveats(card, settings.name) if settings.memory is None else []
    capacity = card.capacity_bytes if settings.memory is None else settings.memory
    margin = int(settings.margin * capacity if settings.margin < 1 else settings.margin)
    overhead, assumptions = settings.overhead, []
    if overhead is None:
        overhead = card.overhead_bytes
        assumptions.append(context_caveat(card))
        if distributed and distributed.world_size > 1:
            overhead += NCCL_BYTES
            assumptions.append(
                f"NCCL is taken to hold {NCCL_BYTES // MIB} MiB on each card, the top of what is reported for one "
                "communicator; set gpu.overhead if the job makes several process groups."
            )
            if distributed.strategy == "zero3":  # DeepSpeed clones the world group, and stage 3 broadcasts on both
                overhead += NCCL_BYTES
                assumptions.append("ZeRO 3 has two communicators, so that is counted twice.")
            elif 1 < distributed.tensor_parallel < distributed.world_size:
                overhead += NCCL_BYTES
                assumptions.append("A mesh of two dimensions has two communicators, so that is counted twice.")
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
    assumptions += caveats
    if card.kind == "unified":
        assumptions.append(UNIFIED_CAVEAT)
    if others >= MIB:
        assumptions.append(f"Other processes hold {others // MIB} MiB of this card now, and are taken to keep it.")
    return Gpu(
        key=card.key,
        name=card.name,
        capacity_bytes=capacity,
        overhead_bytes=overhead + others,
        margin_bytes=margin,
        capability=_capability(settings) or card.capability,
        multiprocessors=settings.multiprocessors or card.multiprocessors,
        other_processes_bytes=others,
        guesses=tuple(map(stated, assumptions)),
        platform=platform,
        context_bytes=card.overhead_bytes if settings.overhead is None else None,
    )


def _capability(settings: GpuSettings) -> tuple[int, int] | None:
    if settings.capability is None:
        return None
    major, minor = settings.capability.split(".")
    return int(major), int(minor)


def _described_card(settings: GpuSettings) -> Card:
    """A card that the config gives wholly. Only the overhead comes from the catalogue, if the name is listed there."""
    name = "configured card" if settings.name.strip().lower() == "auto" else settings.name
    try:
        return find_card(name)
    except InputError:
        return _unlisted_card("custom", name, _capability(settings) or (0, 0), settings.multiprocessors or 0)


def _unlisted_card(key: str, name: str, capability: tuple[int, int], multiprocessors: int) -> Card:
    overhead, lender = borrow_overhead(capability, multiprocessors)
    return Card(key, name, 0, 0, capability, multiprocessors, overhead, lender, (), "")


def _local_card(device: LocalDevice) -> tuple[Card, int]:
    """The card, with the catalogue's overhead if it is listed there, and what other processes hold of it."""
    capability = (device.major, device.minor)
    try:
        namesakes = cards_printed_as(device.name) or [find_card(device.name)]
        card = min(namesakes, key=lambda card: abs(card.capacity_bytes - device.total))
    except InputError:
        card = _unlisted_card("auto", device.name, capability, device.multiprocessors)
    card = replace(
        card,
        name=device.name,
        capacity_bytes=device.total,
        capability=capability,
        multiprocessors=device.multiprocessors,
        kind="unified" if device.integrated else card.kind,
    )
    if device.others is not None:
        return card, device.others
    # The asking process had a context of its own, which the overhead already stands for.
    return card, max(device.total - (device.free or 0) - card.overhead_bytes, 0)
