"""A cached trace is used whenever it is still true, and never otherwise."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from analysis import scripted, toy

from oomcheck.config import load_config
from oomcheck.gpus import resolve_gpu
from oomcheck.worker import client, fingerprints
from oomcheck.worker.cache import TraceCache, default_folder, job_key
from oomcheck.worker.client import Tracer

PLAIN = "def build(**args):\n    return args\n"


class Project:
    """A job in a folder. `traced` says whether the last check started a worker."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.cache, self.traced = folder / "job", folder / "cache", False
        self.folder.mkdir()
        start = client._Worker.__init__

        def noting(worker, entry):
            self.traced = True
            start(worker, entry)

        monkeypatch.setattr(client._Worker, "__init__", noting)
        self.write(PLAIN)

    def write(self, code):
        self.config = scripted.write_job(self.folder, code)

    def edit(self, name, text):
        """Keeps the time of the file, as a fast edit or a checkout may."""
        path = self.folder / name
        before = path.stat() if path.exists() else None
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        if before:
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def layers(self, overrides=None, **options):
        self.traced = False
        with Tracer(TraceCache(self.cache, **options), scripted.ENTRY) as tracer:
            result = toy.check(load_config(self.config, overrides), source=tracer)
        return result.breakdown["parameters"] // (20 * toy.MIB)


@pytest.fixture
def project(tmp_path, monkeypatch):
    return Project(tmp_path, monkeypatch)


def test_another_batch_size_length_file_or_capacity_needs_no_worker(project):
    first = toy.lengths(project.folder, [10, 20, 30, 40], "a.csv")
    project.layers(first)
    assert project.traced
    for change in ({"batch_size": 2}, toy.lengths(project.folder, [5, 70], "b.csv"), {"gpu.memory": "3GiB"}):
        assert project.layers({**first, **change}) == 4
        assert not project.traced


def test_a_shape_outside_the_guards_is_traced_and_then_kept_too(project):
    project.layers()
    project.layers({"batch_size": 1})
    assert project.traced
    for size in (1, 3):
        project.layers({"batch_size": size})
        assert not project.traced


@pytest.mark.parametrize(
    "change",
    [
        {"model.args.layers": 2},
        {"training.precision": "bf16"},
        {"training.gradient_accumulation": 2},
        {"optimizer.args.fused": True},
        {"gpu.name": "t4"},
        {"evaluation.keep_outputs": True},
        {"distributed": {"strategy": "ddp", "world_size": 2}},
    ],
)
def test_what_changes_the_job_changes_the_key(change):
    before, after = toy.config().settings, toy.config(change).settings
    assert job_key(before, resolve_gpu(before.gpu)) != job_key(after, resolve_gpu(after.gpu))


def test_a_variable_that_native_code_reads_changes_the_key(monkeypatch):
    settings = toy.config().settings
    before = job_key(settings, resolve_gpu(settings.gpu))
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:7")
    assert job_key(settings, resolve_gpu(settings.gpu)) != before


def test_an_edit_two_imports_down_is_noticed(project):
    project.write("import parts.stack\ndef build():\n    return {'layers': parts.stack.depth()}\n")
    project.edit("parts/stack.py", "def depth():\n    from parts import sizes\n    return sizes.DEPTH\n")
    project.edit("parts/sizes.py", "DEPTH = 2\n")
    assert (project.layers(), project.layers(), project.traced) == (2, 2, False)
    project.edit("parts/sizes.py", "DEPTH = 3\n")
    assert project.layers() == 3


@pytest.mark.parametrize(
    ("expression", "name", "before", "after"),
    [
        ("int((HERE / 'depth.txt').read_text())", "depth.txt", "2", "3"),
        ("2 + os.path.exists(HERE / 'deep')", "deep", None, ""),
        ("2 + (HERE / 'deep').is_file()", "deep", None, ""),
        ("2 + len(list(HERE.glob('*.part')))", "a.part", None, ""),
        ("2 + bool(importlib.util.find_spec('plugin'))", "plugin.py", None, ""),
    ],
)
def test_a_change_to_anything_that_was_read_is_noticed(project, expression, name, before, after):
    header = "import importlib.util, os, pathlib\nHERE = pathlib.Path(__file__).parent\n"
    project.write(f"{header}def build():\n    return {{'layers': {expression}}}\n")
    if before:
        project.edit(name, before)
    assert (project.layers(), project.layers(), project.traced) == (2, 2, False)
    project.edit(name, after)
    assert project.layers() == 3


def test_a_variable_that_was_read_is_noticed_and_not_stored(project, monkeypatch):
    project.write("import os\ndef build():\n    return {'layers': len(os.getenv('TOY_WORD', 'ab'))}\n")
    assert project.layers() == 2
    monkeypatch.setenv("TOY_WORD", "zqxzq")
    assert project.layers() == 5
    assert not any(b"zqxzq" in path.read_bytes() for path in project.cache.iterdir())


