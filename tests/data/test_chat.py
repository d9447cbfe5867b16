"""Chat turns, preference pairs, and columns that are added up."""

import csv
import io
import json

import pytest

from oomcheck.errors import InputError

TEMPLATE = (
    "{% if tools %}{% for tool in tools %}tool {{ tool.name }} {% endfor %}{% endif %}"
    "{% for turn in messages %}"
    "{% if turn.role not in ['system', 'user', 'assistant'] %}{{ raise_exception('no such role') }}{% endif %}"
    "open {{ turn.role }} {{ turn.content }} close {% endfor %}"
)


def pears(count):
    return " ".join(["pear"] * count)


def turn(role, count):
    return {"role": role, "content": pears(count)}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def lengths(samples):
    return samples.lengths["n"].tolist()


CHATS = [[turn("user", 2), turn("assistant", 5)], [turn("system", 1), turn("user", 30), turn("assistant", 9)]]
SHARE_GPT = [
    [{"from": {"user": "human", "assistant": "gpt"}.get(t["role"], t["role"]), "value": t["content"]} for t in chat]
    for chat in CHATS
]
IN_PARTS = [[{**t, "content": [{"type": "text", "text": t["content"]}]} for t in chat] for chat in CHATS]
AS_COLUMNS = [{key: [t[key] for t in chat] for key in chat[0]} for chat in SHARE_GPT]
FORMS = {"openai": CHATS, "sharegpt": SHARE_GPT, "parts": IN_PARTS, "record of lists": AS_COLUMNS}


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """Folders of a tokenizer that gives a token a word and one at the start: with the template, and without."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    words = Tokenizer(models.WordLevel({"[UNK]": 0, "[BOS]": 1, "pear": 2}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(single="[BOS] $A", special_tokens=[("[BOS]", 1)])
    folders = [tmp_path_factory.mktemp("tokenizer") for _ in range(2)]
    for folder, template in zip(folders, ("[BOS] " + TEMPLATE, None), strict=True):
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    return [str(folder) for folder in folders]


@pytest.mark.parametrize("form", FORMS)
def test_turns_in_words(form, read, write):
    samples = read(write("a.jsonl", lines(*({"chat": chat} for chat in FORMS[form]))), "chat", measure="words")
    assert (lengths(samples), samples.doubts) == ([7, 40], ())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ending", ["", "/tokenizer.json"])
def test_turns_through_the_template(form, ending, read, write, tokenizers):
    path = write("a.json", json.dumps([{"chat": chat} for chat in FORMS[form]], indent=1))
    assert lengths(read(path, "chat", tokenizer=tokenizers[0] + ending)) == [1 + 2 * 3 + 7, 1 + 3 * 3 + 40]


def test_turns_without_a_template(read, write, tokenizers):
    samples = read(write("a.jsonl", lines(*({"chat": chat} for chat in CHATS))), "chat", tokenizer=tokenizers[1])
    assert lengths(samples) == [1 + 7, 1 + 40]
    assert "no chat template" in samples.assumptions[0]


@pytest.mark.parametrize("printed", [json.dumps, repr])
def test_turns_in_the_cell_of_a_table(printed, read, write):
    csv.writer(text := io.StringIO()).writerows([("id", "chat"), *enumerate(map(printed, CHATS))])
    assert lengths(read(write("a.csv", text.getvalue()), "chat", measure="words")) == [7, 40]


def test_turns_in_parquet(read, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"chat": CHATS, "words": [["a"], ["b", "c"]]}), path := tmp_path / "a.parquet")
    assert lengths(read(path, "chat", measure="words")) == [7, 40]
    assert "lists of texts" in str(read(path, "words").doubts[0])
    with pytest.raises(InputError, match="chat turns"):
        read(path, "chat")


@pytest.mark.parametrize("count", [1, 2])
def test_an_indented_conversation_is_not_a_table_of_turns(count, read, write):
    path = write("a.json", "\n".join(json.dumps({"chat": chat}, indent=1) for chat in CHATS[:count]))
    assert lengths(read(path, "chat", measure="words")) == [7, 40][:count]


def test_turns_are_never_counted_in_silence(read, write):
    path = write("a.jsonl", lines(*({"chat": chat} for chat in CHATS)))
    with pytest.raises(InputError, match="Set `tokenizer`") as refusal:
        read(path, "chat")
    assert refusal.value.line == 1
    assert "not their tokens" in read(path, "chat", measure="items").assumptions[0]


@pytest.mark.parametrize("item", ["two words", {"box": 1}])
def test_the_items_of_a_list_of_texts_or_records_are_never_counted_in_silence(item, read, write):
    path = write("a.jsonl", lines({"x": []}, {"x": [item] * 30}))
    unasked, asked = read(path, "x"), read(path, "x", measure="items")
    assert lengths(unasked) == lengths(asked) == [1, 30]
    assert "`dims.n.measure: items`" in str(unasked.doubts[0])
    assert asked.doubts == ()
    assert "items were counted" in asked.assumptions[0]


def test_a_list_of_texts_is_added_up(read, write):
    assert lengths(read(write("a.jsonl", lines({"x": ["a b", "c"]}, {"x": ["d"]})), "x", measure="words")) == [3, 1]


def test_calls_of_tools_and_reasoning_count(read, write):
    call = {"role": "assistant", "content": None, "reasoning_content": "abc", "tool_calls": [{"name": "f"}]}
    samples = read(write("a.jsonl", lines({"chat": [call]})), "chat", measure="characters")
    assert lengths(samples) == [len("abc") + len('[{"name": "f"}]')]


def test_tools_beside_the_turns_are_a_doubt_until_they_are_counted(read, write, tokenizers):
    path = write("a.jsonl", lines({"chat": CHATS[0], "tools": [{"name": "f"}]}, {"chat": CHATS[0]}))
    assert "`tools`" in str(read(path, "chat", tokenizer=tokenizers[0]).doubts[0])
    counted = read(path, ["chat", "tools"], tokenizer=tokenizers[0])
    assert (lengths(counted), counted.doubts) == ([16, 14], ())


def test_images_in_turns_are_a_doubt_until_something_is_added(read, write):
    parts = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "what is this"}]
    path = write("a.jsonl", lines({"chat": [{"role": "user", "content": parts}]}))
    assert "images" in str(read(path, "chat", measure="words").doubts[0])
    added = read(path, "chat", measure="words", add=576)
    assert (lengths(added), added.doubts) == ([579], ())


@pytest.mark.parametrize(
    ("chat", "message"),
    [([turn("tool", 1)], "no such role"), ([turn("user", 1), {"said": "x"}], "not a chat turn"), (None, "missing")],
)
def test_a_bad_conversation_names_its_line(chat, message, read, write, tokenizers):
    with pytest.raises(InputError, match=message) as refusal:
        read(write("a.jsonl", lines({"chat": CHATS[0]}, {"chat": chat})), "chat", tokenizer=tokenizers[0])
    assert refusal.value.line == 2


def test_a_pair_is_its_prompt_and_its_longer_answer(read, write):
    rows = [{"prompt": pears(2), "chosen": pears(a), "rejected": pears(b)} for a, b in ((9, 1), (3, 20))]
    path, pair = write("a.jsonl", lines(*rows)), ["chosen", "rejected"]
    assert lengths(read(path, "prompt", longest_of=pair, measure="words")) == [11, 22]
    assert lengths(read(path, None, longest_of=pair, measure="words")) == [9, 20]


def test_a_pair_of_turns_goes_through_the_template_with_its_prompt(read, write, tokenizers):
    row = {"prompt": [turn("user", 2)], "chosen": [turn("assistant", 4)], "rejected": turn("assistant", 8)}
    samples = read(write("a.jsonl", lines(row)), "prompt", longest_of=["chosen", "rejected"], tokenizer=tokenizers[0])
    assert lengths(samples) == [1 + 2 * 3 + 10]


def test_columns_of_text_are_added_and_one_may_be_left_out(read, write):
    rows = [{"instruction": "a b", "output": "c"}] * 300 + [{"instruction": "a", "input": "b c d", "output": 42}]
    path = write("a.json", json.dumps(rows))
    samples = read(path, ["instruction", "input", "output"], measure="words")
    assert lengths(samples) == [3] * 300 + [5]
    assert "`input` is missing from some rows" in samples.assumptions[0]
    with pytest.raises(InputError, match="no column `inptu`"):
        read(path, ["instruction", "inptu"], measure="words")


def test_columns_of_numbers_are_added(read, write):
    path = write("a.csv", "a,b,c\n10,20,5\n1,2,70\n")
    assert lengths(read(path, ["a", "b"])) == [30, 3]
    assert lengths(read(path, "a", longest_of=["b", "c"])) == [30, 71]


def test_a_column_of_images_beside_the_turns_is_a_doubt(read, write):
    row = {"image": "a.jpg", "conversations": [{"from": "human", "value": "<image> what is this"}]}
    assert "images" in str(read(write("a.jsonl", lines(row)), "conversations", measure="words").doubts[0])
