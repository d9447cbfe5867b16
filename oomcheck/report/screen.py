"""Lines for a terminal: wrapped, coloured on request, and safe whatever the names in them hold."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from oomcheck.report.logs import defused
from oomcheck.report.wording import nearby, printable

_CODES = {
    "bold": "1",
    "dim": "2",
    "code": "36",
    "fits": "32",
    "tight": "33",
    "oom": "31",
    "unknown": "35",
    "error": "31",
    "badge": "1;7",
    "parameters": "34",
    "gradients": "35",
    "optimizer": "36",
    "activations": "32",
    "kv_cache": "92",
    "loss": "31",
    "workspace": "33",
    "inputs": "2",
    "other": "2",
}
_ASCII = str.maketrans(dict(zip("×·━─│├└•²³", "x|#-||`-23", strict=True)))
_UNIT = re.compile(r"(?<=\d) (?=[KMGT]iB\b)")
"""The space at which a line must not break."""
LABEL_WIDTH = 17


@dataclass
class Screen:
    width: int = 100
    colour: bool = False
    unicode: bool = True
    _lines: list[str] = field(default_factory=list)

    def paint(self, text: str, *styles: str) -> str:
        """The text made printable, and in these styles if colour is on."""
        codes = ";".join(_CODES[style] for style in styles)
        return f"\x1b[{codes}m{printable(text)}\x1b[0m" if self.colour and codes and text else printable(text)

    def badge(self, status: str) -> str:
        return self.paint(f" {status.upper()} ", status, "badge") if self.colour else status.upper()

    def bar(self, share: float, width: int, style: str) -> str:
        filled = min(round(share * width), width)
        return self.paint("━" * filled, style) + " " * (width - filled)

    def add(self, *painted: str) -> None:
        """Adds a line of pieces that `paint` has made safe. It is not wrapped."""
        self._lines.append("".join(painted).rstrip())

    @property
    def height(self) -> int:
        """How many rows of a terminal the lines take. A line that is too long for one row counts as several."""
        return sum(-(-len(line) // self.width) or 1 for line in self.text().splitlines())

    def gap(self) -> None:
        if self._lines and self._lines[-1]:
            self.add()

    def heading(self, text: str) -> None:
        self.gap()
        self.add(self.paint(text, "bold"))

    def wrap(self, text: str, *styles: str, lead: str = "", lead_style: str = "dim") -> None:
        """Adds a wrapped paragraph that hangs from `lead`."""
        room = max(self.width - len(lead), 20)
        lines = textwrap.wrap(
            _UNIT.sub("\0", printable(nearby(text))), room, break_long_words=False, break_on_hyphens=False
        )
        for index, line in enumerate(lines):
            self.add(
                " " * len(lead) if index else self.paint(lead, lead_style), self.paint(line.replace("\0", " "), *styles)
            )

    def verbatim(self, text: str) -> None:
        """Adds text line by line. An indented line is code, and is not wrapped."""
        for line in text.split("\n") if text else ():
            if line[:1].isspace() or not line:
                self.add(self.paint(nearby(line), "code"))
            else:
                self.wrap(line)

    def facts(self, facts: Iterable[tuple[str, str]]) -> None:
        for label, text in facts:
            self.wrap(text, lead=label.ljust(LABEL_WIDTH), lead_style="bold")

    def table(self, headers: Sequence[str], painted: Iterable[Sequence[str]], align: str) -> None:
        """Adds a table of painted cells. `align` has an `l` or an `r` for each column."""
        from tabulate import tabulate

        sides = [{"l": "left", "r": "right"}[side] for side in align]
        titles = [self.paint(header, "bold") for header in headers]
        if rows := list(painted):
            for line in tabulate(rows, titles, "plain", colalign=sides, disable_numparse=True).split("\n"):
                self.add(line)

    def text(self) -> str:
        text = defused("\n".join(self._lines).rstrip("\n") + "\n")
        return text if self.unicode else text.translate(_ASCII)
