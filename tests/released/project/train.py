import torch

model = torch.nn.Sequential(torch.nn.Linear(256, 4096), torch.nn.ReLU(), torch.nn.Linear(4096, 10)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for batch in torch.utils.data.DataLoader(torch.zeros(4096, 256), 512):
    model(batch.cuda()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
