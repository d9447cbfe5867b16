"""Recognises chat turns, in OpenAI's form and ShareGPT's, and gives them the form that chat templates take."""

import ast
import json
import re
import warnings
from typing import Any, NamedTuple

_ROLE_KEYS = ("role", "from", "speaker")
_TEXT_KEYS = ("content", "value", "text")
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
    **{role: role for role in ("system", "developer", "ipython")},
}
_OTHER_TEXT_KEYS = ("reasoning_content", "reasoning", "thinking", "tool_calls", "function_call")
_PRINTED_LIST = re.compile(r"""\s*\[\s*\{\s*["']""")


class Conversation(NamedTuple):
    turns: list[dict[str, Any]]
    """Each has a `role`, and its text as `content`."""
    has_media: bool
    """Whether a turn has a part that is not text, such as an image."""

    def texts(self) -> list[str]:
        """All that the turns say, with their reasoning and their calls of tools."""
        return [as_text(turn[key]) for turn in self.turns for key in ("content", *_OTHER_TEXT_KEYS) if turn.get(key)]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def is_turn(item: Any) -> bool:
    if not isinstance(item, dict) or not any(isinstance(item.get(key), str) for key in _ROLE_KEYS):
        return False
    return any(key in item for key in (*_TEXT_KEYS, *_OTHER_TEXT_KEYS))


def is_printed_list(text: str) -> bool:
    """Whether a text starts as a list of records does, once it was saved in a cell of a table."""
    return _PRINTED_LIST.match(text) is not None


def turns_in(cell: Any) -> list[Any] | None:
    """The items of a cell that holds at least one chat turn, and otherwise None."""
    if isinstance(cell, str) and is_printed_list(cell):
        cell = _parsed(cell)
    if is_turn(cell):
        return [cell]
    # The `Sequence` feature of Hugging Face datasets stores a list of records as a record of lists.
    if isinstance(cell, dict) and cell and all(isinstance(column, list) for column in cell.values()):
        if len(set(map(len, cell.values()))) > 1:
            return None
        cell = [dict(zip(cell, row, strict=True)) for row in zip(*cell.values(), strict=True)]
    return cell if isinstance(cell, list) and any(map(is_turn, cell)) else None


def conversation_of(turns: list[dict[str, Any]]) -> Conversation:
    """The turns in the form that chat templates take. `is_turn` must hold for each."""
    plain: list[dict[str, Any]] = []
    has_media = False
    for turn in turns:
        written = next(turn[key] for key in _ROLE_KEYS if isinstance(turn.get(key), str))
        # A template may pass over a role that it does not know, so other speakers take turns as the two usual ones.
        role = _ROLES.get(written.lower(), "assistant" if plain and plain[-1]["role"] == "user" else "user")
        content = next((turn[key] for key in _TEXT_KEYS if turn.get(key) is not None), "")
        parts = [_part_text(part) for part in content] if isinstance(content, list) else [as_text(content)]
        has_media = has_media or None in parts
        # Arrow gives every turn the keys of all turns, and a template may only ask whether a key is there.
        kept = {key: value for key, value in turn.items() if value is not None and key not in _ROLE_KEYS + _TEXT_KEYS}
        plain.append({**kept, "role": role, "content": "\n".join(filter(None, parts))})
    return Conversation(plain, has_media)


def _part_text(part: Any) -> str | None:
    """The text of one part of a turn's content, or None for an image, a sound or a file."""
    if not isinstance(part, dict):
        return as_text(part)
    if re.search("image|audio|video|file|document", str(part.get("type") or "")):
        return None
    return as_text(next((part[key] for key in _TEXT_KEYS if part.get(key) is not None), part))


def _parsed(text: str) -> Any:
    """A list that was written as JSON, or printed by Python as pandas does. None if it is neither."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(text.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return None
