"""What the three scripts share: GPT-2's architecture, synthetic token lists, and when to stop."""

import argparse
import random
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel

STARTED = time.monotonic()

_parser = argparse.ArgumentParser()
_parser.add_argument("--samples", type=int, default=4000)
_parser.add_argument("--steps", type=int, default=-1, help="stop after so many; the default is one epoch")
_parser.add_argument("--seconds", type=float, help="for trainer.py: stop after so long")
_parser.add_argument("--batch-size", type=int, default=8)
OPTIONS = _parser.parse_args()
BATCH_SIZE = OPTIONS.batch_size


def model() -> GPT2LMHeadModel:
    return GPT2LMHeadModel(GPT2Config(use_cache=False))


def samples() -> list[dict[str, list[int]]]:
    draws = random.Random(0)
    return [{"input_ids": [7] * min(int(draws.lognormvariate(4, 0.6)) + 8, 512)} for _ in range(OPTIONS.samples)]


def collate(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def loader() -> torch.utils.data.DataLoader:
    return torch.utils.data.DataLoader(samples(), BATCH_SIZE, shuffle=True, collate_fn=collate)
