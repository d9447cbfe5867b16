"""Measures columns of text and of chat turns, in characters, words or tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from oomcheck.data.conversations import Conversation, as_text, conversation_of, is_printed_list, is_turn, turns_in
from oomcheck.data.readers.length_file import NEVER_SKIPPED, Chunk, LengthFile, Wanted, shown
from oomcheck.data.readers.names import plain
from oomcheck.data.tokens import TokenCounter
from oomcheck.errors import InputError

_PART_OF_A_CHAT = ("system", "tools")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
"""Columns beside the turns that name the files for which a placeholder such as `<image>` stands."""


@dataclass
class _Passage:
    """What one sequence is made of."""

    texts: list[str] = field(default_factory=list)
    turns: list[dict[str, Any]] = field(default_factory=list)
    tools: list[Any] | None = None


class _Piece(NamedTuple):
    text: str
    special_tokens: bool
    """Whether the tokenizer is to put its special tokens around the text."""


class TextMeasure:
    """The lengths of one dim, whose columns are those at `indices` among the file's wanted ones."""

    def __init__(self, source: LengthFile, indices: Sequence[int]) -> None:
        self._source, self._indices = source, indices
        self._dim = source.wanted[indices[0]]
        self._tokens = TokenCounter(self._dim.tokenizer, self._dim.key) if self._dim.tokenizer else None
        added = [index for index in indices if not source.wanted[index].alternative]
        self._readings = [[*added, index] for index in indices if index not in added] or [added]

    def __call__(self, chunk: Chunk) -> np.ndarray:
        return np.asarray(np.max([self._lengths(chunk, indices) for indices in self._readings], axis=0), float)

    def _lengths(self, chunk: Chunk, indices: list[int]) -> np.ndarray:
        columns = [chunk.cells[index] for index in indices]
        if all(type(cell) is str and not is_printed_list(cell) for cells in columns for cell in cells):
            return np.asarray(np.sum([self._count(list(cells)) for cells in columns], axis=0))
        pieces = [(row, piece) for row in range(len(chunk.ids)) for piece in self._pieces(chunk, indices, row)]
        lengths = np.zeros(len(chunk.ids))
        for special in (True, False):  # a tokenizer spreads a list of texts over the cores
            alike = [(row, piece.text) for row, piece in pieces if piece.special_tokens == special]
            counts = self._count([text for _, text in alike], special_tokens=special)
            np.add.at(lengths, np.array([row for row, _ in alike], int), counts)
        return lengths

    def _pieces(self, chunk: Chunk, indices: list[int], row: int) -> list[_Piece]:
        """The texts whose counts add up to the length of one row."""
        passage, wanted = _Passage(), self._dim
        try:
            if all(chunk.cells[index][row] is None for index in self._indices):
                raise InputError("is missing", NEVER_SKIPPED)
            for index in indices:
                wanted = self._source.wanted[index]
                self._add(passage, wanted, chunk.cells[index][row])
            return [*(_Piece(text, True) for text in passage.texts), *self._chat_pieces(passage)]
        except InputError as error:
            if error.key:
                raise
            raise self._source.cell_error(error, wanted, chunk, row) from None

    def _add(self, passage: _Passage, wanted: Wanted, cell: Any) -> None:
        """Puts a cell into the passage as text, chat turns or tools."""
        if cell is None:
            if wanted.alternative:
                raise InputError("is missing", NEVER_SKIPPED)
            self._source.note(f"`{wanted.column}` is missing from some rows, and was counted as empty there.")
        elif turns := turns_in(cell):
            if not all(map(is_turn, turns)):
                stray = next(turn for turn in turns if not is_turn(turn))
                raise InputError(f"holds {shown(stray)}, which is not a chat turn", NEVER_SKIPPED)
            passage.turns += turns
        elif isinstance(cell, str):
            passage.texts.append(cell)
        elif isinstance(cell, list) and all(isinstance(item, str) for item in cell):
            passage.texts += cell
        elif isinstance(cell, list) and plain(wanted.column) in ("tools", "functions"):
            passage.tools = cell
        elif isinstance(cell, int | float) and len(self._indices) > 1:  # an answer such as 42
            passage.texts.append(str(cell))
        else:
            raise InputError(f"is {shown(cell)}, which is neither text nor chat turns", _remedy_for(wanted, cell))

    def _chat_pieces(self, passage: _Passage) -> list[_Piece]:
        """The texts of a passage's turns and tools, rendered by the chat template if there is one."""
        tools = [as_text(passage.tools)] if passage.tools else []
        if not passage.turns:
            return [_Piece(text, False) for text in tools]
        conversation = conversation_of(passage.turns)
        self._check_whole(conversation)
        name = self._dim.column
        if self._tokens and self._tokens.has_template:
            self._source.note(f"`{name}` was counted through the tokenizer's chat template.")
            return [_Piece(self._tokens.render(conversation.turns, passage.tools), False)]
        reason = "The tokenizer has no chat template" if self._tokens else "There is no tokenizer"
        self._source.note(f"{reason}, so the markers around the turns of `{name}` are not counted; `add` covers them.")
        return [_Piece(text, place == 0) for place, text in enumerate([*conversation.texts(), *tools])]

    def _check_whole(self, conversation: Conversation) -> None:
        """Raises a doubt for what the model is given beside these turns, unless `add` may stand for it."""
        if self._dim.adds:
            return
        key = self._dim.key
        if conversation.has_media or not self._source.filled_columns.isdisjoint(_MEDIA):
            self._source.doubt(
                f"Turns of `{self._dim.column}` hold images or other media, whose tokens are not counted.",
                f"Set `{key}.add` to the most that they take in a sample.",
                f"{key}.add",
            )
        named = {self._source.wanted[index].column for index in self._indices}
        for column in _PART_OF_A_CHAT:
            if column in self._source.filled_columns and column not in map(plain, named):
                self._source.doubt(
                    f"The file has `{column}` beside the turns, and it is not counted.",
                    f"List it in `{key}.column`, or set `{key}.add`.",
                    f"{key}.column",
                )

    def _count(self, texts: list[str], *, special_tokens: bool = True) -> list[int]:
        if self._tokens:
            return self._tokens.count(texts, special_tokens=special_tokens)
        return [len(text) if self._dim.measure == "characters" else len(text.split()) for text in texts]


def _remedy_for(wanted: Wanted, cell: Any) -> str:
    if isinstance(cell, dict):
        return f"Name the field that holds the text, as in `{wanted.column}.{next(iter(cell), 'text')}`."
    if isinstance(cell, list) and any(isinstance(item, dict) for item in cell):
        return "A turn has `role` and `content`, or `from` and `value`. Rename the keys, or save the lengths."
    return "If the column holds lengths or token ids, remove `measure` and `tokenizer`."
