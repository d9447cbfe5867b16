"""Small models and functions, written as people write theirs."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

LLAMA = Path(__file__).resolve().parents[2] / "configs" / "hf" / "llama-1b"


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


class Net(nn.Module):
    def __init__(self, width=512, depth=4, returns="loss", reentrant=None):
        super().__init__()
        self.stem = nn.Linear(512, width, bias=False)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 8, bias=False)
        self.returns, self.reentrant = returns, reentrant

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        scores = self.head(x)
        loss = scores.mean()
        return {"loss": loss, "pair": (scores, loss), "terms": {"a": loss, "b": loss * 2}}[self.returns]


class Experts(nn.Module):
    """Only an expert that gets a token gets gradients and optimizer state."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(512, 4, bias=False)
        self.experts = nn.ModuleList(Block(512) for _ in range(4))

    def forward(self, x):
        weights, picks = self.router(x).softmax(-1).topk(1)
        output = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = torch.where(picks[:, 0] == number)[0]
            if len(rows):
                output.index_add_(0, rows, expert(x[rows]) * weights[rows])
        return output


def mixture():
    net = Net(depth=0)
    net.blocks.append(Experts())
    return net


def scripted(path):
    saved = torch.load(path, map_location="cpu")
    rates = torch.linspace(0, 0.1, 4).cuda().tolist()
    net = Net(width=torch.tensor(saved["width"]).cuda().item(), depth=len(rates))
    net.load_state_dict(saved["model"])
    return torch.compile(net.cuda(), backend="eager")


def resumed(path):
    net = Net()
    net.load_state_dict(torch.load(path)["model"])
    return net


def pretrained(folder=LLAMA, **options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, **options)


def qlora(**options):
    import peft
    from transformers import BitsAndBytesConfig

    quantised = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    model = pretrained(quantization_config=quantised, device_map="auto", **options)
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))


def inputs(batch):
    return (torch.randn(batch, 512),)


def distil(models, batch):
    with torch.no_grad():
        target = models["teacher"](batch["x"].half())
    return (models["model"](batch["x"]) - target).square()


def head_only(model, lr):
    return torch.optim.Adam(model.head.parameters(), lr=lr)
