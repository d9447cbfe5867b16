"""Tables that no CSV writer made: lists of sentences without a header or quoting, and R's."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oomcheck.config.settings import DataSettings, DimSettings
from oomcheck.data import load_samples
from oomcheck.errors import InputError

SENTENCES = [
    "It rained, and we stayed in",
    '"Come in, he said, and shut',
    "the door, please",
    'behind you."',
    '"All of it, quoted."',
    "1",
    '"Never, closed',
]
SAVED = {
    "plain": lambda text: text,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


def characters(read, path, column, **data):
    return read(path, column, data, measure="characters").lengths["n"].tolist()


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(
    ("name", "row", "column"),
    [("metadata.csv", "AB001-000{0}|{1}|{1}", "2"), ("filelist.txt", "clips/{0}.wav|{1}", "1")],
)
def test_a_list_of_sentences_keeps_every_row_and_every_quote(name, row, column, saved, read, write):
    path = write(name, SAVED[saved]("".join(row.format(*pair) + "\n" for pair in enumerate(SENTENCES))))
    assert characters(read, path, column) == list(map(len, SENTENCES))


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_the_same_list_as_a_spreadsheet_saves_it(delimiter, quoting, read, write):
    rows = [(f"AB-{row}", text) for row, text in enumerate([*SENTENCES, f"two\nlines{delimiter} too"])]
    csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(rows)
    assert characters(read, write("a.csv", text.getvalue()), "1") == [len(text) for _, text in rows]


def test_a_quote_that_may_join_rows_is_refused_until_the_key_decides(read, write):
    path = write("a.csv", 'speaker|text\nann|"one\nbobby|two"\ncy|three\n')
    with pytest.raises(InputError, match=r"`data\.quoting: false`") as refusal:
        characters(read, path, "text")
    assert refusal.value.line == 2
    assert characters(read, path, "text", quoting=False) == [4, 4, 5]
    assert characters(read, path, "text", quoting=True) == [13, 5]


def test_a_first_row_that_may_be_a_header_is_refused_until_the_key_decides(read, write):
    path = write("a.csv", "speaker|line\nann|Good morning to you.\nbob|And to you.\n")
    with pytest.raises(InputError, match=r"`data\.header`"):
        characters(read, path, "1")
    assert characters(read, path, "1", header=False) == [4, 20, 11]
    assert characters(read, path, "1", header=True) == characters(read, path, "line") == [20, 11]


def test_two_possible_delimiters_are_refused_until_the_key_decides(read, write):
    path = write("a.csv", "a1|b,cc\na2|bb,ccc\n")
    with pytest.raises(InputError, match=r"`data\.delimiter`"):
        characters(read, path, "1")
    assert characters(read, path, "1", delimiter="|") == [4, 6]
    assert characters(read, path, "1", delimiter=",") == [2, 3]


def test_a_sentence_that_reads_like_the_header_does_not_hide_the_rows_above_it(read, write):
    with pytest.raises(InputError, match="before the header") as refusal:
        characters(read, write("a.csv", "a1|The longest of them all\na2|Text.\na3|Short\n"), "text")
    assert refusal.value.line == 1


@pytest.mark.parametrize("top", ["sep=|\n", "My list|\n|\n"])
def test_a_title_above_a_list_is_passed_over_but_not_in_silence(top, read, write):
    samples = read(write("a.csv", f"{top}a1|One.\na2|And two.\n"), "1", measure="characters")
    assert samples.lengths["n"].tolist() == [4, 8]
    assert "title" in samples.assumptions[0]


def test_a_number_in_a_row_is_not_the_name_of_a_column(read, write):
    assert read(write("a.csv", "a,900\nb,1\nc,7\n"), "1").lengths["n"].tolist() == [900, 1, 7]
    assert read(write("b.csv", ",0,1\n0,5,900\n1,6,7\n"), "1").lengths["n"].tolist() == [900, 7]


def test_a_dims_own_file_has_its_own_keys(write):
    dim = DimSettings(column="1", measure="words", file=str(write("b.csv", "ann|a b\nbob|c\n")), header=False)
    data = DataSettings(file=str(write("a.csv", "id,x\nbob,1\nann,2\n")), header=True)
    assert load_samples({"n": dim}, data).lengths["n"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('id, text\na1, one\na2, "t, o"\n', [3, 4]),
        ('id, text\na1, one\na2,"t, o"\n', [3, 4]),
        ("id | text | x\na1 | one | 1\na2 | four | 2\n", [3, 4]),
        ("id,text\na1, one\na2, four\n", [4, 5]),
    ],
)
def test_a_space_after_each_delimiter_is_not_part_of_the_text(content, expected, read, write):
    assert characters(read, write("a.csv", content), "text") == expected


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(
    "content",
    [
        '"id" "duration" "n"\n"1" "a b" 5.5 1\n"2" "c" 12 2\n',
        '"duration","n"\n"first",5.5,1\n"second",12,2\n',
        '"duration";"n"\n"1";5,5;1\n"2";12;2\n',
        "duration\tn\n1\t5.5\t1\n2\t12\t2\n",
        "id,duration,\n1,a,5.5,\n2,b,12,\n",
        '"duration"\n"1" 5.5\n"2" 12\n',
        '"","duration"\n"1",5.5\n"2",12\n',
    ],
)
def test_rs_tables_with_row_names(content, saved, read, write):
    assert read(write("a.txt", SAVED[saved](content)), scale=10).lengths["n"].tolist() == [55, 120]


def test_decimal_commas_are_not_taken_for_row_names(read, write):
    assert read(write("a.csv", "duration\n5,5\n12,25\n"), scale=100).lengths["n"].tolist() == [550, 1225]
    with pytest.raises(InputError, match="too wide"):
        read(write("b.csv", "id,duration\n1,5,5\n2,12,25\n"))


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text('ab ,;".1', min_size=1, max_size=8).map("{}x".format), min_size=1, max_size=6), st.booleans())
def test_no_row_of_an_unquoted_list_is_ever_lost(tmp_path_factory, texts, closed):
    path = tmp_path_factory.getbasetemp() / "filelist.txt"
    path.write_text("".join(f"{row}.wav|{text}" + '"' * closed + "\n" for row, text in enumerate(texts)))
    dim = DimSettings(column="1", measure="characters")
    try:
        assert len(load_samples({"n": dim}, DataSettings(file=str(path)))) == len(texts)
    except InputError as refusal:
        assert "data." in refusal.remedy
