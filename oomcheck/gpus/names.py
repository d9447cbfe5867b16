"""Finds a card by the name that someone wrote. Whole words are compared, never parts of them."""

import difflib
import re

from oomcheck.errors import InputError
from oomcheck.gpus.cards import Card, catalogue

BRANDS = frozenset({"nvidia", "geforce", "tesla", "gpu"})
SERIES = frozenset({"rtx", "gtx"})


def find_card(name: str) -> Card:
    """A key wins. Otherwise the name must hold a card's model, and nothing that is untrue of that card."""
    cards, words = catalogue(), _words(name)
    found = [card for card in cards if _words(card.key) == words]
    found = found or [card for card in cards if words in map(_words, (card.name, *card.aliases))]
    found = found or [card for card in cards if _model(card) <= words <= _vocabulary(card)]
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"{name!r} could be more than one card", f"Use one of: {_listing(found)}.", key="gpu.name")
    near = [card for card in cards if _model(card) <= words]
    close = difflib.get_close_matches("-".join(name.lower().split())[:80], [card.key for card in cards])
    near = near or [card for key in close for card in cards if card.key == key]
    advice = "`oomcheck gpus` lists the catalogue. For another card, name one of its generation and set gpu.memory."
    remedy = f"Did you mean {_listing(near)}?\n{advice}" if near else advice
    raise InputError(f"the catalogue has no card {name[:80]!r}", remedy, key="gpu.name")


def _words(name: str) -> frozenset[str]:
    text = name.lower()
    text = re.sub(r"(?<![a-z0-9])(\d+)\s*(?:gib|gb|g)(?![a-z0-9])", r"\1gb", text)
    text = re.sub(r"\b(rtx|gtx)(?=a?\d)|(?<=\d)(?=ti|super|ada)|(?<=ti)(?=super)", r"\g<0> ", text)
    text = re.sub(r"(?<![a-z])sxm\d", "sxm", text).replace("pci-e", "pcie")
    return frozenset(re.findall(r"[^\W_]+", text)) - BRANDS


def _model(card: Card) -> frozenset[str]:
    """The words that every name of the card must have: its key without the series, size and form factor."""
    return frozenset(word for word in _words(card.key) - SERIES - {"pcie"} if not word.endswith("gb"))


def _vocabulary(card: Card) -> frozenset[str]:
    return _words(" ".join((card.key, card.name, f"{card.label_gb}gb", *card.aliases)))


def _listing(cards: list[Card]) -> str:
    return ", ".join(f"{card.key} ({card.name})" for card in cards)
