"""A Llama of 7 billion weights under the Trainer and FSDP, for three epochs of synthetic samples."""

import argparse
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--set-up-only", action="store_true", help="End before training, with weights that take no memory.")
options = parser.parse_args()

with torch.device("meta" if options.set_up_only else "cpu"):
    model = LlamaForCausalLM(LlamaConfig(use_cache=False))
lengths = torch.randint(20, 513, (52_000,), generator=torch.Generator().manual_seed(0))
samples = [torch.ones(length, dtype=torch.int64) for length in lengths.tolist()]
if options.set_up_only:
    print("done")
    sys.exit()


def collate(batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    tokens = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
    return {"input_ids": tokens, "labels": tokens, "attention_mask": tokens != 0}


arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=8,
    bf16=True,
    fsdp="full_shard auto_wrap",
    save_strategy="no",
    report_to=[],
)
Trainer(model, arguments, train_dataset=samples, data_collator=collate).train()
