"""The same synthetic lengths in every format."""

import bz2
import gzip
import json
import lzma
import sys
import wave

import numpy as np
import pytest

from oomcheck.config.settings import DataSettings, DimSettings
from oomcheck.data import load_samples, make_batches, worst_possible
from oomcheck.errors import InputError

RATE = 800
FRAMES = [585, 1230, 75, 300, 3265, 1712, 41]
ROWS = [(f"u{index}", frames / 100, frames * RATE // 100) for index, frames in enumerate(FRAMES)]


def lines(template, header=""):
    return header + "".join(
        template.format(id=i, s=s, n=n, ms=round(s * 1000), f=round(s * 100), end=s + 2.5) + "\n" for i, s, n in ROWS
    )


def jsonl(make):
    return "".join(json.dumps(make(name, seconds)) + "\n" for name, seconds, _ in ROWS)


def cut(name, seconds):
    return {"id": name, "duration": seconds, "supervisions": [], "recording": {"duration": 99}, "type": "MonoCut"}


def mixed_cut(name, seconds):
    tracks = [
        {"cut": cut("a", 0.1)},
        {"cut": cut("b", seconds - 0.25), "offset": 0.25},
        {"cut": cut("c", 99), "mute": True},
    ]
    return {"id": name, "tracks": tracks, "type": "MixedCut"}


CSV = lines("{id},{s}", "id,duration\n")
SECONDS = [seconds for _, seconds, _ in ROWS]
TEXT_FILES = {
    "plain.csv": CSV,
    "plain.tsv": CSV.replace(",", "\t"),
    "no_suffix": CSV,
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "packed.csv.bz2": bz2.compress(CSV.encode()),
    "packed.csv.xz": lzma.compress(CSV.encode()),
    "speechbrain.csv": lines("{id}, {s}, $root/{id}.wav", "ID, duration, wav\n"),
    "s3prl.csv": lines("0,{id}.flac,{n},A B", ",file_path,length,label\n"),
    "clip_durations.tsv": lines("{id}.mp3\t{ms}", "clip\tduration[ms]\n"),
    "lengths.txt": lines("{s}"),
    "utt2dur": lines("{id} {s} "),
    "utt2num_frames": lines("{id} {f}"),
    "segments": lines("{id} rec 2.5 {end}"),
    "durations.list": lines("{id} {s}"),
    "fairseq.tsv": lines("a b/{id}.flac\t{n}", "/corpus/train\n"),
    "fairseq_quoted.tsv": lines('"{id}.flac";"{n:,}.0"', 'Training set\n"/corpus/train"\n'),
    "speech_shape": lines("{id} {n}"),
    "nemo.json": jsonl(lambda name, seconds: {"audio_filepath": f"{name}.wav", "duration": seconds, "offset": 3}),
    "cuts.jsonl.gz": gzip.compress(jsonl(cut).encode()),
    "mixed.jsonl": jsonl(mixed_cut),
    "old_cuts.json": json.dumps([cut(name, seconds) for name, seconds, _ in ROWS], indent=1),
    "speechbrain.json": json.dumps({name: {"wav": "x", "length": str(seconds)} for name, seconds, _ in ROWS}),
    "keyed.json": json.dumps({name: {"duration": seconds} for name, seconds, _ in ROWS}, indent=2),
    "mapping.json": json.dumps({name: seconds for name, seconds, _ in ROWS}),
    "list.json": json.dumps(SECONDS),
    "columns.json": json.dumps({"id": [name for name, _, _ in ROWS], "duration": SECONDS}),
    "pandas.json": json.dumps({"duration": dict(enumerate(SECONDS))}),
    "wrapped.json": json.dumps({"version": 1, "data": [{"duration": seconds} for seconds in SECONDS], "by": "x"}),
    "named.json": json.dumps({"train": [{"duration": seconds} for seconds in SECONDS]}),
}


def assert_same_worst_batch(samples):
    assert samples.lengths["n"].tolist() == FRAMES
    data = DataSettings(sampler="sorted")
    assert make_batches(samples, data, 4).shapes["n"].tolist() == [585, 3265]
    worst = worst_possible(samples, DataSettings(), 3).shapes
    assert (worst["n"].tolist(), worst["n.total"].tolist()) == ([3265], [3265 + 1712 + 1230])


def write_wav(path, count):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((2, 2, RATE, 0, "NONE", ""))
        file.writeframes(bytes(4 * count))


@pytest.fixture
def recordings(tmp_path):
    for name, _, count in ROWS:
        write_wav(tmp_path / "audio" / "speaker" / f"{name}.wav", count)
    return tmp_path / "audio"


@pytest.fixture
def table():
    pa = pytest.importorskip("pyarrow")
    return pa.table({
        "id": [name for name, _, _ in ROWS],
        "duration": pa.array(SECONDS, pa.float32()),
        "input_ids": [[1] * frames for frames in FRAMES],
        "meta": [{"frames": frames, "note": "x"} for frames in FRAMES],
    })  # fmt: skip


@pytest.mark.parametrize("name", TEXT_FILES)
def test_text_formats(name, read, write):
    assert_same_worst_batch(read(write(name, TEXT_FILES[name]), scale=100, data={"sample_rate": RATE}))


@pytest.mark.parametrize("name", ["plain.csv", "utt2dur", "segments", "cuts.jsonl.gz", "keyed.json", "columns.json"])
def test_ids(name, read, write):
    assert read(write(name, TEXT_FILES[name])).id_of(4) == "u4"


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_npy(dtype, read, tmp_path):
    np.save(tmp_path / "a.npy", np.array(SECONDS, dtype))
    samples = read(tmp_path / "a.npy", scale=100)
    assert_same_worst_batch(samples)
    assert samples.id_of(4) == "row 5"


def test_npy_never_unpickles(read, tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}, 2], object))
    with pytest.raises(InputError, match="never loaded"):
        read(tmp_path / "a.npy")


