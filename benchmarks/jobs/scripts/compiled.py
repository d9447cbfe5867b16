"""GPT-2's twelve layers under `torch.compile`, with one shape."""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--one-step", action="store_true")
options = parser.parse_args()

model = torch.compile(GPT2LMHeadModel(GPT2Config(use_cache=False)).cuda())
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for tokens in torch.utils.data.DataLoader(torch.ones(1024, 512, dtype=torch.int64), options.batch_size, drop_last=True):
    tokens = tokens.cuda()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if options.one_step:
        break
