"""A factory as it would stand in a training script. Under oomcheck it downloads and loads nothing."""

from typing import Any

import torch
from torchvision import models


def fine_tuned_resnet(classes: int, resume: str, compile: bool = True) -> Any:
    model = models.resnet18(weights=models.ResNet18_Weights.DEFAULT)
    model.fc = torch.nn.Linear(model.fc.in_features, classes)
    model.load_state_dict(torch.load(resume, map_location="cpu")["model"])
    return torch.compile(model.cuda(), disable=not compile)
