import numpy as np
import pytest

from oomcheck.config.settings import DataSettings, DimSettings
from oomcheck.data import load_samples


@pytest.fixture
def read():
    """Loads one dim, `n`, from a file."""

    def load(path, column="duration", data=None, **dim):
        files = [str(each) for each in path] if isinstance(path, list) else str(path)
        return load_samples({"n": DimSettings(column=column, **dim)}, DataSettings(file=files, **(data or {})))

    return load


@pytest.fixture
def write(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def samples_of(tmp_path):
    """Samples with a dim for each keyword, and these values."""

    def make(options=None, **columns):
        path = tmp_path / "columns.npy"
        np.save(path, np.rec.fromarrays([np.asarray(values, float) for values in columns.values()], names=[*columns]))
        dims = {name: DimSettings(column=name, **(options or {})) for name in columns}
        return load_samples(dims, DataSettings(file=str(path)))

    return make
