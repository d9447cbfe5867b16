"""What the surveys of one trace leave for another. That takes over their dependencies, since it skips their reading."""

import base64
from collections.abc import Mapping
from typing import Any, NamedTuple

from oomcheck.forks import EARLIER, OF_HEADERS
from oomcheck.worker.fingerprints import NOTHING, merge


class Surveys(NamedTuple):
    shelved: Mapping[str, bytes] = {}
    dependencies: Mapping[str, Any] = NOTHING

    def of_headers(self) -> "Surveys":
        """The surveys of headers alone, which also hold for the same command with a setting changed."""
        shelved = {name: item for name, item in self.shelved.items() if name.startswith(OF_HEADERS)}
        return Surveys(shelved, self.dependencies) if shelved else Surveys()

    def to_plain(self) -> dict[str, Any]:
        own = {name: item for name, item in self.shelved.items() if not name.startswith(EARLIER)}
        shelved = {name: base64.b64encode(item).decode() for name, item in own.items()}
        return {"shelved": shelved, "dependencies": self.dependencies}

    def with_earlier(self, plain: Mapping[str, Any] | None) -> "Surveys":
        """Adds the surveys of an earlier check, as `to_plain` gave them."""
        if plain is None:
            return self
        earlier = {EARLIER + name: base64.b64decode(item) for name, item in plain["shelved"].items()}
        return Surveys({**self.shelved, **earlier}, merge(self.dependencies, plain["dependencies"]))