@pytest.mark.parametrize("soundfile", [True, False])
def test_audio_folder(soundfile, read, recordings, monkeypatch):
    if not soundfile:
        monkeypatch.setitem(sys.modules, "soundfile", None)
    (recordings / "._u0.wav").write_text("left by macOS")
    assert_same_worst_batch(read(recordings, scale=100))
    (recordings / "broken.m4a").write_text("not audio")
    with pytest.raises(InputError, match=r"broken\.m4a"):
        read(recordings)


def test_deepspeech_manifests(read, write, recordings):
    listed = [{"wav_path": f"speaker/{name}.wav", "transcript_path": "t.txt"} for name, _, _ in ROWS]
    write("audio/t.txt", "ONE TWO\n")
    as_json = write("train.json", json.dumps({"root_path": str(recordings), "samples": listed}))
    as_csv = write("train.csv", lines("audio/speaker/{id}.wav,audio/t.txt"))
    for path in (as_json, as_csv):
        assert_same_worst_batch(read(path, scale=100))
        assert set(read(path, "text", measure="characters").lengths["n"]) == {7}
    (recordings / "speaker" / "u2.wav").unlink()
    with pytest.raises(InputError, match=r"train\.csv:3: there is no file"):
        read(as_csv)


def test_common_voice_split_is_joined_to_its_durations(read, write):
    write("clip_durations.tsv", TEXT_FILES["clip_durations.tsv"] + "other.mp3\t160170\n")
    split = write("train.tsv", lines('c\t{id}.mp3\t"Hello, he said\t2', "client_id\tpath\tsentence\tup_votes\n"))
    assert_same_worst_batch(read(split, scale=100))


def test_kaldi_folder_and_open_segments(read, write):
    write("train/reco2dur", "rec 30\n")
    folder = write("train/segments", "a rec 0 2\nb rec 10 -1\n").parent
    assert read(folder).lengths["n"].tolist() == [2, 20]
    (folder / "reco2dur").unlink()
    with pytest.raises(InputError, match="segments:2"):
        read(folder)


