"""A small language model whose length grows over the first half of the run, and which is validated now and then."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, required=True)
steps = parser.parse_args().steps
model = nn.Sequential(nn.Embedding(32000, 256), nn.GELU(), nn.Linear(256, 32000)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(steps):
    tokens = torch.zeros(8, min(128 + 128 * (14 * step // steps), 1024), dtype=torch.long, device="cuda")
    nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 2000 == 1999:
        with torch.no_grad():
            model(tokens.repeat(2, 1))
