"""A cached trace is dropped when its data changes, whoever read that data."""

import contextlib
import os
import socket
import sqlite3
import tempfile
from pathlib import Path

import pytest
import soundfile
from analysis import scripted, toy

from oomcheck.config import load_config
from oomcheck.guard import strongest_guard
from oomcheck.worker import client
from oomcheck.worker.cache import TraceCache
from oomcheck.worker.client import Tracer
from oomcheck.workloads.answer import answer
from oomcheck.workloads.study import Study

HEADER = """import multiprocessing, os, sqlite3, subprocess

def in_a_worker(function):
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=lambda: theirs.send(function())).start()
    theirs.close()
    return ours.recv()

def run(command):
    return subprocess.check_output(command, shell=True)
"""
SCRIPT = """import torch

class Clips(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        # The script's own process reads the first batches, and leaves the file to the workers.
        return torch.zeros(int(open("length").read()) if torch.utils.data.get_worker_info() else 2, 64)

model = torch.nn.Linear(64, 4096).cuda()
for batch in torch.utils.data.DataLoader(Clips(), 2, num_workers=2, worker_init_fn=id):
    model(batch.cuda()).sum().backward()
"""


def as_text(folder, number):
    (folder / "data").write_text(str(number))


def as_size(folder, number):
    (folder / "data").write_bytes(bytes(number))


def as_files(folder, number):
    (folder / "data").mkdir(exist_ok=True)
    for index in range(number):
        (folder / "data" / str(index)).touch()


def as_presence(folder, number):
    if number > 2:
        (folder / "data").touch()


def as_checkpoint(folder, number):
    if number > 2:
        (folder / "out/checkpoint").mkdir(parents=True)


def as_database(folder, number):
    with contextlib.closing(sqlite3.connect(folder / "data")) as database:
        database.executescript(f"drop table if exists t; create table t as select {number} as n")


def as_parquet(folder, number):
    parquet = pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pytest.importorskip("pyarrow").table({"n": [number]}), folder / "data")


READERS = {
    "fork": (as_text, "in_a_worker(lambda: int(open('data').read()))"),
    "fork, by size": (as_size, "in_a_worker(lambda: os.path.getsize('data'))"),
    "child": (as_text, "int(run('cat data'))"),
    "child, by listing": (as_files, "len(run('ls data').split())"),
    "child, by a new link": (as_text, "int(run('ln -s $PWD/data link 2>/dev/null && cat link || cat data'))"),
    "missing file": (as_presence, "2 + os.path.exists('data')"),
    "in a new folder": (as_checkpoint, "os.makedirs('out', exist_ok=True) or 2 + len(os.listdir('out'))"),
    "sqlite": (as_database, "sqlite3.connect('data').execute('select n from t').fetchone()[0]"),
    "sqlite, by URI": (as_database, "next(sqlite3.connect('file:data', uri=True).execute('select n from t'))[0]"),
    "pyarrow": (as_parquet, "__import__('pyarrow.dataset').dataset.dataset('data').to_table()['n'][0].as_py()"),
}  # fmt: skip


@pytest.fixture(params=["overlay", "landlock"])
def guard(request, monkeypatch):
    monkeypatch.setenv("OOMCHECK_GUARD", request.param)
    if strongest_guard() != request.param:
        pytest.skip(f"this system has no {request.param} guard")


@pytest.fixture
def layers(tmp_path, monkeypatch):
    """Checks a toy job whose depth is an expression, and says whether that took a worker."""
    monkeypatch.setattr(client, "TRACER", scripted.ENTRY)  # so that it is guarded
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")

    def check(expression):
        config = scripted.write_job(
            tmp_path / "job", f"{HEADER}\ndef build():\n    return {{'layers': {expression}}}\n"
        )
        with Tracer(TraceCache(tmp_path / "cache"), scripted.ENTRY) as tracer:
            result = toy.check(load_config(config), source=tracer)
            assert result.verdict != "unknown", result.reason
            return result.breakdown["parameters"] // (20 * toy.MIB), tracer._worker is not None

    return check


@pytest.mark.parametrize("reader", READERS)
def test_a_change_is_noticed_whoever_read_the_data(guard, layers, tmp_path, reader):
    write, expression = READERS[reader]
    write(tmp_path / "job", 2)
    assert [layers(expression), layers(expression)] == [(2, True), (2, False)]
    write(tmp_path / "job", 3)
    assert layers(expression) == (3, True)


