"""bitsandbytes called directly: frozen int8 layers between two that 8-bit AdamW trains."""

import bitsandbytes as bnb
import torch
from torch import nn

frozen = [bnb.nn.Linear8bitLt(2048, 2048, bias=False, has_fp16_weights=False, threshold=6.0) for _ in range(3)]
model = nn.Sequential(nn.Linear(2048, 2048), *frozen, nn.Linear(2048, 2048)).half().to("cuda")
optimizer = bnb.optim.AdamW8bit([weight for weight in model.parameters() if weight.requires_grad])
for _ in range(3):
    model(torch.ones(4, 2048, 2048, dtype=torch.float16, device="cuda")).float().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
