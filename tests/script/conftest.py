import textwrap

import pytest
from checking import answered

START = """\
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

model = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 1024)).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loader = DataLoader(TensorDataset(torch.zeros(3200, 64)), 32)


def train(x):
    loss = model(x.cuda()).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


"""


@pytest.fixture
def check_script(tmp_path):
    """Checks a script that starts with a small model, its optimizer, a loader of 100 batches, and `train(x)`."""

    def check(code, *, start=START, command="python train.py", search=False, remedies=False, **keys):
        (tmp_path / "train.py").write_text(start + textwrap.dedent(code))
        config = {"command": command, "folder": str(tmp_path), "gpu": "t4", **keys}
        return answered(config, search=search, remedies=remedies)

    return check
