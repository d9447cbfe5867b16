"""The card that a job is held against: from the catalogue, or from CUDA."""

from oomcheck.gpus.cards import Card, catalogue
from oomcheck.gpus.gpu import Gpu
from oomcheck.gpus.names import find_card
from oomcheck.gpus.resolve import resolve_gpu

__all__ = ["Card", "Gpu", "catalogue", "find_card", "resolve_gpu"]
