import textwrap

import pytest

JOB = """\
model:
  factory: torch.nn:Linear
  args: {in_features: 8, out_features: 4}
batch_size: 4
inputs:
  input: {shape: [batch, 8]}
"""


@pytest.fixture
def job():
    """A valid config of six lines."""
    return JOB


@pytest.fixture
def write(tmp_path):
    def save(content, name="job.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    return save
