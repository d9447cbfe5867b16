"""A transformer of any depth in a plain loop, with lengths that vary."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--layers", type=int, default=12)
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--counts-steps", action="store_true", help="Change the model in each step, so that it is traced.")
options = parser.parse_args()

config = LlamaConfig(hidden_size=256, intermediate_size=1024, num_hidden_layers=options.layers, num_attention_heads=4)
with torch.device("cuda"):
    model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(options.steps):
    model.step = step * options.counts_steps
    tokens = torch.ones(8, 128 + step % 5 * 8, dtype=torch.int64, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print("done")
