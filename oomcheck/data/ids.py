"""The ids of many samples, held compactly."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any


class Ids(Sequence[str]):
    """The ids of samples. Only a few are ever needed, so each chunk of them is kept as one string."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._starts = [0]

    def extend(self, ids: Sequence[str]) -> None:
        text = "\n".join(ids)
        if text.count("\n") != len(ids) - 1:
            text = "\n".join(name.replace("\n", " ") for name in ids)
        self._chunks.append(text.encode(errors="replace"))
        self._starts.append(self._starts[-1] + len(ids))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        chunk = bisect_right(self._starts, index) - 1
        return self._chunks[chunk].split(b"\n")[index - self._starts[chunk]].decode().strip()

    def __iter__(self) -> Iterator[str]:
        return (name.strip() for chunk in self._chunks for name in chunk.decode().split("\n"))
