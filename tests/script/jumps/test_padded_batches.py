"""A batch of one fixed shape may be cut to its longest sample, so a jump lands where its values say that is long."""

import pytest
from checking import GIB

WIDTH, SAMPLES, LONG_AT = 64, 4000, 3333
START = f"""
import numpy as np
from dataclasses import make_dataclass
from types import SimpleNamespace as Box

Slots = make_dataclass("Slots", ["x"], slots=True)
torch.manual_seed(0)
lengths = torch.randint(4, 17, ({SAMPLES},))
lengths[{LONG_AT}] = {WIDTH}
mask = torch.arange({WIDTH}) < lengths[:, None]
tokens = torch.randint(2, 50_000, mask.shape)

def step(longest):
    train(torch.zeros(8, 64))
    torch.empty(int(longest) ** 2 * 2**18, dtype=torch.uint8, device="cuda")
"""
FORMS = {
    "a mask of floats": ("mask.float()", "b.sum(1).max()"),
    "a mask of bytes": ("mask.byte()", "b.sum(1).max()"),
    "a mask that marks the padding": ("~mask", "(~b).sum(1).max()"),
    "tokens that are padded with 1": ("tokens.where(mask, 1)", "(b != 1).sum(1).max()"),
    "tokens that are padded on the left": ("tokens.where(mask.flip(1), 50_256)", "(b != 50_256).sum(1).max()"),
    "tokens on the card": ("tokens.where(mask, 0).cuda()", "(b != 0).sum(1).max()"),
    "several choices": ("mask.long()[:, None].repeat(1, 2, 1)", "b.sum(-1).max()"),
    "boxes": ("torch.rand(*mask.shape, 5).where(mask[..., None], -1)", "(b[..., 0] >= 0).sum(1).max()"),
    "short integers": ("lengths.short()", "b.max()"),
    "shares of the width": (f"lengths / {WIDTH}", f"b.max() * {WIDTH}"),
    "a column of lengths": ("lengths[:, None]", "b.max()"),
    "starts and ends": ("torch.stack([100 - lengths // 2, 100 - lengths // 2 + lengths], 1)", "b.diff().max()"),
}
COLLATED = {
    "a NumPy array": ("np.array(rows)", "b.max()"),
    "a list": ("rows", "max(b)"),
    "one number": ("{'longest': max(rows)}", "b['longest']"),
    "a float among facts": ("[{'id': 7, 'seconds': n / 2} for n in rows]", "2 * max(e['seconds'] for e in b)"),
    "an object with slots": ("Slots(torch.zeros(max(rows)))", "len(b.x)"),
    "objects in objects": ("[Box(a=Box(b=Box(c=torch.zeros(n)))) for n in rows]", "max(len(e.a.b.c) for e in b)"),
    "an array of arrays": ("np.array([*map(np.zeros, rows), None], object)[:-1]", "max(map(len, b))"),
    "a sparse matrix": ("(torch.arange(99) < max(rows)).diag().to_sparse()", "b._nnz()"),
    "the words of a text": ("[('a ' * each).ljust(128, 'b') for each in rows]", "max(e.count(' ') for e in b)"),
    "a mask for attention": ("(torch.arange(64) < max(rows))[None, None, None].bfloat16()", "b.sum()"),
    "lists of tokens": ("[{'ids': [1] * each} for each in rows]", "max(len(each['ids']) for each in b)"),
}
PICKS = {
    "slices": f"for at in range(0, {SAMPLES}, 4):\n    b = data[at : at + 4]",
    "a permutation": f"for picked in torch.randperm({SAMPLES}).split(4):\n    b = data[picked]",
    "random picks": f"for _ in range(5000):\n    b = data[torch.randint({SAMPLES}, (4,))]",
    "chunks": "for b in data.split(4):\n    pass",
}


def assert_meets_the_longest(result):
    assert (result.doubts, result.peak_allocated_bytes > GIB) == ([], True)
    assert result.loop.steps_rehearsed < 300