def test_a_change_to_data_in_shared_memory_is_noticed(guard, layers):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        as_text(Path(folder), 2)
        expression = f"int(open('{folder}/data').read())"
        assert [layers(expression), layers(expression)] == [(2, True), (2, False)]
        as_text(Path(folder), 3)
        assert layers(expression) == (3, True)


def test_a_large_file_that_keeps_its_size_and_time_is_noticed(layers, tmp_path):
    data = tmp_path / "job" / "data"
    for number in (2, 3):
        data.write_text(str(number))
        os.truncate(data, 2**27)
        os.utime(data, (1, 1))
        assert layers("int(run('head -c1 data'))") == (number, True)


@pytest.mark.parametrize("expression", ["in_a_worker(lambda: int(os.environ['DEPTH']))", "int(run('echo $DEPTH'))"])
def test_a_variable_that_another_process_read_is_noticed(layers, monkeypatch, expression):
    monkeypatch.setenv("DEPTH", "2")
    assert [layers(expression), layers(expression)] == [(2, True), (2, False)]
    monkeypatch.setenv("DEPTH", "3")
    assert layers(expression) == (3, True)


def test_nothing_is_kept_where_reads_cannot_be_watched(layers, tmp_path, monkeypatch):
    (tmp_path / "unwatched.py").write_text(
        "from analysis.scripted import trace_job\nfrom oomcheck.guard import supervisor\n"
        "supervisor._may_read_memory = lambda: False\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(scripted, "ENTRY", "unwatched:trace_job")
    assert [layers("2"), layers("2")] == [(2, True), (2, True)]


def test_a_script_that_used_the_network_freely_is_not_kept(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()})"
        (tmp_path / "train.py").write_text(connect + "\n" + SCRIPT.replace("num_workers=2", "num_workers=0"))
        (tmp_path / "job.yaml").write_text("command: python train.py\ngpu: t4\nallow_network: true\n")
        with Tracer(TraceCache(tmp_path / "cache")) as tracer:
            result = answer(
                Study(tracer), load_config(tmp_path / "job.yaml"), search=False, remedies=False, details=False
            )
    assert result.peak_allocated_bytes
    assert not list(tmp_path.glob("cache/*"))


def test_a_longer_clip_that_only_loader_workers_read_is_noticed(guard, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/train.py").write_text(SCRIPT)
    (tmp_path / "job/job.yaml").write_text("command: python train.py\ngpu: t4\n")

    def check():
        with Tracer(TraceCache(tmp_path / "cache")) as tracer:
            loaded = load_config(tmp_path / "job/job.yaml")
            result = answer(Study(tracer), loaded, search=False, remedies=False, details=False)
            return result.peak_allocated_bytes, tracer._worker is not None

    (tmp_path / "job/length").write_text("10")
    short, _ = check()
    assert check() == (short, False)
    (tmp_path / "job/length").write_text("20000")
    assert check()[0] > short + 2 * 19000 * 4096 * 4


CORPUS = """import soundfile, torch

class Clips(torch.utils.data.Dataset):
    def __len__(self):
        return 2100

    def __getitem__(self, index):
        return torch.zeros(len(soundfile.read(f"{index}.wav")[0]), 8)

model = torch.nn.Linear(8, 4096).cuda()
pad = lambda clips: torch.nn.utils.rnn.pad_sequence(clips, batch_first=True)
for batch in torch.utils.data.DataLoader(Clips(), 10, collate_fn=pad):
    model(batch.cuda()).sum().backward()
"""


def test_a_longer_clip_of_which_only_the_header_was_read_is_noticed(guard, tmp_path):
    (job := tmp_path / "job").mkdir()
    (job / "train.py").write_text(CORPUS)
    (job / "job.yaml").write_text("command: python train.py\ngpu: t4\n")
    for index in range(2100):
        soundfile.write(job / f"{index}.wav", [0.0] * (10 + index % 90), 400)

    def check():
        with Tracer(TraceCache(tmp_path / "cache")) as tracer:
            result = answer(Study(tracer), load_config(job / "job.yaml"), search=False, remedies=False, details=False)
            return result.peak_allocated_bytes, tracer._worker is not None

    short, _ = check()
    assert check() == (short, False)
    soundfile.write(job / "1235.wav", [0.0] * 5000, 400)
    assert check()[0] > short + 10 * 4900 * 4096 * 4
