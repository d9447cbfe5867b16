"""Fills the generated blocks of a docs page, and leaves the text around them alone."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (headers, ["---"] * len(headers), *rows)
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)


def fill(page: Path, blocks: Mapping[str, str]) -> None:
    """Replaces what stands between `<!-- NAME -->` and `<!-- /NAME -->`."""
    text = page.read_text()
    for name, content in blocks.items():
        found = re.search(rf"<!-- {name} -->\n(.*?)<!-- /{name} -->", text, re.DOTALL)
        if not found:
            raise SystemExit(f"{page} has no block <!-- {name} --> ... <!-- /{name} -->")
        text = f"{text[: found.start(1)]}\n{content}\n\n{text[found.end(1) :]}"
    page.write_text(text)


def target(text: str, met: bool | None) -> str:
    return text + {None: "", True: ": met", False: ": **missed**"}[met]


def brief(message: str, most: int = 160) -> str:
    """One short line, with no folders of this machine."""
    text = re.sub(r"(?<![\w:/.])/(?:[\w.+-]+/)+", "", " ".join(message.split()))
    return text if len(text) <= most else text[:most].rpartition(" ")[0] + " ..."
