"""A script that makes its batches with no `DataLoader` still meets its one long sample."""

import pytest
from checking import GIB

SAMPLES = """
import random
import numpy as np

sizes = np.random.default_rng(0).integers(2, 40, 12_000)
sizes[6 * 1111] = 150_000
rows = [torch.zeros(1, 64).expand(size, 64) for size in sizes.tolist()]
order = np.random.default_rng(0).permutation(len(rows))
"""
LOOPS = {
    "an index that is worked out": "for step in range(11_999): train(rows[step + 1])",
    "a slice": "for step in range(3000): train(torch.cat(rows[4 * step : 4 * step + 4]))",
    "an order that is looked up": "for step in range(12_000): train(rows[order[step]])",
    "an order that is gone through": "for index in order: train(rows[index])",
    "batches of indices": "for at in torch.randperm(12_000).split(3): train(torch.cat([rows[i] for i in at]))",
    "names": "rows = {f'u{at}': row for at, row in enumerate(rows)}\nfor name in rows: train(rows[name])",
    "numbered keys": "rows = dict(enumerate(rows))\nfor step in range(12_000): train(rows[step])",
    "a choice": "for step in range(50_000): train(random.choice(rows))",
    "several pairs": "pairs = list(zip(rows, sizes))\nfor _ in range(50_000): train(random.sample(pairs, 4)[0][0])",
    "Python's index": "for step in range(50_000): train(rows[random.randint(0, len(rows) - 1)])",
    "NumPy's indices": "for _ in range(50_000): train(torch.cat([rows[i] for i in np.random.choice(len(rows), 4)]))",
    "lengths": "for at in range(0, 12_000, 3): train(torch.zeros(sizes[order[at : at + 3]].max(), 64))",
    "lengths at random": "for _ in range(50_000): train(torch.zeros(sizes[np.random.randint(0, 12_000, 3)].max(), 64))",
    "buckets": "parts = [rows[at::4] for at in range(4)]\nfor at in range(50_000): train(random.choice(parts[at % 4]))",
    "PyTorch's": "for _ in range(50_000): train(torch.cat([rows[i] for i in torch.randint(len(rows), (4,))]))",
}


@pytest.mark.parametrize("kind", LOOPS)
def test_the_largest_sample_of_a_list_is_run(check_script, kind):
    result = check_script(SAMPLES + LOOPS[kind], rehearse=20)
    assert (result.verdict, result.peak_allocated_bytes > GIB) == ("fits", True)
    assert result.loop.steps_rehearsed < 1000


DATASET = """
import numpy as np

class Clips:
    def __getitem__(self, index):
        return torch.zeros(150_000 if index == 3 * 111 else 2 + index**2 % 977, 64)

clips = Clips()
"""


UNMEASURED = {
    "by an order": "for index in np.random.default_rng(0).permutation(600): train(clips[index])",
    "by paths": "for path, label in [(f'{at:03}.wav', 0) for at in range(600)]: train(clips[int(path[:3])])",
    "in an evaluation": """
for _ in range(40):
    train(clips[0])
with torch.no_grad():
    for name in [f"{at:03}" for at in range(600)]:
        model(clips[int(name)].cuda())
""",
}


@pytest.mark.parametrize("kind", UNMEASURED)
def test_an_epoch_over_a_dataset_that_cannot_be_measured_is_rehearsed(check_script, kind):
    assert check_script(DATASET + UNMEASURED[kind], rehearse=30).peak_allocated_bytes > GIB


def test_a_long_run_of_draws_from_such_a_dataset_is_a_doubt(check_script):
    code = "for step in range(50_000): train(clips[np.random.randint(1000, 10**6)])"
    assert "batches of many sizes" in check_script(DATASET + code, rehearse=30).doubts[0]


def test_a_long_run_of_files_that_are_drawn_at_random_is_a_doubt(check_script):
    code = """
        import random, numpy as np
        paths = [f"{at:04}.npy" for at in range(3000)]
        for at, path in enumerate(paths):
            np.save(path, np.zeros(2 + at**2 % 2971, np.uint8))
        for step in range(50_000):
            train(torch.zeros(len(np.load(random.choice(paths))), 64))
    """
    assert "batches of many sizes" in check_script(code, rehearse=30).doubts[0]


