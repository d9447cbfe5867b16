import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oomcheck.command.patches import diff_of, patched
from oomcheck.errors import InputError

TEXTS = st.lists(st.sampled_from(["a: 1\n", "b\r\n", "\n", "-- x\n", "é\x0c\n", "@@ -1\n"]), min_size=1, max_size=12)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(TEXTS, TEXTS, st.sampled_from(["", "end"]))
def test_a_diff_applies_here_as_it_does_with_patch(tmp_path_factory, old, new, end):
    old, new, folder = "".join(old) + end, "".join(new) + "changed" + end, tmp_path_factory.mktemp("patch")
    (folder / "my file").write_bytes(old.encode())
    diff = diff_of({"my file": (old, new)})
    assert patched(diff, str(folder)) == {"my file": new}
    subprocess.run(["patch", "-p1"], input=diff.encode(), cwd=folder, check=True, capture_output=True)
    assert (folder / "my file").read_bytes() == new.encode()


def test_a_diff_of_another_text_is_refused(tmp_path):
    (tmp_path / "a").write_text("three\n")
    with pytest.raises(InputError, match="does not apply to a at line 1"):
        patched(diff_of({"a": ("one\n", "two\n")}), str(tmp_path))