@pytest.mark.parametrize("whole", ["os.environ.copy()", "dict(os.environ)", "dict(os.environ.items())"])
def test_a_new_variable_is_noticed_if_the_whole_environment_was_read(project, monkeypatch, whole):
    project.write(f"import os\ndef build():\n    return {{'layers': len({whole}.get('TOY_WORD', 'ab'))}}\n")
    assert (project.layers(), project.layers(), project.traced) == (2, 2, False)
    monkeypatch.setenv("TOY_WORD", "abc")
    assert project.layers() == 3


def test_a_link_that_points_elsewhere_is_noticed(project):
    link = project.folder / "current"
    project.write(f"import os\ndef build():\n    return {{'layers': int(open(os.path.realpath('{link}')).read())}}\n")
    project.edit("small", "2")
    project.edit("large", "3")
    link.symlink_to("small")
    assert (project.layers(), project.layers(), project.traced) == (2, 2, False)
    link.unlink()
    link.symlink_to("large")
    assert project.layers() == 3


def test_the_allocators_variable_needs_no_new_trace(project, monkeypatch):
    project.layers()
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert (project.layers(), project.traced) == (4, False)


def test_a_sampler_that_is_edited_between_two_checks_is_read_again(project):
    project.edit("order.py", "from order_size import SIZE\ndef batches():\n    return [range(SIZE)]\n")
    data = toy.lengths(project.folder, [10] * 8, sampler=f"{project.folder / 'order.py'}:batches")
    for size in (2, 7):
        project.edit("order_size.py", f"SIZE = {size}\n")
        assert toy.check(toy.config(data)).worst_batch.batch_size == size


def test_an_upgraded_library_is_noticed(project, tmp_path, monkeypatch):
    library = tmp_path / "site-packages" / "toylib.py"
    library.parent.mkdir()
    library.write_text("DEPTH = 2\n")
    monkeypatch.syspath_prepend(library.parent)
    project.write("import toylib\ndef build():\n    return {'layers': toylib.DEPTH}\n")
    assert project.layers() == 2
    library.write_text("DEPTH = 2 + 1\n")
    assert project.layers() == 3


def test_an_unrelated_file_is_not_a_change(project):
    project.layers()
    project.edit("notes.txt", "hello")
    project.edit("train.py", "print()")
    project.layers()
    assert not project.traced


def test_what_came_over_the_network_expires():
    dependencies = {**{kind: {} for kind in fingerprints.CHECKS}, "imports": {}, "sought": []}
    assert fingerprints.still_true({**dependencies, "network": 0})
    assert not fingerprints.still_true({**dependencies, "network": 1.0})


def test_an_entry_is_plain_data(project):
    project.layers()
    (path,) = project.cache.iterdir()
    _, about, trace = path.read_text().splitlines()
    assert str(project.folder / "net.py") in json.loads(about)["dependencies"]["content"]
    assert json.loads(trace)["schedule"][0] == ["setup", 0, 0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-100],
        lambda data: bytes(range(256)) * 9,
        lambda data: b"10485760".join(data.rsplit(b"20971520", 1)),
    ],
    ids=["empty", "half", "no end", "noise", "one number"],
)
def test_a_damaged_entry_is_replaced(project, damage):
    project.layers()
    (path,) = project.cache.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert (project.layers(), project.traced) == (4, True)
    assert (project.layers(), project.traced) == (4, False)


def test_a_folder_that_cannot_be_made_is_harmless(project):
    project.cache.write_text("a file in the way")
    assert project.layers() == 4


def test_a_read_only_folder_is_harmless_and_still_read(project):
    project.layers()
    project.cache.chmod(0o500)
    try:
        assert (project.layers(), project.traced) == (4, False)
        assert project.layers({"model.args.layers": 2}) == 2
    finally:
        project.cache.chmod(0o700)


def test_runs_at_once_agree_and_leave_one_entry(project):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: project.layers(), range(3))) == [4] * 3
    assert [path.suffix for path in project.cache.iterdir()] == [".trace"]


def test_the_entries_used_longest_ago_go_and_other_files_stay(project):
    project.layers()
    (oldest,) = project.cache.iterdir()
    limit = oldest.stat().st_size * 3 // 2
    os.utime(oldest, (1, 1))
    (project.cache / "mine.txt").write_bytes(bytes(2 * limit))
    project.layers({"model.args.layers": 3}, size_limit=limit)
    assert not oldest.exists()
    assert sorted(path.suffix for path in project.cache.iterdir()) == [".trace", ".txt"]


def test_the_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("OOMCHECK_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert default_folder() == tmp_path / "oomcheck"
    monkeypatch.setenv("OOMCHECK_CACHE_DIR", str(tmp_path / "other"))
    assert default_folder() == tmp_path / "other"