ROWS = {
    "an array's row": ("table = np.stack([sizes * 0, sizes], 1)", "table[step, 1]"),
    "a tensor's row": ("table = torch.from_numpy(np.stack([sizes * 0, sizes], 1))", "int(table[step][1])"),
    "a list's row": ("table = [[1, n] for n in sizes.tolist()]", "table[step][1]"),
    "an object": ("table = [types.SimpleNamespace(frames=n) for n in sizes]", "table[step].frames"),
    "a mapped file": ("np.save('n.npy', sizes); table = np.load('n.npy', mmap_mode='r')", "table[step]"),
    "from the end": ("table = sizes[::-1].tolist()", "table[29_999 - step]"),
    "a DataFrame's row": ("table = pd.DataFrame({'name': 'a', 'frames': sizes})", "table.iloc[step]['frames']"),
    "a DataFrame's cell": ("table = pd.DataFrame({'frames': sizes})", "table.at[step, 'frames']"),
    "a DataFrame's column": ("table = pd.DataFrame({'frames': sizes})", "table['frames'][step]"),
    "a column of texts": ("table = pd.DataFrame({'text': ['a' * n for n in sizes]})", "len(table.text.iloc[step])"),
}


@pytest.mark.parametrize("kind", ROWS)
def test_the_one_long_row_of_a_table_is_run(check_script, kind):
    pytest.importorskip("pandas")
    make, size = ROWS[kind]
    code = f"""
        import types, numpy as np, pandas as pd
        sizes = np.full(30_000, 8)
        sizes[21 * 1111] = 150_000
        {make}
        for step in range(30_000):
            train(torch.zeros({size}, 64))
    """
    result = check_script(code, rehearse=20)
    assert (result.verdict, result.peak_allocated_bytes > GIB) == ("fits", True)
    assert result.loop.steps_rehearsed < 1000


@pytest.mark.parametrize("long_one", ["first", "second"])
def test_the_parts_of_a_zip_stay_in_step(check_script, long_one):
    code = f"""
        sizes = {{"first": [8] * 30_000, "second": [8] * 30_000}}
        sizes["{long_one}"][21 * 1111] = 150_000
        parts = ([(size, str(at)) for at, size in enumerate(each)] for each in sizes.values())
        for (first, name), (second, other) in zip(*parts):
            assert name == other
            train(torch.zeros(max(first, second), 64))
    """
    result = check_script(code, rehearse=20)
    assert (result.verdict, result.peak_allocated_bytes > GIB) == ("fits", True)
    assert result.loop.steps_rehearsed < 1000


LINES = """
import csv, itertools, pickle
lengths = [4 + at * 7 % 13 for at in range(600)]
lengths[444] = 150_000
with open("lengths.txt", "w") as file:
    file.writelines(f"{each}\\n" for each in lengths)
with open("lengths.bin", "wb") as file:
    for each in lengths:
        pickle.dump(each, file)
"""
READ_BY_HAND = {
    "lines": "file = open('lengths.txt')\nwhile line := file.readline(): train(torch.zeros(int(line), 64))",
    "records": "file = open('lengths.bin', 'rb')\nfor _ in range(600): train(torch.zeros(pickle.load(file), 64))",
    "a generator over a file": """
def rows():
    with open("lengths.txt") as file:
        yield from csv.reader(file)
source = rows()
for step in range(600):
    train(torch.zeros(int(next(source)[0]), 64))
""",
}


@pytest.mark.parametrize("kind", READ_BY_HAND)
def test_a_file_of_samples_that_the_loop_reads_by_hand_is_read_to_its_end(check_script, kind):
    result = check_script(LINES + READ_BY_HAND[kind], rehearse=30)
    assert (result.verdict, result.peak_allocated_bytes > GIB) == ("fits", True)


@pytest.mark.parametrize("starts", ["np.r_[0, sizes.cumsum()]", "[0, *sizes.cumsum().tolist()]"])
def test_the_longest_sample_of_a_packed_corpus_is_run(check_script, starts):
    code = f"starts = {starts}\nfor at in range(12_000): train(torch.zeros(starts[at + 1] - starts[at], 64))"
    assert check_script(SAMPLES + code, rehearse=20).peak_allocated_bytes > GIB
