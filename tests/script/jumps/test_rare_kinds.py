"""A batch that is no larger than the others may still be the first of a kind, for which a step does more."""

import pytest
from checking import GIB

from oomcheck.run.batches.records import MOST_KINDS, EpochRecords, Measures

START = """
RARE = 3333

def step(is_heavy):
    train(torch.zeros(8, 64))
    if is_heavy:
        torch.empty(2**30, dtype=torch.uint8, device="cuda")
"""
KINDS = {
    "a label between the others": ("2 if i == RARE else i % 2 * 5", "(b == 2).any()"),
    "the name of a task": ("'pics' if i == RARE else 'text'", "'pics' in b"),
    "a flag that is nearly always set": ("i != RARE", "not b.all()"),
    "a weight of zero": ("float(i != RARE)", "not b.all()"),
    "another dtype": ("torch.zeros(8, 2).to(torch.half if i // 4 == RARE // 4 else torch.float)", "b.itemsize < 4"),
    "a shorter shape": ("torch.zeros(2 if i // 4 == RARE // 4 else 8)", "b.shape[1] < 8"),
    "more distinct values": ("torch.arange(32) % (31 if i == RARE else 11) - 50", "len(b.unique()) > 20"),
}
SOURCES = {
    "a loader": "DataLoader(rows, 4)",
    "a stream": "DataLoader(Stream(), 4)",
    "a list": "list(map(torch.utils.data.default_collate, zip(*[iter(rows)] * 4)))",
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_jump_lands_on_the_first_batch_of_a_kind(check_script, kind, source):
    row, test = KINDS[kind]
    code = f"""
rows = [{row} for i in range(4000)]
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows)
for b in {SOURCES[source]}:
    step({test})
"""
    result = check_script(START + code, rehearse=20)
    assert (result.doubts, result.peak_allocated_bytes > GIB) == ([], True)
    assert result.loop.steps_rehearsed < 300


@pytest.mark.parametrize(
    "loop",
    [
        "for label in labels.tolist():",
        "for label in labels:",
        "for at in range(4000):\n    label = array[at]",
        "for label in [Rare() if each == 2 else Usual() for each in labels]:\n    label = 2 * (type(label) is Rare)",
    ],
)
def test_so_it_does_in_a_loop_with_no_loader(check_script, loop):
    code = f"""
class Usual: pass
class Rare(Usual): pass
labels = torch.arange(4000) % 2 * 5
labels[RARE] = 2
array = labels.numpy()
{loop}
    step(label == 2)
"""
    result = check_script(START + code, rehearse=20)
    assert (result.doubts, result.peak_allocated_bytes > GIB) == ([], True)
    assert result.loop.steps_rehearsed < 300


def records_of(rows, exact):
    return EpochRecords.of(rows.__getitem__, len(rows), exact)


def labelled(count):
    return [Measures({}, [("label", frozenset({label}))]) for label in range(count)]


def test_a_field_with_many_values_sets_no_record():
    assert records_of(labelled(MOST_KINDS), None).largest == [*range(1, MOST_KINDS)]
    assert records_of(labelled(MOST_KINDS + 1), None).every == []


def test_a_field_that_comes_once_hides_no_record_of_another():
    rows = [Measures({"text": 5}), Measures({"picture": 900, "text": 5}), Measures({"text": 9})]
    assert records_of(rows, None).every == [1, 2]


def test_one_row_stands_for_another_that_is_nearly_as_full_unless_all_must_be_exact():
    rows = [Measures({"length": length, "sum": total}) for length, total in ((1, 1), (50, 1000), (40, 1010))]
    assert records_of(rows, {"length"}).large == [1]
    assert records_of(rows, None).large == [1, 2]
