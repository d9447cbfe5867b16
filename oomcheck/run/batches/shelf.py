"""Holds what the surveys have learnt, so that later passes do not read the data again and a later check reads on."""

import hashlib
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from oomcheck.forks import EARLIER
from oomcheck.run.batches import contents


def name_for(kind: str, *identity: object) -> str:
    return f"{kind} {hashlib.sha1(repr(identity).encode(errors='replace')).hexdigest()}"


class Shelf:
    """Values by name. They are pickled, since they hold the script's own classes, which only a pass can import."""

    def __init__(self, items: Mapping[str, bytes], post: Callable[[str, bytes], None]) -> None:
        self._items, self._post = dict(items), post

    def find(self, name: str) -> Any:
        """What this check has kept by that name, or None."""
        return pickle.loads(self._items[name]) if name in self._items else None

    def find_earlier(self, name: str) -> Any:
        """What the same check kept when it last ran, and was out of time."""
        return self.find(EARLIER + name)

    def keep(self, name: str, value: object) -> None:
        """Stores a value by name. One that cannot be pickled is left out, and so is worked out anew."""
        writer = _Writer(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        try:
            writer.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError):
            return
        self._items[name] = file.getvalue()
        self._post(name, self._items[name])


class _Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if contents.is_shared_ones(value):
            return contents.shared_ones, (tuple(value.shape), value.dtype)
        return (type(value) is Tensor and contents.reduce_by_value(value)) or NotImplemented
