"""The cards to offer a job in place of its own."""

from collections.abc import Iterator

from oomcheck.config.settings import GpuSettings
from oomcheck.errors import InputError
from oomcheck.gpus.cards import whole_cards
from oomcheck.gpus.gpu import Gpu
from oomcheck.gpus.ranks import ALONE, OtherRanks
from oomcheck.gpus.resolve import resolve_gpu

_AMPERE = (8, 0)


def cards_with_room(
    need_bytes: int,
    own: Gpu,
    settings: GpuSettings,
    ranks: OtherRanks = ALONE,
    least_gain: float = 0.0,
) -> Iterator[Gpu]:
    """The cards that leave the allocator `need_bytes` and keep their margin, in the order of their capacity.

    The caller takes the first on which the job survives. So each has more room than the one before, by the share
    `least_gain` if trying one is costly. None is older than `own` (or than Ampere), since its kernels could take more
    memory. Of two with one capacity, the one with the kernels of `own` comes first, as it needs no new trace.
    """
    kernels = (own.capability, own.multiprocessors)
    cards = [card for card in whole_cards() if card.capability >= min(own.capability, _AMPERE)]
    cards.sort(
        key=lambda card: (card.capacity_bytes + card.ecc_bytes, (card.capability, card.multiprocessors) != kernels)
    )
    of_own_card = dict.fromkeys(("memory", "capability", "multiprocessors", "overhead"))
    for card in cards:
        try:
            gpu = resolve_gpu(settings.model_copy(update={**of_own_card, "name": card.key}), ranks)
        except InputError:  # the margin is larger than this card
            continue
        room = gpu.capacity_bytes - gpu.overhead_bytes - gpu.margin_bytes - gpu.uncertain_bytes
        if room >= need_bytes:
            yield gpu
            need_bytes = int(room * (1 + least_gain)) + 1
