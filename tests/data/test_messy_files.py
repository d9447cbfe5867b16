"""Files as people save them give the same lengths as clean ones, and bad rows are errors with their line."""

import gzip

import pytest

from oomcheck.errors import InputError

CLEAN = "id,duration,text\na,5.855,one\nb,1234.5,two\nc,3,three\n"
MESSY = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "cp1252": CLEAN.replace("one", "café").encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "german thousands": "id;duration\na;5,855\nb;1.234,5\nc;3\n",
    "french thousands": "id;duration\na;5,855\nb;1\u202f234,5\nc;3\n",
    "english thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "quoted decimal commas": 'id,duration\na,"5,855"\nb,"1234,5"\nc,3\n',
    "one column with decimal commas": "Duration\n5,855\n1234,5\n3\n",
    "header style": CLEAN.replace("id,duration", " ID , Duration (s) "),
    "title": "Duration\nMade on 2024-01-02, by hand\n\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "quoted": '"id","duration"\n"a","5.855"\n"b","1234.5"\n"c","3"\n',
    "cell over two lines": CLEAN.replace("two", '"t, w\n\no ""x"""'),
    "quote inside text": CLEAN.replace("one", '"one" she said').replace("two", '2" wide'),
    "joined files": CLEAN.replace("\nc,", "\n\ufeffid,duration,text\nc,"),
    "aligned": "id  duration\na      5.855\nb     1234.5\nc          3\n",
    "pasted from markdown": f"```csv\n{CLEAN}```\n",
    "tsv with a cell over two lines": CLEAN.replace(",", "\t").replace("two", '"t\nwo"'),
    "tsv with quotes that never close": CLEAN.replace(",", "\t").replace("one", '"one').replace("three", 'three"'),
    "comment": CLEAN + "# end of export\n",
}
BAD = {
    "negative": ("a.csv", "id,duration\na,1\nb,-2\n", 3),
    "nan": ("a.csv", "id,duration\na,1\n\nb,NaN\n", 4),
    "infinite": ("a.csv", "id,duration\na,1e999\n", 2),
    "text": ("a.csv", "id,duration\na,1\nb,long\n", 3),
    "empty": ("a.csv", "id,duration\na,1\nb,\nc,2\n", 3),
    "cut short": ("a.csv", "id,duration,text\na,1,x\nb,1", 3),
    "unquoted decimal comma": ("a.csv", "id,duration\na,1\nb,1,5\nc,2\n", 3),
    "ambiguous comma": ("a.csv", 'id,duration\na,"1,234"\n', 2),
    "stray quotes": ("a.csv", 'id,duration,text\na,1,"x\nb,99,y\nc,2,z"\n', 2),
    "row above the header": ("a.csv", "z,99\nid,duration\na,1\n", 1),
    "total": ("a.csv", "id,duration\na,1\nb,2\nTotal,3\n", 4),
    "fairseq total": ("train.tsv", "/root\na.wav\t1\nb.wav\t2\nTotal\t3\n", 4),
    "lines": ("a.txt", "1\n2\nthree\n4\n", 3),
    "kaldi": ("utt2dur", "a 1\nb\nc 2\n", 2),
    "backwards segment": ("segments", "a r 0 1\nb r 5 2\n", 2),
    "jsonl cut short": ("a.jsonl", '{"duration": 1}\n{"duration": 2', 2),
    "jsonl without the key": ("a.jsonl", '{"duration": 1}\n{"text": "x"}\n', 2),
    "jsonl null": ("a.jsonl", '{"duration": 1}\n{"duration": null}\n', 2),
    "jsonl true": ("a.jsonl", '{"duration": 1}\n{"duration": true}\n', 2),
    "two records on a line": ("a.jsonl", '{"duration": 1}\n{"duration": 1}{"duration": 9}\n', 2),
    "json nan": ("a.json", '[\n{"duration": 1},\n{"duration": NaN}\n]', 3),
    "json cut short": ("a.json", '[\n{"duration": 1},\n{"duration": 2}', 3),
    "far down": ("a.csv", "id,duration\n" + "a,1\n" * 3000 + "b,?\n", 3002),
}


@pytest.mark.parametrize("style", MESSY)
def test_messy_file(style, read, write):
    assert read(write("a.csv", MESSY[style]), scale=1000).lengths["n"].tolist() == [5855, 1234500, 3000]


@pytest.mark.parametrize("content", ["id;length\na;987\nb;1.234\n", 'id,length\na,987\nb,"1,234"\n'])
def test_thousands_beside_whole_numbers(content, read, write):
    assert read(write("a.csv", content), "length").lengths["n"].tolist() == [987, 1234]


def test_a_count_with_points_between_thousands_is_doubted(read, write):
    (doubt,) = read(write("a.csv", "id;num_samples\na;93.680\nb;470.400\n"), "num_samples", scale=0.5).doubts
    assert "separate thousands" in str(doubt)


def test_a_column_of_text_with_nothing_in_it_is_refused(read, write):
    with pytest.raises(InputError, match="in every row"):
        read(write("a.csv", "id,text,duration\na,,1\nb,,2\n"), "text", measure="words")


@pytest.mark.parametrize(
    "content",
    [
        '// by hand\n{"duration": 4},\n# next\n{"Duration": "9"},\n',
        '// by hand\n[{"duration": 4}, // a\n{"duration": 9},]',
    ],
)
def test_json_typed_by_hand(content, read, write):
    assert read(write("a.json", content)).lengths["n"].tolist() == [4, 9]


@pytest.mark.parametrize("fault", BAD)
def test_bad_row(fault, read, write):
    name, content, line = BAD[fault]
    path = write(name, content)
    with pytest.raises(InputError) as caught:
        read(path, data={"sample_rate": 1})
    assert (caught.value.file, caught.value.line) == (str(path), line)
    assert caught.value.remedy


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no samples"),
        ("id,duration\n", "no samples"),
        ("id,duration\na,0\nb,0\n", "in every row"),
        ("id,duraton\na,1\n", "Did you mean `duraton`"),
        ("duration,duration\n1,2\n", "two columns"),
        (b"PK\x03\x04rest", "Excel"),
        (bytes(range(256)), "not text"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cut short"),
    ],
)
def test_bad_file(content, message, read, write):
    with pytest.raises(InputError, match=message):
        read(write("a.csv", content))
