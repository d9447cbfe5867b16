"""Seeded: any table in any dialect reads back, and any damage gives an answer or an InputError."""

import csv
import io
import json
import random

import pytest

from oomcheck.errors import InputError

WORDS = ["one", "a,b", 'say "hi"', "x;y", "tab\there", "two\nlines", "ü", "", "12", "# no comment"]
INTACT = {
    "a.csv": 'id,duration,text\na,5.5,"x, y"\nb,12,z\nc,3.25,w\n',
    "a.tsv": "clip\tduration[ms]\na.mp3\t5500\nb.mp3\t1200\n",
    "a.jsonl": '{"id": "a", "duration": 5.5}\n{"tracks": [{"offset": 1, "cut": {"duration": 2}}]}\n',
    "a.json": '{"root_path": "r", "samples": [{"duration": 5.5}, {"duration": "2"}], "n": 2}',
    "b.json": '{"a": {"duration": 5.5},\n "b": {"duration": 1}}',
    "a.txt": "5.5\n12\n3.25\n",
    "segments": "a r 0 5.5\nb r 1 3\n",
    "utt2dur": "a 5.5\nb 3\n",
    "speech_shape": "a 550\nb 300\n",
    "train.tsv": "/root\na.wav\t550\nb.wav\t300\n",
}


@pytest.mark.parametrize("seed", range(4))
def test_any_dialect_reads_back(seed, read, write):
    rng = random.Random(seed)
    for _ in range(25):
        hundredths = [rng.randint(1, 10 ** rng.randint(1, 6)) for _ in range(rng.randint(1, 30))]
        delimiter, columns = rng.choice(",;\t|"), rng.sample(["id", "duration", "text"], 3)
        mark, text = rng.choice(".,"), io.StringIO()
        quoting, ending = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), rng.choice(["\n", "\r\n"])
        writer = csv.DictWriter(text, columns, delimiter=delimiter, quoting=quoting, lineterminator=ending)
        writer.writeheader()
        for index, value in enumerate(hundredths):
            writer.writerow(
                {"id": f"u{index}", "duration": str(value / 100).replace(".", mark), "text": rng.choice(WORDS)}
            )
        content = rng.choice(["", "Training set\n\n"]) + text.getvalue()
        path = write("a.csv", content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
        assert read(path, scale=100).lengths["n"].tolist() == hundredths, content


@pytest.mark.parametrize("indent", [None, 0, 3])
def test_any_json_layout_reads_back(indent, read, write):
    rng = random.Random(indent or 1)
    for count in (1, 2, 70, 300):
        records = [
            {"text": rng.choice(WORDS), "duration": rng.randint(1, 999), "more": {"a": []}} for _ in range(count)
        ]
        keyed = {f"u{index}": record for index, record in enumerate(records)}
        for document in (records, keyed, {"utts": keyed}, {"name": "x", "samples": records}):
            lengths = read(write("a.json", json.dumps(document, indent=indent))).lengths["n"]
            assert lengths.tolist() == [record["duration"] for record in records]


@pytest.mark.parametrize("name", INTACT)
def test_damage_never_gives_a_traceback(name, read, write):
    rng, refused = random.Random(name), 0
    for _ in range(100):
        content = bytearray(INTACT[name].encode())
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(content) + 1)
            content[at : at + rng.choice([0, 1, 1, 5, 99])] = rng.choices(
                b'"\n\t ,;.-e09[]{}:#\xff\0', k=rng.randint(0, 2)
            )
        try:
            assert read(write(name, bytes(content)), data={"sample_rate": 100}).lengths["n"].min() >= 1
        except InputError as error:
            assert error.remedy
            refused += 1
    assert 0 < refused < 100
