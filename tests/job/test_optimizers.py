"""Optimizers that come from a factory, and the gradient scaler over sharded weights."""

from checking import checked

CODE = """
import torch

def net():
    return torch.nn.Sequential(torch.nn.Linear(1024, 1024, bias=False), torch.nn.Linear(1024, 1024, bias=False))

def loss(output):
    return output.float().mean()

def two(model):
    return [torch.optim.AdamW(model[0].parameters()), torch.optim.SGD(model[1].parameters(), momentum=0.9)]

class Rebinding(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data = weight.data - weight.grad
"""
WEIGHT = 4 * 1024 * 1024


def job(folder, optimizer=None, **keys):
    file = folder / "net.py"
    file.write_text(CODE)
    config = {"model": {"factory": f"{file}:net"}, "inputs": {"input": {"shape": ["batch", 1024]}}, "gpu": "t4"}
    config |= {"optimizer": {"factory": f"{file}:{optimizer}"}} if optimizer else {}
    return checked({**config, "loss": f"{file}:loss", "batch_size": 8192, **keys})


def test_each_of_several_optimizers_keeps_its_state(tmp_path):
    assert job(tmp_path, "two").breakdown["optimizer"] == 3 * WEIGHT


def test_a_weight_that_gets_a_new_tensor_is_still_a_weight(tmp_path):
    assert job(tmp_path, "Rebinding").breakdown["parameters"] == 2 * WEIGHT


def test_the_optimizer_steps_under_fsdp_with_a_scaler(tmp_path):
    result = job(tmp_path, training={"precision": "fp16-mixed"}, distributed={"strategy": "fsdp", "world_size": 2})
    assert result.breakdown["optimizer"] >= 2 * WEIGHT
