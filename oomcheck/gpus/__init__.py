"""The card that a job is held against: from the catalogue, or from CUDA."""

from oomcheck.gpus.cards import ListedCard, catalogue, whole_cards
from oomcheck.gpus.choice import cards_with_room
from oomcheck.gpus.expandable import expandable_caveat, has_expandable_segments
from oomcheck.gpus.gpu import Gpu
from oomcheck.gpus.names import find_card
from oomcheck.gpus.ranks import OtherRanks, other_ranks_of
from oomcheck.gpus.resolve import resolve_gpu

__all__ = [
    "Gpu",
    "ListedCard",
    "OtherRanks",
    "cards_with_room",
    "catalogue",
    "expandable_caveat",
    "find_card",
    "has_expandable_segments",
    "other_ranks_of",
    "resolve_gpu",
    "whole_cards",
]
