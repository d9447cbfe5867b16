import pytest

from oomcheck.command import parse_command


@pytest.fixture
def parse(tmp_path, monkeypatch):
    """Parses a command in a folder that has `train.py`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("")
    return lambda line, batch_size=None: parse_command(line, str(tmp_path), batch_size=batch_size)