def test_espnet_takes_the_first_number(read, write):
    assert read(write("text_shape.bpe", "a 12,5000\nb 7,5000\n"), "length").lengths["n"].tolist() == [12, 7]
    document = json.dumps({"utts": {"a": {"input": [{"shape": [41, 83]}]}, "b": {"input": [{"shape": [9, 83]}]}}})
    assert read(write("data.json", document), "input.0.shape.0").lengths["n"].tolist() == [41, 9]


def test_sample_counts_need_a_rate_to_give_duration(read, write):
    with pytest.raises(InputError, match=r"data\.sample_rate"):
        read(write("train.tsv", TEXT_FILES["fairseq.tsv"]))


@pytest.mark.parametrize(("column", "scale"), [("duration", 100), ("input_ids", 1), ("meta.frames", 1)])
def test_parquet(column, scale, read, table, tmp_path):
    from pyarrow import parquet

    parquet.write_table(table[:3], tmp_path / "train-00000-of-00002.parquet")
    parquet.write_table(table[3:], tmp_path / "train-00001-of-00002.parquet")
    samples = read(tmp_path, column, scale=scale)
    assert_same_worst_batch(samples)
    assert samples.id_of(4) == "u4"


def test_parquet_reads_one_column_only(read, table, tmp_path):
    from pyarrow import parquet

    path = tmp_path / "a.parquet"
    parquet.write_table(table, path)
    other = parquet.read_metadata(path).row_group(0).column(2)
    with path.open("r+b") as file:
        file.seek(other.dictionary_page_offset or other.data_page_offset)
        file.write(b"\xff" * other.total_compressed_size)
    assert_same_worst_batch(read(path, scale=100))
    with pytest.raises(InputError, match="cannot read"):
        read(path, "input_ids")


def test_saved_dataset(read, write, table, tmp_path):
    from pyarrow import ipc

    shard = "data-00000-of-00001.arrow"
    write("dataset_dict.json", "{}")
    write("train/state.json", json.dumps({"_data_files": [{"filename": shard}]}))
    with ipc.new_stream(str(tmp_path / "train" / shard), table.schema) as stream:
        stream.write_table(table)
    assert_same_worst_batch(read(tmp_path, "input_ids"))
    write("test/state.json", "{}")
    with pytest.raises(InputError, match="test, train"):
        read(tmp_path, "input_ids")


def test_globs_ranges_and_lists_keep_their_order(read, write, tmp_path):
    for number in range(8, 12):
        write(f"part{number}.txt", f"{number}\n")
    for files in (
        tmp_path / "part*.txt",
        tmp_path / "part{8..11}.txt",
        [tmp_path / "part?.txt", tmp_path / "part1?.txt"],
    ):
        assert read(files).lengths["n"].tolist() == [8, 9, 10, 11]


def test_format_overrides_the_name(read, write):
    assert read(write("a.csv", "a 12,80\n"), "length", data={"format": "espnet"}).lengths["n"].tolist() == [12]


def test_a_dim_from_another_file_is_matched_by_id(write):
    speech, text = write("speech_shape", "a 100\nb 200\n"), write("text_shape", "b 7,50\nc 1,50\na 9,50\n")
    dims = {"frames": DimSettings(column="length"), "tokens": DimSettings(column="length", file=str(text))}
    assert load_samples(dims, DataSettings(file=str(speech))).lengths["tokens"].tolist() == [9, 7]
    write("text_shape", "a 9,50\n")
    with pytest.raises(InputError, match="no row for the sample 'b'"):
        load_samples(dims, DataSettings(file=str(speech)))


@pytest.mark.parametrize("name", ["plain.csv", "lengths.txt", "utt2dur", "nemo.json", "keyed.json", "fairseq.tsv"])
def test_a_file_gives_the_count_when_no_dim_varies(name, write):
    assert len(load_samples({"n": 5}, DataSettings(file=str(write(name, TEXT_FILES[name]))))) == len(ROWS)


def test_tokens_that_were_saved_as_a_batch_of_one_are_counted(read, write, tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    rows = [{"input_ids": [[7] * count]} for count in (5, 512)]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    for path in (tmp_path / "a.parquet", write("a.jsonl", "\n".join(map(json.dumps, rows)))):
        assert read(path, "input_ids").lengths["n"].tolist() == [5, 512]
