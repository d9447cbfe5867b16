"""Finds a card by the name that someone wrote. Whole words are compared, never parts of them."""

import difflib
import re
from functools import cache

from oomcheck.errors import InputError
from oomcheck.gpus.cards import ListedCard, catalogue

BRANDS = frozenset({"nvidia", "geforce", "tesla", "gpu"})
SERIES = frozenset({"rtx", "gtx"})
# `1c.` is a share of the slice's multiprocessors and `+me` adds media engines. Neither changes its memory.
_MIG_PROFILE = re.compile(r"(?:mig\W*)?(?:\dc\.)?(?<![a-z0-9])(\dg)[._-](\d+gb)(?:\+[a-z.]+)?")
_ADVICE = (
    "`oomcheck gpus` lists the catalogue. For another card, set gpu.memory, gpu.capability and gpu.multiprocessors."
)


def find_card(name: str) -> ListedCard:
    """The one card that a key, a name from the driver, or some words about it stand for.

    Where the driver prints one name for cards of two sizes, that name stands for the smaller.
    """
    if printed := cards_printed_as(name):
        return printed[0]
    profile = _MIG_PROFILE.search(name[:200].lower())
    found = _slices(profile) if profile else _unsliced(_words(name))
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"{name!r} could be more than one card", f"Use one of: {_listing(found)}.", key="gpu.name")
    near = _near(name, sliced=profile is not None)
    remedy = f"Did you mean {_listing(near)}?\n{_ADVICE}" if near else _ADVICE
    raise InputError(f"the catalogue has no card {name[:80]!r}", remedy, key="gpu.name")


def cards_printed_as(name: str) -> list[ListedCard]:
    """The cards that have exactly this name among their aliases, smallest first."""
    printed = " ".join(name.lower().split()).removeprefix("nvidia ")
    found = [card for card in catalogue() if printed in map(str.lower, card.aliases)]
    return sorted(found, key=lambda card: card.capacity_bytes)


def _unsliced(words: frozenset[str]) -> list[ListedCard]:
    """The cards, MIG slices aside, that the words may stand for.

    A key wins. Otherwise the words must hold a card's model, and nothing that is untrue of that card.
    """
    cards = [card for card in catalogue() if card.kind != "slice"]
    found = [card for card in cards if _words(card.key) == words]
    found = found or [card for card in cards if words in map(_words, (card.name, *card.aliases))]
    found = found or [card for card in cards if _model(card) <= words <= _vocabulary(card)]
    # `4090` is the card of that name, and `2060` the one whose key needs no size.
    return [card for card in found if _words(card.key) - SERIES == words - SERIES] or found


def _slices(profile: re.Match[str]) -> list[ListedCard]:
    """The MIG slices with the matched profile, of the card that the rest of the name gives, if any."""
    rest = _words(f"{profile.string[: profile.start()]} {profile.string[profile.end() :]}") - {"mig"}
    parents = {card.key for card in _unsliced(rest)}
    ending = f"-mig-{profile[1]}.{profile[2]}"
    return [card for card in catalogue() if card.key.endswith(ending) and (not rest or parents & set(card.slice_of))]


def _near(name: str, *, sliced: bool) -> list[ListedCard]:
    cards = {card.key: card for card in catalogue() if (card.kind == "slice") == sliced}
    near = [card for card in cards.values() if _model(card) <= _words(name)]
    return near or [cards[key] for key in difflib.get_close_matches("-".join(name.lower().split())[:80], cards)]


@cache
def _words(name: str) -> frozenset[str]:
    """The words of a card's name in one spelling, without its brand."""
    text = name.lower()
    text = re.sub(r"(?<![a-z0-9])(\d+)\s*(?:gib|gb|g)(?![a-z0-9])", r"\1gb", text)
    text = re.sub(r"\b(rtx|gtx)(?=a?\d)|(?<=\d)(?=ti|super|ada)|(?<=ti)(?=super)|(?<=090)(?=d\b)", r"\g<0> ", text)
    text = re.sub(r"(?<![a-z])sxm\d", "sxm", text).replace("pci-e", "pcie").replace("mobile", "laptop")
    return frozenset(re.findall(r"[^\W_]+", text)) - BRANDS


def _model(card: ListedCard) -> frozenset[str]:
    """The words that every name of the card must have: its key without the series, size and form factor."""
    return frozenset(word for word in _words(card.key) - SERIES - {"pcie"} if not word.endswith("gb"))


def _vocabulary(card: ListedCard) -> frozenset[str]:
    return _words(" ".join((card.key, card.name, f"{card.label_gb}gb", *card.aliases)))


def _listing(cards: list[ListedCard]) -> str:
    return ", ".join(f"{card.key} ({card.name})" for card in cards)
