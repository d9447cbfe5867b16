"""A language model that a `device_map` spreads over two cards. The second has the head, and so the logits."""

import torch
from transformers import AutoModelForCausalLM

places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
places |= {f"model.layers.{number}": number // 2 for number in range(4)}
model = AutoModelForCausalLM.from_pretrained("model", device_map=places, dtype=torch.bfloat16, use_cache=False).train()
optimizer = torch.optim.AdamW(model.parameters())
for tokens in torch.utils.data.DataLoader(torch.ones(16, 512, dtype=torch.int64), 4):
    model(tokens.cuda(), labels=tokens.cuda()).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
