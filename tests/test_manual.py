"""The manual's tables are those of the code, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tools import manual, markdown

ROOT = markdown.DOCS.parent
FOLDERS = ("docs", "configs", "benchmarks", "tools")
PAGES = [*ROOT.glob("*.md"), *(page for folder in FOLDERS for page in (ROOT / folder).rglob("*.md"))]


@pytest.mark.parametrize("page", manual.PAGES)
def test_a_generated_page_is_up_to_date(page):
    text = (markdown.DOCS / page).read_text("utf-8")
    assert [name for name, table in manual.PAGES[page]().items() if table not in text] == [], "run `make manual`"


def anchors(page: Path) -> set[str]:
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_has_its_target(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [each for each in targets if not each[0].exists() or (each[1] and each[1] not in anchors(each[0]))] == []


@pytest.mark.skipif(not version("torch").startswith("2.14."), reason="the figures are those of torch 2.14")
def test_the_readme_shows_what_its_first_example_prints():
    command, *shown = (
        (ROOT / "README.md").read_text("utf-8").partition("$ oomcheck ")[2].partition("```")[0].splitlines()
    )
    words = [sys.executable, "-m", "oomcheck", *command.split()]
    ran = subprocess.run(words, cwd=ROOT, capture_output=True, encoding="utf-8", env={**os.environ, "PYTHONUTF8": "1"})
    assert ran.returncode == 1 and [line for line in shown if line not in ("...", *ran.stdout.splitlines())] == []
