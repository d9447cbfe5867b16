import json
import subprocess
import sys

import pytest

from oomcheck.config import limits, load_config
from oomcheck.errors import InputError

CAPPED = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from oomcheck.config import load_config
from oomcheck.errors import InputError
for path in sys.argv[1:]:
    try:
        load_config(path)
    except InputError as error:
        print(json.dumps(error.problem))
assert "torch" not in sys.modules
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
def test_huge_configs_are_refused_under_a_cap_on_memory_and_time(job, write):
    def bomb(first, repeat):
        return f"a0: &a0 {first}\n" + "".join(
            f"a{n + 1}: &a{n + 1} {repeat % ', '.join([f'*a{n}'] * 9)}\n" for n in range(12)
        )

    for number in range(30):
        write(f"_BASE_: [wide{number + 1}.yaml, wide{number + 1}.yaml]\n", f"wide{number}.yaml")
    write(job, "wide30.yaml")
    write("_BASE_: ping.yaml\n", "pong.yaml")
    files = {
        write(bomb("[x]", "[%s]"), "aliases.yaml"): "expands to more than",
        write(bomb("{k: x}", "{<<: [%s]}"), "merges.yaml"): "expands to more than",
        write("a: &a [*a]\n", "itself.yaml"): "expands to more than",
        write("a: " + "[" * 100_000, "deep.yaml"): "nests deeper",
        write("#" * (limits.MAX_FILE_BYTES + 1), "large.yaml"): "KiB at most",
        write("_BASE_: pong.yaml\n", "ping.yaml"): "ping.yaml -> pong.yaml -> ping.yaml",
        write("_BASE_: wide0.yaml\n", "bases.yaml"): "bases at most",
        write(job + "dims:\n" + "".join(f"  d{n}: 1\n" for n in range(17)), "dims.yaml"): "16 dims at most",
        write(job + "targets: {y: {shape: [9 ** 9 ** 9]}}\n", "power.yaml"): "not a size",
        write(job + "data: {file: 'a{0..999999999}.csv'}\n", "shards.yaml"): "not a range",
        write(job + f"trace_timeout: {'9' * 50_000}\n", "digits.yaml"): "expected a number",
    }
    done = subprocess.run([sys.executable, "-c", CAPPED, *map(str, files)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for expected, problem in zip(files.values(), map(json.loads, done.stdout.splitlines()), strict=True):
        assert expected in problem


def test_a_dict_that_holds_itself():
    plain = {}
    plain["model"] = plain
    with pytest.raises(InputError, match="nests deeper"):
        load_config(plain)
