"""Turns the `gpu` section of a config into the card that the job is held against."""

from collections.abc import Mapping
from dataclasses import replace

from oomcheck.config.settings import GpuSettings
from oomcheck.errors import InputError
from oomcheck.gpus import caveats
from oomcheck.gpus.cards import MIB, ListedCard, unmeasured_overhead
from oomcheck.gpus.gpu import Gpu, Platform
from oomcheck.gpus.names import cards_printed_as, find_card
from oomcheck.gpus.query import LocalDevice, local_platform, query_device
from oomcheck.gpus.ranks import ALONE, OtherRanks, nccl
from oomcheck.guesses import Guess, stated


def resolve_gpu(settings: GpuSettings, ranks: OtherRanks = ALONE, variables: Mapping[str, str] | None = None) -> Gpu:
    """The card, with every uncertain part of its overhead at the low end, and a guess that gives the high end.

    `variables` are those that the job's command sets, which may choose another of the local cards.
    """
    platform: Platform = "unknown"
    others, ecc, of_capacity = 0, 0, list[Guess]()
    if settings.describes_card:
        card = _described_card(settings)
    elif settings.name.strip().lower() == "auto":
        (card, others), platform = _local_card(query_device(variables)), local_platform()
    else:
        card = find_card(settings.name)
        if settings.memory is None:
            ecc, of_capacity = card.ecc_bytes, list(caveats.capacity_caveats(card, settings.name))
    capacity = card.capacity_bytes if settings.memory is None else settings.memory
    margin = int(settings.margin * capacity if settings.margin < 1 else settings.margin)
    _check(settings, capacity, margin)
    capability = _capability(settings) or card.capability
    overhead, guesses = _own_overhead(settings, card, capability, ranks.communicators)
    guests = ranks.guests * min(card.overhead_bytes, overhead) + ranks.guest_bytes
    guesses += of_capacity
    if card.kind == "unified":
        guesses.append(caveats.UNIFIED)
    if others >= MIB:
        guesses.append(stated(f"Other processes hold {others // MIB} MiB of this card now, and are taken to keep it."))
    return Gpu(
        key=card.key,
        name=card.name,
        capacity_bytes=capacity + ecc,
        overhead_bytes=overhead + others + guests,
        margin_bytes=margin,
        capability=capability,
        multiprocessors=settings.multiprocessors or card.multiprocessors,
        other_processes_bytes=others,
        other_ranks_bytes=guests,
        ecc_bytes=ecc,
        guesses=tuple(guesses),
        platform=platform,
        context_bytes=card.overhead_bytes if settings.overhead is None else None,
    )


def _own_overhead(
    settings: GpuSettings, card: ListedCard, capability: tuple[int, int], communicators: int
) -> tuple[int, list[Guess]]:
    """What the job's own process holds outside the allocator, and the guesses that `gpu.overhead` replaces."""
    if settings.overhead is not None:
        return settings.overhead, [caveats.DISPLAY] if settings.display else []
    overhead, guesses = card.overhead_bytes, [caveats.context_caveat(card)]
    if communicators:
        low, guess = nccl(capability, communicators)
        overhead += low
        guesses.append(guess)
    if card.display if settings.display is None else settings.display:
        guesses.append(caveats.DISPLAY)
    return overhead, guesses


def _check(settings: GpuSettings, capacity: int, margin: int) -> None:
    if settings.overhead is not None and settings.overhead >= capacity:
        raise InputError(
            f"an overhead of {settings.overhead // MIB} MiB leaves nothing of a card of {capacity // MIB} MiB",
            "Give only the memory taken outside PyTorch's allocator, such as 500MiB.",
            key="gpu.overhead",
        )
    if not 0 <= margin < capacity:
        raise InputError(
            f"a margin of {margin // MIB} MiB does not fit a card of {capacity // MIB} MiB",
            "Give a share such as 0.05, or a size such as 1GiB.",
            key="gpu.margin",
        )


def _capability(settings: GpuSettings) -> tuple[int, int] | None:
    if settings.capability is None:
        return None
    major, minor = settings.capability.split(".")
    return int(major), int(minor)


def _described_card(settings: GpuSettings) -> ListedCard:
    """A card that the config gives wholly. Only the overhead comes from the catalogue, if the name is listed there."""
    name = "configured card" if settings.name.strip().lower() == "auto" else settings.name
    try:
        return find_card(name)
    except InputError:
        return _unlisted_card("custom", name, _capability(settings) or (0, 0), settings.multiprocessors or 0)


def _unlisted_card(key: str, name: str, capability: tuple[int, int], multiprocessors: int) -> ListedCard:
    overhead, lender = unmeasured_overhead(capability, multiprocessors)
    return ListedCard(key, name, 0, 0, capability, multiprocessors, overhead, lender, (), "")


def _local_card(device: LocalDevice) -> tuple[ListedCard, int]:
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
        display=False,  # what one holds has just been measured
    )
    if device.others is not None:
        return card, device.others
    # The asking process had a context of its own, which the overhead already stands for.
    return card, max(device.total - (device.free or 0) - card.overhead_bytes, 0)
