"""A large corpus is measured by its files' headers, and gives the answer that reading all of it would."""

import wave

import numpy as np
import pytest
from checking import assumes
from PIL import Image

from oomcheck.config import load_config
from oomcheck.worker.cache import TraceCache
from oomcheck.worker.client import Tracer
from oomcheck.workloads.answer import answer
from oomcheck.workloads.study import Study

COUNT, LONGEST, BATCH = 2200, 1999, 16
BY_HEADERS = "taken from their files' headers"
SCRIPT = """
import random, wave
import numpy as np, soundfile, torch
from PIL import Image
from torch import nn


class Corpus(torch.utils.data.Dataset):
    def __len__(self):
        return {count}

    def __getitem__(self, index):
        path = f"{folder}/{{index}}"
        {read}
        return sample


def pad(samples):
    return nn.utils.rnn.pad_sequence(samples, batch_first=True)


model = nn.Sequential(nn.Linear(8, 65536), nn.ReLU(), nn.Linear(65536, 1)).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.utils.data.DataLoader(Corpus(), {batch}, collate_fn=pad, {options}):
    model(batch.cuda()).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
READERS = {
    "soundfile": 'sample = torch.zeros(len(soundfile.read(path + ".wav")[0]) // 8, 8)',
    "wave": 'sound = wave.open(path + ".wav"); sample = torch.zeros(len(sound.readframes(10**6)) // 16, 8)',
    "npy": 'sample = torch.zeros(len(np.load(path + ".npy")), 8)',
    "pillow": 'picture = Image.open(path + ".png").convert("L"); sample = torch.zeros(picture.width, 8)',
    "torchvision": 'import torchvision; sample = torch.zeros(torchvision.io.read_image(path + ".png").shape[2], 8)',
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    lengths = np.random.default_rng(0).integers(20, 200, COUNT)
    lengths[LONGEST] = 3000
    for index, length in enumerate(lengths.tolist()):
        with wave.open(str(folder / f"{index}.wav"), "wb") as sound:
            sound.setparams((1, 2, 400, 0, "NONE", ""))
            sound.writeframes(bytes(16 * length))
        np.save(folder / f"{index}.npy", np.zeros(length, np.uint8))
        Image.new("L", (length, 4)).save(folder / f"{index}.png")
    return folder


@pytest.fixture
def check(check_script, folder):
    def check(read, options="", **keys):
        code = SCRIPT.format(count=COUNT, folder=folder, read=read, batch=BATCH, options=options)
        return check_script(code, start="", **keys)

    return check


@pytest.mark.parametrize("reader", READERS)
def test_the_one_long_sample_is_found(check, reader):
    if reader == "torchvision":
        pytest.importorskip(reader)
    result = check(READERS[reader])
    assert (result.verdict, result.failure.step) == ("oom", LONGEST // BATCH + 1)
    assert assumes(result, BY_HEADERS) and result.loop.batches_surveyed < COUNT / BATCH / 2
    assert f"/{LONGEST}." in result.failure.sample_ids[0]


def test_samples_that_a_dataset_has_cached_are_measured_with_the_rest(check):
    load = 'torch.zeros(len(np.load(path + ".npy")), 8)'
    result = check(f"sample = {load} if index % 10 != 9 else torch.zeros(3000 if index == {LONGEST} else 20, 8)")
    assert assumes(result, BY_HEADERS) and (result.verdict, result.failure.step) == ("oom", LONGEST // BATCH + 1)


def test_dropping_the_long_sample_is_named_as_the_cure(check):
    result = check(READERS["soundfile"], "num_workers=2, shuffle=True", search=True, remedies=True)
    length = result.safe_length
    assert (length.length, length.samples_above, length.longest) == (199, 1, 3000)
    assert "the 1 sample whose length is above 199" in result.suggestions[0]


def test_a_field_that_no_header_tells_is_measured_too(check):
    text = "40 + index % 50 if index != 1234 else 3000"
    read = f'clip = soundfile.read(path + ".wav")[0][:80]; sample = torch.zeros({text}, 8)'
    result = check(read)
    assert assumes(result, BY_HEADERS) and (result.verdict, result.failure.step) == ("oom", 1234 // BATCH + 1)


def test_sizes_that_follow_the_contents_are_read_in_full(check):
    read = 'n = len(soundfile.read(path + ".wav")[0]); sample = torch.zeros(3000 if n == 24000 else 20 + n % 37, 8)'
    result = check(read)
    assert not assumes(result, BY_HEADERS) and result.failure.step == LONGEST // BATCH + 1


def test_a_missing_file_is_named_with_its_step(check):
    result = check('sample = torch.zeros(len(np.load(path + (".npy" if index != 1500 else ".gone.npy"))) % 100, 8)')
    assert (result.verdict, result.fault) == ("unknown", "script")
    assert f"Batch {1500 // BATCH + 1} " in result.reason and "1500.gone.npy" in result.reason


def test_the_largest_draw_of_an_augmentation_counts(check):
    read = 'sample = torch.zeros(min(len(np.load(path + ".npy")), 200) * random.choice([1, 2, 3]), 8)'
    result = check(read, "shuffle=True")
    assert assumes(result, BY_HEADERS) and result.worst_possible_batch.dims["length"] == 600


def test_a_rare_draw_in_a_small_dataset_comes_up_in_a_later_epoch(check_script):
    code = """
    import random

    class Drawn(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.zeros(4096 if random.random() < 0.02 else 2, 64)

    loader = DataLoader(Drawn(), 1)
    for epoch in range(100):
        for x in loader:
            train(x)
    """
    assert check_script(code).worst_batch.dims == {"length": 4096}


@pytest.mark.parametrize("change", ["samples.limit = 4096", "sampler[50] = list(range(50)) * 82"])
def test_a_change_between_epochs_that_the_first_batch_does_not_show_is_seen(check_script, change):
    code = """
    class Cut(torch.utils.data.Dataset):
        limit = 1

        def __len__(self):
            return 100

        def __getitem__(self, index):
            return torch.zeros(min(4096 if index == 77 else 1, self.limit), 64)

    samples, sampler = Cut(), [[index] for index in range(100)]
    loader = DataLoader(samples, batch_sampler=sampler, collate_fn=torch.cat)
    for epoch in range(4):
        if epoch == 3:
            {change}
        for x in loader:
            train(x)
    """
    plain, changed = (check_script(code.format(change=each)) for each in ("pass", change))
    assert changed.peak_allocated_bytes > plain.peak_allocated_bytes + 2 * 4096 * 1024 * 4


def test_very_many_pictures_that_are_cut_to_one_size_are_not_all_opened(check_script, tmp_path):
    for side in (20, 30, 40):
        Image.new("L", (side, side)).save(tmp_path / f"{side}.png")
    read = 'sample = torch.zeros(Image.open(f"{20 + index % 3 * 10}.png").resize((8, 8)).size)'
    code = SCRIPT.format(count=3_000_000, folder="", read=read, batch=64, options="")
    result = check_script(code, start="", rehearse=30, survey_timeout=0.01)
    assert result.verdict == "fits" and result.run.steps == 3_000_000 // 64


def test_which_epochs_are_read_does_not_follow_how_long_reading_takes(check_script):
    code = """
        import random, time

        class Crops(torch.utils.data.Dataset):
            def __len__(self):
                return 8

            def __getitem__(self, index):
                time.sleep({seconds})
                return torch.zeros(random.randint(1, 400), 64)

        crops = DataLoader(Crops(), 1)
        for epoch in range(8):
            for x in crops:
                train(x[0])
    """
    quick, slow = (check_script(code.format(seconds=seconds), survey_timeout=0.2) for seconds in (0, 0.01))
    assert quick.loop.batches_surveyed == slow.loop.batches_surveyed == 64
    assert (quick.verdict, quick.peak_allocated_bytes) == (slow.verdict, slow.peak_allocated_bytes)


def test_a_batch_that_is_joined_is_as_large_with_few_of_its_samples_loaded(check_script, folder):
    read = 'sample = torch.zeros(len(np.load(path + ".npy")), 8)'
    code = SCRIPT.format(count=COUNT, folder=folder, read=read, batch=64, options="").replace("=pad", "=torch.cat")
    lengths = [len(np.load(folder / f"{index}.npy")) for index in range(COUNT)]
    heaviest = max(sum(lengths[start : start + 64]) for start in range(0, COUNT, 64))
    result = check_script(code, start="", gpu="h100")
    assert assumes(result, BY_HEADERS) and heaviest <= result.worst_batch.dims["length"] < heaviest + 3000


def test_a_collator_that_drops_repeats_gets_every_sample(check_script, folder):
    read = 'sample = torch.full((len(np.load(path + ".npy")), 8), float(index))'
    code = SCRIPT.format(count=COUNT, folder=folder, read=read, batch=BATCH, options="")
    code = code.replace(
        "pad_sequence(samples", "pad_sequence([*{each[0, 0].item(): each for each in samples}.values()]"
    )
    assert check_script(code, start="").failure.step == LONGEST // BATCH + 1


BEGINNING = """
import torch
from torch.utils.data import DataLoader

model = torch.nn.Linear(64, 64).cuda()
train = lambda x: model(x.cuda()).sum().backward()
"""
SLOW = """
import time

class Shard(torch.utils.data.Dataset):
    file = open("rows.bin", "rb", buffering=0)

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.file.seek(index)
        time.sleep({seconds})
        return torch.zeros(self.file.read(1)[0], 64)

for x in DataLoader(Shard(), 1):
    train(x[0])
"""


def test_a_slow_dataset_with_an_open_file_is_read_right_on_all_cores(check_script, tmp_path):
    (tmp_path / "rows.bin").write_bytes(bytes(range(10, 50)))
    result = check_script(SLOW.format(seconds=0.15))
    assert result.verdict == "fits" and result.loop.loaders[0].dims == {"length": [10, 49]}
    assert result.loop.batches_surveyed == 40


def test_a_survey_that_ran_out_of_time_goes_on_in_the_next_check(tmp_path):
    (tmp_path / "rows.bin").write_bytes(bytes(range(10, 50)))
    (tmp_path / "train.py").write_text(BEGINNING + SLOW.format(seconds=0))
    config = load_config({"command": "python train.py", "folder": str(tmp_path), "gpu": "t4", "survey_timeout": 1e-9})

    def check():
        result = answer(Study(tracer), config, search=False, remedies=False, details=False)
        return result.verdict, result.loop.batches_surveyed

    with Tracer(TraceCache(tmp_path / "cache")) as tracer:
        assert [check(), check()] == [("unknown", 8), ("unknown", 16)]
        (tmp_path / "rows.bin").write_bytes(bytes(range(20, 60)))
        assert [check() for _ in range(5)] == [*(("unknown", count) for count in (8, 16, 24, 32)), ("fits", 40)]


def test_a_collator_may_refuse_a_sample_that_comes_twice(check_script):
    code = """
    def distinct(samples):
        assert len({len(each) for each in samples}) == len(samples)
        return torch.cat(samples)

    loader = DataLoader([torch.zeros(rows, 64) for rows in range(2, 34)], 4, collate_fn=distinct)
    for epoch in range(3):
        for x in loader:
            train(x)
    """
    assert check_script(code).verdict == "fits"


def test_a_text_that_is_in_hand_at_the_first_file_needs_no_decoding(check):
    read = """text = "a" * (40 + index % 50 if index != 1234 else 3000)
        clip = soundfile.read(path + ".wav")[0]
        assert len(clip) >= 160, "a stand-in"
        sample = torch.zeros(len(text), 8)"""
    result = check(read)
    assert assumes(result, BY_HEADERS) and (result.verdict, result.failure.step) == ("oom", 1234 // BATCH + 1)


def test_a_text_in_a_second_file_is_measured_by_that_files_size(check, folder):
    for index in range(COUNT):
        (folder / f"{index}.txt").write_text("a" * (40 + index % 50 if index != 1234 else 3000))
    read = """transcript = path + ".txt"
        assert len(soundfile.read(path + ".wav")[0]) >= 160, "a stand-in"
        sample = torch.zeros(len(open(transcript).read()), 8)"""
    result = check(read)
    assert assumes(result, BY_HEADERS) and (result.verdict, result.failure.step) == ("oom", 1234 // BATCH + 1)


def test_boxes_that_a_random_crop_drops_are_bounded_by_their_count(check):
    read = """picture = Image.open(path + ".png")
        boxes = torch.zeros(picture.height + index % 50 if index != 1234 else 3000)
        picture = picture.resize((8, 8))
        sample = torch.zeros(len(boxes) - random.choice([0, 0, 3]) * (index % 2), 8)"""
    result = check(read)
    assert assumes(result, BY_HEADERS) and (result.verdict, result.failure.step) == ("oom", 1234 // BATCH + 1)


def test_the_worst_pair_of_pictures_is_the_tallest_with_the_widest(check_script):
    code = """
    sizes = [(40, 40)] * 60 + [(90, 90), (100, 10), (40, 40), (10, 100)]

    def pad(pictures):
        return torch.zeros(len(pictures), *(max(each.shape[axis] for each in pictures) for axis in (0, 1)), 64)

    torch.manual_seed(0)
    for x in DataLoader([torch.zeros(size) for size in sizes], 2, shuffle=True, collate_fn=pad):
        train(x)
    """
    assert list(check_script(code).worst_possible_batch.dims.values()) == [100, 100]


@pytest.mark.parametrize("sides", ["(40, 40)", "(40 + index % 3, 40 + index % 5)"])
def test_the_tallest_and_the_widest_draw_of_a_crop_count_in_one_batch(check_script, sides):
    result = check_script(f"""
        import random

        class Crops(torch.utils.data.Dataset):
            def __len__(self):
                return 12

            def __getitem__(self, index):
                height, width = {sides}
                return torch.zeros(*random.choice([(height, width), (60, 60), (200, 8), (8, 200)]), 64)

        def pad(rows):
            height, width = (max(x.shape[axis] for x in rows) for axis in (0, 1))
            return torch.stack([nn.functional.pad(x, (0, 0, 0, width - x.shape[1], 0, height - len(x))) for x in rows])

        random.seed(3)
        for x in DataLoader(Crops(), 2, shuffle=True, collate_fn=pad):
            train(x)
    """)
    assert list(result.worst_possible_batch.dims.values()) == [200, 200]
