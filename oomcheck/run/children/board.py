"""The folder through which the processes of one pass learn what to do, and say what they saw."""

import contextlib
import itertools
import json
import os
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from oomcheck.config.settings import Settings
from oomcheck.gpus.gpu import Gpu
from oomcheck.meta.ranks import Siblings
from oomcheck.run.one_pass import Plan
from oomcheck.tracing.single_pass import Choices

Key = tuple[str, int]
"""A process's CUDA_VISIBLE_DEVICES, and how many traced ones started with the same before it."""


class PassRequest(NamedTuple):
    settings: Settings
    gpu: Gpu
    choices: Choices
    plan: Plan
    earlier: Mapping[Key, tuple[Choices, Plan]]
    """The trainings that have been traced already, with what lets each run through."""
    inherited: Mapping[str, str]
    """The allocator's variables before the command set any."""
    target: Key | None = None
    """The process to trace. Until that is known it is the first not in `earlier`, and the command is run on past it."""
    rank: int = 0
    host: Siblings | None = None
    """In the pass of a guest, what rank 0 has learnt."""
    shelved: Mapping[str, bytes] = {}


class Use(NamedTuple):
    """What one process did with its card."""

    key: Key
    command: str
    peak: int
    trains: bool
    began: float
    ended: float


class Board:
    def __init__(self, folder: str) -> None:
        self.folder, self._news = folder, f"{folder}/news"

    def open(self) -> None:
        os.mkfifo(self._news)

    def post(self, name: str, value: object) -> None:
        with open(partial := f"{self.folder}/.{os.getpid()}", "wb") as file:
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
        os.rename(partial, f"{self.folder}/{name}")

    def read(self, name: str) -> Any:
        """What was posted by this name, or None."""
        with contextlib.suppress(FileNotFoundError), open(f"{self.folder}/{name}", "rb") as file:
            return pickle.load(file)
        return None

    def text(self, name: str) -> str | None:
        with contextlib.suppress(FileNotFoundError), open(f"{self.folder}/{name}") as file:
            return file.read()
        return None

    def claim(self, name: str) -> bool:
        """Creates a name, and says whether this process was the first to do so."""
        try:
            os.close(os.open(f"{self.folder}/{name}", os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            return False
        return True

    def enrol(self) -> Key:
        """Gives this process its key.

        Processes that run side by side on different cards get the same keys in every pass.
        """
        cards = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        return next((cards, n) for n in itertools.count() if self.claim(f"process {cards.encode().hex()[:99]} {n}"))

    def all_under(self, start: str) -> dict[str, Any]:
        """What was posted by the names that start so, by the rest of each name."""
        names = (name for name in sorted(os.listdir(self.folder)) if name.startswith(start))
        return {name.removeprefix(start): self.read(name) for name in names}

    def tell(self, *message: object) -> None:
        """Sends a message to the pass's first process at once."""
        with open(self._news, "w") as pipe:
            pipe.write(json.dumps(message) + "\n")

    def news(self) -> Iterator[list[Any]]:
        """Yields the messages as they come, with no end."""
        with open(os.open(self._news, os.O_RDWR)) as pipe:
            yield from map(json.loads, pipe)
