"""One epoch in a loop of its own."""

import fine_tuning
import torch

model = fine_tuning.model().cuda()
optimizer = torch.optim.AdamW(model.parameters())
for step, batch in enumerate(fine_tuning.loader(), 1):
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(**{name: tensor.cuda() for name, tensor in batch.items()}).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == fine_tuning.OPTIONS.steps:
        break
print(step)