@pytest.mark.parametrize("form", FORMS)
def test_a_loader_is_landed_in_on_its_longest_sample(check_script, form):
    data, longest = FORMS[form]
    code = f"for (b,) in DataLoader(TensorDataset({data}), 4):\n    step({longest})"
    assert_meets_the_longest(check_script(START + code, rehearse=20))


@pytest.mark.parametrize("form", COLLATED)
def test_so_is_one_whose_batch_is_any_other_object(check_script, form):
    batch, longest = COLLATED[form]
    code = f"for b in DataLoader(lengths.tolist(), 4, collate_fn=lambda rows: {batch}):\n    step({longest})"
    assert_meets_the_longest(check_script(START + code, rehearse=20))


@pytest.mark.parametrize(
    ("pick", "form"),
    [
        *((pick, "tokens that are padded with 1") for pick in PICKS),
        ("slices", "a mask of floats"),
        ("slices", "tokens that are padded on the left"),
        ("slices", "tokens on the card"),
    ],
)
def test_so_is_a_matrix_that_the_script_picks_its_batches_from(check_script, pick, form):
    data, longest = FORMS[form]
    assert_meets_the_longest(check_script(f"{START}data = {data}\n{PICKS[pick]}\n    step({longest})", rehearse=20))


def test_the_longest_sample_counts_though_another_rank_holds_it(check_script):
    code = """
torch.distributed.init_process_group("nccl")
lengths[:40:2] = torch.arange(20, 40)
rows = TensorDataset(lengths)
for (b,) in DataLoader(rows, 1, sampler=torch.utils.data.DistributedSampler(rows, shuffle=False)):
    train(torch.zeros(int(b) ** 2 * 32, 64))
"""
    result = check_script(START + code, command="torchrun --nproc_per_node 2 train.py", rehearse=100)
    assert (result.doubts, result.peak_allocated_bytes > 2 * GIB) == ([], True)


CURRICULUM = """
class Masks:
    limit = 4
    def __len__(self):
        return 3000
    def __getitem__(self, index):
        return (torch.arange(64) < min(4 + index * 7 % 61, {limit})).long()

masks = Masks()
for epoch in range(12):
    masks.limit, LIMIT = 9 + 5 * epoch, 16 if epoch < 9 else 64
    for b in DataLoader(masks, 4, shuffle=True):
        step(b.sum(1).max())
"""


@pytest.mark.parametrize("limit", ["self.limit", "LIMIT"])
def test_a_limit_that_rises_within_the_padding_is_followed(check_script, limit):
    result = check_script(START + CURRICULUM.format(limit=limit), rehearse=20)
    assert (result.doubts, result.peak_allocated_bytes > GIB) == ([], True)


FROM_FILES = {
    "its length": ("len(clip)", "b[1].max()"),
    "its mask": ("torch.arange(64) < len(clip)", "b[1].sum(1).max()"),
}


@pytest.mark.parametrize("kind", FROM_FILES)
def test_the_longest_file_is_loaded_though_the_dataset_pads_them_all(check_script, kind):
    field, longest = FROM_FILES[kind]
    code = f"""
for index, length in enumerate(lengths.tolist()):
    np.save(f"{{index}}.npy", np.ones((length, 8), np.float32))

class Clips:
    def __len__(self):
        return len(lengths)
    def __getitem__(self, index):
        clip = torch.from_numpy(np.load(f"{{index}}.npy"))
        return nn.functional.pad(clip, (0, 0, 0, 64 - len(clip))), {field}

for b in DataLoader(Clips(), 4, shuffle=True):
    step({longest})
"""
    assert_meets_the_longest(check_script(START + code, rehearse=20))


def test_two_lengths_that_are_long_together_are_met(check_script):
    code = """
other = lengths.flip(0).clamp(max=16)
lengths[100], other[200], lengths[3333], other[3333] = 90, 90, 64, 64
for first, second in DataLoader(TensorDataset(lengths, other), 4):
    step((first.max() * second.max()).sqrt())
"""
    assert_meets_the_longest(check_script(START + code, rehearse=20))
