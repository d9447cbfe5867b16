"""The model, tokenizer and synthetic data that the jobs train with."""

import json
import random
from pathlib import Path

import transformers
from PIL import Image
from tokenizers import ByteLevelBPETokenizer

SAMPLES = 256
_WORDS = ("the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "and", "runs", "home")
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_materials(folder: Path) -> None:
    draws = random.Random(0)

    def text(words: int) -> str:
        return " ".join(draws.choices(_WORDS, k=words))

    pairs = [(text(20), text(draws.randint(50, 900))) for _ in range(SAMPLES)]
    _write_model(folder / "model", [answer for _, answer in pairs])
    _write_texts(folder, pairs)
    _write_boxes(folder / "boxes", draws)


def _write_model(folder: Path, texts: list[str]) -> None:
    """A Qwen2 of six layers, with random weights."""
    folder.mkdir()
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, special_tokens=list(_SPECIAL), show_progress=False)
    trained.save_model(str(folder))
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(
        folder, eos_token=_SPECIAL[2], extra_special_tokens=_SPECIAL, chat_template=_TEMPLATE, model_max_length=4096
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        "qwen2", vocab_size=32_000, num_hidden_layers=6, tie_word_embeddings=True, dtype="bfloat16", **sizes
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def _write_texts(folder: Path, pairs: list[tuple[str, str]]) -> None:
    alpaca = [{"instruction": question, "input": "", "output": answer} for question, answer in pairs]
    turns = [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in pairs
    ]
    (folder / "chat").mkdir()
    for name, rows in (("alpaca.jsonl", alpaca), ("chat/train.jsonl", turns)):
        (folder / name).write_text("\n".join(map(json.dumps, rows)))


def _write_boxes(folder: Path, draws: random.Random) -> None:
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    for index in range(SAMPLES // 4):
        Image.new("RGB", (400, 300)).save(folder / "images" / f"{index}.jpg")
        boxes = (f"0 {draws.uniform(0.2, 0.8)} {draws.uniform(0.2, 0.8)} 0.2 0.2" for _ in range(draws.randint(1, 8)))
        (folder / "labels" / f"{index}.txt").write_text("\n".join(boxes))
