from pathlib import Path

import pytest

from oomcheck.config import settings

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("section", settings.Section.__subclasses__(), ids=lambda section: section.__name__)
def test_every_key_has_a_row(section):
    page = "data.md" if section in (settings.DimSettings, settings.DataSettings) else "config.md"
    rows = [line.split("|")[1] for line in (DOCS / page).read_text("utf-8").splitlines() if line.startswith("| `")]
    assert [key for key in section.model_fields if not any(f"`{key}`" in row for row in rows)] == []
