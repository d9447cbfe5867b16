"""Writes seem to succeed, and `Worker.run` checks after each script that nothing real has changed."""

import os
import subprocess

import pytest

EVERYDAY_WORK = """
    import glob, mmap, os, shutil, sqlite3, tarfile, tempfile
    from pathlib import Path

    def show(action):
        try:
            print(repr(action()).replace(" ", ""))
        except OSError as error:
            print(type(error).__name__, error.errno)

    def tree():
        show(lambda: sorted((str(p), p.is_file() and p.read_bytes()[:9]) for p in Path().rglob("*")))

    with open("notes.txt", "a") as file:
        file.write("+")
        print(file.name)
    with open("../elsewhere/data.txt", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:1] = b"R"
    show(lambda: Path("../elsewhere/data.txt").read_text())
    Path("~/.netrc").expanduser().write_text("new")
    show(lambda: Path("~/.netrc").expanduser().read_text())
    os.makedirs("out/tmp-2/deep")
    Path("out/tmp-2/deep/model.bin").write_text("fake")
    os.rename("out/tmp-2", "out/checkpoint-2")
    os.symlink("checkpoint-2", "out/last")
    show(lambda: Path("out/last/deep/model.bin").read_text())
    show(lambda: os.path.relpath(os.path.realpath("out/last/deep")))
    show(lambda: sorted(glob.glob("out/checkpoint-*")))
    show(lambda: os.rmdir("out/checkpoint-1"))
    show(lambda: os.mkdir("out"))
    show(lambda: os.remove("out"))
    show(lambda: open("notes.txt", "x"))
    show(lambda: open("missing/file", "w"))
    show(lambda: os.rename("out/checkpoint-2", "out/checkpoint-1"))
    shutil.copytree("out/checkpoint-1", "copy")
    os.rename("out/checkpoint-1", "out/best")
    show(lambda: os.path.exists("out/checkpoint-1/model.bin"))
    os.remove("out/last")
    tree()
    shutil.rmtree("out")
    os.mkdir("out")
    show(lambda: os.listdir("out"))
    Path("out/done").touch()
    os.chmod("notes.txt", 0o600)
    os.truncate("notes.txt", 2)
    with tempfile.NamedTemporaryFile("w", dir="out", delete=False) as file:
        file.write("atomic")
    os.replace(file.name, "copy/model.bin")
    shutil.move(tempfile.mkdtemp(), "out/moved")
    with tarfile.open("all.tar", "w") as archive:
        archive.add("copy")
    show(lambda: tarfile.open("all.tar").getnames())
    with sqlite3.connect("runs.db") as database:
        database.execute("create table runs as select 7")
    show(lambda: sqlite3.connect("runs.db").execute("select * from runs").fetchall())
    os.chdir("out")
    Path("log").write_text("here")
    show(lambda: (os.path.basename(os.getcwd()), sorted(os.listdir()), open("../notes.txt").read()))
    os.chdir("..")
    show(lambda: sorted(os.listdir(b".")))
    tree()
"""


def test_a_script_sees_what_it_would_without_the_guard(worker):
    guarded = worker.run(EVERYDAY_WORK)
    command = worker.command(EVERYDAY_WORK)
    bare = [command[len(worker.prefix)], "-c", command[-1]]
    real = subprocess.run(bare, cwd=worker.project, env=worker.environment, capture_output=True, text=True, check=True)
    assert guarded == real.stdout.split()


def test_each_pass_starts_afresh(worker):
    script = """
        import tempfile
        print(open("notes.txt").read(), os.path.exists("new"), len(os.listdir(tempfile.gettempdir())))
        for name in ("notes.txt", "new", tempfile.gettempdir() + "/left"):
            open(name, "w").close()
    """
    assert worker.run(script, script) == ["real", "False", "0"] * 2


@pytest.mark.parametrize("network", [False, True])
def test_child_processes_change_nothing(worker, network):
    script = """
        import subprocess
        subprocess.run("chmod 0 notes.txt; touch notes.txt; chown 0 notes.txt; echo x > ../elsewhere/data.txt;"
                       "truncate -s0 ~/.netrc; mv out/checkpoint-1 moved; rm -rf out; mkdir new; echo ran", shell=True)
    """
    assert worker.run(script, network=network) == ["ran"]


def test_native_calls_change_nothing(worker):
    script = """
        import ctypes
        libc = ctypes.CDLL(None)
        libc.truncate(b"notes.txt", 0)
        libc.open(b"../home/.netrc", os.O_RDONLY | os.O_TRUNC)
        libc.setxattr(b"notes.txt", b"user.x", b"1", 1, 0)
        libc.utimes(b"notes.txt", None)
        libc.fchmod(libc.open(b"../elsewhere/data.txt", os.O_RDONLY), 0)
        libc.unlink(b"out/checkpoint-1/model.bin")
        print("ran")
    """
    assert worker.run(script) == ["ran"]


def test_under_overlays_a_child_process_can_save(worker):
    if worker.kind != "overlay":
        pytest.skip("the redirect does not reach other programs")
    assert worker.run("os.system('echo saved > ~/new'); print(open('../home/new').read())") == ["saved"]


def test_written_code_can_be_imported(worker):
    script = """
        os.makedirs("downloaded/package")
        with open("downloaded/package/__init__.py", "w") as file:
            file.write("print('imported')")
        sys.path.insert(0, os.path.abspath("downloaded"))
        import package
    """
    assert worker.run(script) == ["imported"]


def test_a_project_of_another_group_takes_writes(worker):
    if os.geteuid():
        pytest.skip("only root can give files away")
    for path in (worker.project, *worker.project.rglob("*")):
        os.chown(path, -1, 4321)
    assert worker.run("print(open('out/checkpoint-1/model.bin', 'w').write('fake'))") == ["4"]


def test_unguarded_still_redirects_and_says_what_it_cannot_do(unguarded_worker):
    printed = unguarded_worker.run("os.remove('notes.txt'); print(os.path.exists('notes.txt'), *guard.assumptions)")
    assert printed[0] == "False"
    assert "unguarded:" in printed


def test_reading_in_bulk_sees_what_was_written_and_changes_nothing(worker):
    script = """
        import os
        from oomcheck.guard.bulk import reading_in_bulk

        with reading_in_bulk():
            before = open("notes.txt").read()
            os.write(os.open("notes.txt", os.O_WRONLY | os.O_TRUNC), b"changed")
            print(before, open("notes.txt").read(), os.stat("notes.txt").st_size, os.path.exists("missing"))
    """
    assert worker.run(script) == ["real", "changed", "7", "False"]
