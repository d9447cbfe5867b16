"""The script may change what its loader gives, within an epoch or from one to the next."""

import pytest
from checking import GIB

START = """
from torch.utils.data import SubsetRandomSampler, WeightedRandomSampler

LONG = 2**15

def rows(count):
    return torch.zeros(1, 64).expand(count, -1)

def padded(samples):
    return nn.utils.rnn.pad_sequence(samples, True)

class Cut:
    most = 4
    def __call__(self, samples):
        return padded([each[: self.most] for each in samples])

class Sized:
    def __len__(self):
        return 16
    def __getitem__(self, key):
        return rows(key[1])
"""
SCRIPTS = {
    "a collator's limit": """
cut = Cut()
for step, x in enumerate(DataLoader([rows(LONG)] * 400, 4, collate_fn=cut)):
    train(x)
    cut.most = LONG if step >= 90 else 4
""",
    "the same, beside a count that it holds": """
cut = Cut()
for step, x in enumerate(DataLoader([rows(LONG)] * 4000, 4, collate_fn=cut)):
    train(x)
    cut.step, cut.most = step, LONG if step >= 700 else 4
""",
    "a size that the sampler gives": """
sized = Sized()
for size in (4, 4, LONG):
    for x in DataLoader(sized, 4, sampler=[(index, size) for index in range(16)]):
        train(x)
""",
    "the weights of two sources": """
samples = [rows(8)] * 200 + [rows(LONG)] * 20
for epoch in range(3):
    for x in DataLoader(samples, 4, sampler=WeightedRandomSampler([1] * 200 + [epoch] * 20, 100), collate_fn=padded):
        train(x)
""",
    "the next part of a long curriculum": """
samples = [rows(4 * LONG if index == 10_999 else 4 + index % 5) for index in range(11_000)]
for part in (range(5500), range(5500, 11_000)):
    for x in DataLoader(samples, 1, sampler=SubsetRandomSampler(part), collate_fn=padded):
        train(x)
""",
}


@pytest.mark.parametrize("change", SCRIPTS)
def test_the_batches_follow_a_change(check_script, change):
    result = check_script(START + SCRIPTS[change], rehearse=20)
    assert (result.doubts, result.peak_allocated_bytes > GIB) == ([], True)


@pytest.mark.parametrize(
    ("record", "field"), [("(features, 1)", "0"), ("{'at': 1, 'features': features}", "'features'")]
)
def test_records_that_are_gathered_in_a_dict_are_all_there_after_a_jump(check_script, record, field):
    code = f"""
        train(torch.zeros(8, 64))
        found = {{}}
        with torch.no_grad():
            for at, (x,) in enumerate(DataLoader(TensorDataset(torch.zeros(20_000, 64)), 8)):
                features = model(x.cuda()).cpu()
                found[at] = {record}
            bank = torch.cat([each[{field}] for each in found.values()]).cuda()
            bank @ bank.T
    """
    assert check_script(code, rehearse=20).peak_allocated_bytes > 4 * 20_000**2


@pytest.mark.parametrize(
    ("change", "epochs", "verdict"),
    [
        ("sampler.batch_size = 64 if step >= 50 else 8", 1, "unknown"),
        ("sampler.batch_size = 4 if step >= 50 else 8", 1, "fits"),
        ("sampler.seen = step", 1, "fits"),
        ("sampler.batch_size = 64 if step >= 50 or epoch else 8", 2, "fits"),
    ],
)
def test_larger_batches_within_an_epoch_are_a_doubt_unless_a_later_one_has_them(check_script, change, epochs, verdict):
    code = f"""
        sampler = torch.utils.data.BatchSampler(range(3200), 8, False)
        loader = DataLoader(loader.dataset, batch_sampler=sampler)
        for epoch in range({epochs}):
            for step, (x,) in enumerate(loader):
                train(x)
                {change}
    """
    assert check_script(code).verdict == verdict
