"""Searches the catalogue for cards that a job fits."""

from collections.abc import Iterator

from oomcheck.analysis.case import Case
from oomcheck.analysis.workload import AnyWorkload, safe_room
from oomcheck.errors import InputError
from oomcheck.gpus import Gpu, catalogue
from oomcheck.result import SmallestCard

_CARDS_TRIED = 4


def roomy_cards(case: Case[AnyWorkload]) -> Iterator[Gpu]:
    """The catalogue's cards that may be enough, smallest first, one of each size.

    None is older than the job's own card (or than Ampere), since its kernels could take more memory. Among cards that
    are sold as one size, one that has the same kernels, and so needs no new trace, comes first.
    """
    own, need = case.gpu, case.workload.estimate()
    offered: set[int] = set()
    kernels = (own.capability, own.multiprocessors)

    for card in sorted(
        catalogue(), key=lambda c: (c.label_gb, (c.capability, c.multiprocessors) != kernels, -c.capacity_bytes)
    ):
        if card.label_gb in offered or card.capacity_bytes < need or card.capability < min(own.capability, (8, 0)):
            continue
        try:
            gpu = case.workload.card_named(card.key)
        except InputError:
            continue
        if safe_room(gpu) >= need:
            offered.add(card.label_gb)
            yield gpu


def smallest_card(case: Case[AnyWorkload]) -> SmallestCard | None:
    """For a job that fits: the smallest card on which the same kernels would, if that is smaller than its own."""
    for gpu, _ in zip(roomy_cards(case), range(_CARDS_TRIED), strict=False):
        if gpu.capacity_bytes > case.gpu.capacity_bytes * 0.95:
            break
        if case.survives(gpu):
            return SmallestCard(gpu.key, gpu.name, gpu.capacity_bytes)
    return None
