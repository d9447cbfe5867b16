"""ResNet-50 in a plain loop, on batches of one shape."""

import argparse

import torch
import torchvision

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, required=True)
model = torchvision.models.resnet50().cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
for _ in range(parser.parse_args().steps):
    pictures, labels = torch.zeros(32, 3, 224, 224, device="cuda"), torch.zeros(32, dtype=torch.long, device="cuda")
    torch.nn.functional.cross_entropy(model(pictures), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
print("done")
