import json

import numpy as np
import pytest

from oomcheck.config.settings import DataSettings, DimSettings
from oomcheck.data import load_samples, make_batches
from oomcheck.errors import InputError


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({"scale": 100}, [7, 110, 251, 1]),
        ({"scale": 100, "add": 2}, [9, 112, 253, 2]),
        ({"scale": 100, "add": 2, "truncate_to": 111}, [9, 111, 111, 2]),
        ({"scale": 100, "add": 2, "drop_above": 111}, [9, 2]),
        ({"scale": 100, "stretch": 1.5, "drop_above": 110}, [11, 165, 1]),
    ],
)
def test_options(options, lengths, samples_of):
    assert samples_of(options, n=[0.07, 1.1, 2.501, 0]).lengths["n"].tolist() == lengths


def test_dropped_samples_are_counted_and_the_others_keep_their_ids(samples_of):
    samples = samples_of({"drop_above": 5}, n=[9, 3, 9, 4])
    assert [samples.id_of(0), samples.id_of(1)] == ["row 2", "row 4"]
    assert "2 of 4 samples are dropped" in samples.assumptions[0]
    with pytest.raises(InputError, match=r"dims\.n\.drop_above"):
        samples_of({"drop_above": 2}, n=[9, 3])


def test_multiple_of_pads_the_batch_and_not_the_samples(samples_of):
    shapes = make_batches(
        samples_of({"multiple_of": 8}, n=[9, 9, 16, 16]), DataSettings(sampler="sequential"), 2
    ).shapes
    assert {name: column.tolist() for name, column in shapes.items()} == {
        "batch": [2, 2], "n": [16, 16], "n.total": [18, 32], "n.padded": [1, 0],
    }  # fmt: skip


def test_a_length_beyond_any_tensor_is_refused(samples_of):
    with pytest.raises(InputError, match="row 2"):
        samples_of({"scale": 1e300}, n=[0, 1e300])


@pytest.mark.parametrize(
    ("column", "measure", "length"),
    [("text", "characters", 13), ("text", "words", 3), ("ids", None, 4), ("ids", "items", 4)],
)
def test_measures(column, measure, length, read, write):
    as_json = write("a.jsonl", json.dumps({"text": "één two three", "ids": [5, 6, 7, 8]}))
    as_csv = write("a.csv", 'text,ids\néén two three,"[5, 6, 7, 8]"\n')
    for path in (as_json, as_csv):
        assert read(path, column, measure=measure).lengths["n"].tolist() == [length]


def test_text_without_a_measure_says_what_to_set(read, write):
    with pytest.raises(InputError, match="set `measure`"):
        read(write("a.csv", "id,text\na,some words\n"), "text")


def test_tokens_count_special_ones_and_ignore_the_tokenizers_own_limit(read, write, tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "<s>": 1, "a": 2}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.enable_truncation(3)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    path = write("a.txt", "a, b c\na\n")
    assert read(path, "text", tokenizer=str(tmp_path / "tokenizer.json")).lengths["n"].tolist() == [5, 2]
    pytest.importorskip("transformers")
    write("tokenizer_config.json", json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    assert read(path, "text", tokenizer=str(tmp_path)).lengths["n"].tolist() == [5, 2]


def test_lengths_from_three_figures():
    samples = load_samples({"n": DimSettings(min=2, median=12, max=35, scale=100)}, DataSettings(count=1001))
    lengths = samples.lengths["n"]
    assert (len(samples), lengths.min(), np.median(lengths), lengths.max()) == (1001, 200, 1200, 3500)
    assert "made up" in samples.assumptions[0]


@pytest.mark.parametrize(
    ("column", "values", "scale", "doubt"),
    [
        ("duration", [5.8, 12.1], 100, None),
        ("duration", [5.8, 12.1], 16000, None),
        ("duration_ms", [5800, 12100], 0.1, None),
        ("num_samples", [93680, 77040], 1 / 160, None),
        ("length", [12, 512], 1, None),
        ("duration", [5.8, 12.1], 1, "looks like seconds"),
        ("duration", [5800, 12100], 100, "looks like milliseconds"),
        ("duration_ms", [5800, 12100], 100, "suits seconds"),
        ("duration", [5.8, 42.1], 0.1, "only"),
        ("num_samples", [93680, 77040], 100, "audio samples"),
        ("input_features", [80, 80], 1, "mel bins"),
    ],
)
def test_wrong_units(column, values, scale, doubt, samples_of):
    doubts = samples_of({"scale": scale}, **{column: values}).doubts
    assert [doubt in str(guess) for guess in doubts] == ([True] if doubt else [])
