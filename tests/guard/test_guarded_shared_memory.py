"""Data that is staged in /dev/shm stays as it is, which the `staged` fixture checks, while shared memory works."""

import os

import pytest


def test_staged_data_is_read_by_the_script_and_its_children(worker, staged):
    script = f"""
        for path in {staged}:
            print(open(path).read(), flush=True)
            os.system(f"cat {{path}}; echo")
            print(open(path, "r+").read())
            os.remove(path)
            print(os.path.exists(path))
    """
    assert worker.run(script) == ["real", "real", "real", "False"] * 2


@pytest.mark.parametrize(
    "command",
    [
        "rm -rf $1 $2 $(dirname $2)",
        "echo x > $1; echo x >> $2; truncate -s0 $1 $2; chmod 0 $1 $2; touch $1 $2",
        "mv $1 $2; mv $(dirname $2) $1.moved; echo x > $1.new; mv $1.new $1",
        "ln $1 $1.hard; echo x > $1.hard; ln -s $2 $TMPDIR/soft; echo x > $TMPDIR/soft; cd /dev/shm; rm ./${1##*/}",
        "cd $TMPDIR; ln -s $(dirname $2) d; ln -s d e; echo x >> e/data.bin; mv e/data.bin f; mkdir e/g; rm e/*",
    ],
    ids=["delete", "write", "move", "link", "linked folder"],
)
def test_a_child_changes_no_staged_data(worker, staged, command):
    script = f"import subprocess; subprocess.run(['sh', '-c', {command + '; echo ran'!r}, 'sh', *{staged}])"
    assert worker.run(script) == ["ran"]
    assert not any(os.path.exists(staged[0] + ending) for ending in (".moved", ".new", ".hard"))


def test_a_mapping_changes_no_staged_data(main_worker, staged):
    script = f"""
        import torch
        from multiprocessing import shared_memory
        for path in {staged}:
            mapped = torch.from_file(path, shared=True, size=4, dtype=torch.uint8)
            print(bytes(mapped.tolist()).decode())
            mapped.fill_(ord("x"))
            print(open(path).read())
        block = shared_memory.SharedMemory({os.path.basename(staged[0])!r})
        block.buf[0] = 0
        block.unlink()
    """
    assert main_worker.run(script, imports="torch") == ["real", "xxxx"] * 2


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_locks_queues_and_shared_memory_work(worker, method):
    script = f"""
        import multiprocessing
        from multiprocessing import shared_memory
        del sys.modules["__main__"].__file__  # A spawned process would run the test's worker again.
        context = multiprocessing.get_context("{method}")
        with context.Pool(2) as pool:
            print(sum(pool.map(abs, [-1, -2])))
        block, queue = shared_memory.SharedMemory(create=True, size=4), context.Queue()
        code = "from multiprocessing.shared_memory import *; b = SharedMemory(name); b.buf[0] = 7; queue.put('sent')"
        child = context.Process(target=exec, args=(code, {{"name": block.name, "queue": queue}}))
        child.start()
        print(queue.get(), block.buf[0], os.path.exists("/dev/shm/" + block.name))
        child.join()
        block.unlink()
        print(os.path.exists("/dev/shm/" + block.name))
    """
    assert worker.run(script) == ["3", "sent", "7", "True", "False"]


def test_loader_workers_share_tensors_either_way(main_worker):
    script = """
        import torch
        torch.multiprocessing.set_sharing_strategy("{}")
        print(sum(int(batch.sum()) for batch in torch.utils.data.DataLoader(torch.arange(64), 4, num_workers=2)))
    """
    assert main_worker.run(*map(script.format, ("file_descriptor", "file_system")), imports="torch") == ["2016"] * 2


def test_the_end_of_a_child_interrupts_no_call_that_waits_for_the_supervisor(main_worker):
    script = """
        import ctypes, signal, subprocess
        signal.signal(signal.SIGCHLD, lambda *_: None)
        libc, failed = ctypes.CDLL(None), 0
        for child in (subprocess.Popen(["true"]) for _ in range(100)):
            while child.poll() is None:
                failed += libc.close(libc.open(b"notes.txt", os.O_RDONLY)) != 0
        print(failed)
    """
    assert main_worker.run(script) == ["0"]
