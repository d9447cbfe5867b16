import gzip
import json
import subprocess
import sys

import pytest

from oomcheck.data import limits, table
from oomcheck.errors import InputError

CAPPED = """
import json, os, resource, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from oomcheck.config.settings import DataSettings, DimSettings
from oomcheck.data import load_samples
from oomcheck.errors import InputError
for path in sys.argv[1:]:
    try:
        load_samples({"n": DimSettings(column="duration")}, DataSettings(file=path))
    except InputError as error:
        print(json.dumps(error.problem))
assert "torch" not in sys.modules
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
def test_huge_inputs_are_refused_under_a_cap_on_memory_and_time(write):
    def bomb(start, filler):
        """Expands to 4 GiB."""
        return gzip.compress(start) + gzip.compress(filler * 2**22) * 1024

    files = {
        write("blank.csv.gz", bomb(b"duration\n1\n", b"\n")): "expands to more than",
        write("spaces.json.gz", bomb(b"[1,", b" ")): "expands to more than",
        write("long.csv", b"duration\n1\n" + b"9" * (limits.MAX_LINE_CHARACTERS + 2**21)): "the line has more than",
        write("deep.json", "[" * 100_000): "nests too deeply",
        write("digits.jsonl", '{"duration": 1}\n{"duration": ' + "9" * 100_000 + "}"): "not valid JSON",
    }
    done = subprocess.run([sys.executable, "-c", CAPPED, *map(str, files)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for expected, problem in zip(files.values(), map(json.loads, done.stdout.splitlines()), strict=True):
        assert expected in problem


@pytest.mark.parametrize("limit", ["MAX_DOCUMENT_CHARACTERS", "MAX_FILE_BYTES"])
def test_too_large(limit, read, write, monkeypatch):
    monkeypatch.setattr(limits, limit, 1000)
    assert len(read(write("a.json", json.dumps([1] * 300)))) == 300
    with pytest.raises(InputError, match="1,000"):
        read(write("a.json", json.dumps([1] * 400)))


def test_too_many_rows(read, write, monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 1000)
    assert len(read(write("a.txt", "1\n" * 1000))) == 1000
    with pytest.raises(InputError, match="more than 1,000 rows"):
        read([write("a.txt", "1\n" * 600)] * 2)
