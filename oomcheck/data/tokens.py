"""Counts tokens with the user's tokenizer."""

import functools
import os
from typing import Any

from oomcheck.errors import InputError


class TokenCounter:
    """Counts with the tokenizer `name`: a hub id, a folder or a `tokenizer.json`. `key` is its dim's config key."""

    def __init__(self, name: str, key: str) -> None:
        self._name, self._key = name, key

    def count(self, texts: list[str], *, special_tokens: bool) -> list[int]:
        if not texts:
            return []
        tokenizer = _load(self._name, self._key)
        if self._name.endswith(".json"):
            return [len(encoding.ids) for encoding in tokenizer.encode_batch(texts, add_special_tokens=special_tokens)]
        encoded = tokenizer(texts, add_special_tokens=special_tokens, padding=False, truncation=False, verbose=False)
        return list(map(len, encoded["input_ids"]))

    @property
    def has_template(self) -> bool:
        return self._templated is not None

    def render(self, turns: list[dict[str, Any]], tools: list[Any] | None) -> str:
        """The text that the chat template makes of the turns. It holds the special tokens already."""
        try:
            return str(self._templated.apply_chat_template(turns, tools=tools, tokenize=False))
        except Exception as error:  # a template is the user's code, and raises what it likes
            remedy = "Mend the row, or name the tokenizer whose template the job uses."
            raise InputError(f"is refused by the chat template: {_first_line(error)}", remedy) from None

    @functools.cached_property
    def _templated(self) -> Any:
        """The tokenizer if it has a chat template, else None. A `tokenizer.json` has its template in files nearby."""
        name = self._name
        if name.endswith(".json"):
            name = os.path.dirname(name)
            if not _holds_template(name):
                return None
        tokenizer = _load(name, self._key)
        return tokenizer if getattr(tokenizer, "chat_template", None) else None


def _holds_template(folder: str) -> bool:
    if os.path.isfile(os.path.join(folder, "chat_template.jinja")):
        return True
    try:
        with open(os.path.join(folder, "tokenizer_config.json"), "rb") as file:
            return b'"chat_template"' in file.read()
    except FileNotFoundError:
        return False


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


@functools.lru_cache(maxsize=4)
def _load(name: str, key: str) -> Any:
    try:
        if name.endswith(".json"):
            from tokenizers import Tokenizer

            plain = Tokenizer.from_file(name)
            plain.no_truncation()
            plain.no_padding()
            return plain
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except ImportError as error:
        problem = f"counting tokens needs {error.name or 'transformers'}"
        raise InputError(problem, "Install oomcheck[huggingface].", key=f"{key}.tokenizer") from None
    except Exception as error:
        problem = f"cannot load the tokenizer: {_first_line(error)}"
        raise InputError(problem, "Give a hub id, or a folder that holds one.", key=f"{key}.tokenizer") from None
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        remedy = "Give a folder with the tokenizer's own files, and not only config.json."
        raise InputError("the tokenizer has no vocabulary", remedy, key=f"{key}.tokenizer")
    return tokenizer
