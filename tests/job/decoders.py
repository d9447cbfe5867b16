"""Models and steps that generate, or that use two cards."""

import torch
from torch import nn

VOCABULARY, WIDTH, END = 2048, 512, 7


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, cache=None):
        keys = self.embed(tokens) if cache is None else torch.cat([cache, self.embed(tokens)], 1)
        return self.head(keys.mean(1)), keys


def _next(model, tokens, cache):
    logits, cache = model(tokens[:, -1:], cache)
    return torch.cat([tokens, logits.argmax(-1, keepdim=True)], 1), cache


def _learn(model, tokens):
    return model(tokens)[0].sum()


def counted(models, batch, new=60, learnt=None):
    tokens, cache = batch["ids"], None
    with torch.no_grad():
        for _ in range(new):
            tokens, cache = _next(models["model"], tokens, cache)
            if (tokens[:, -1] == END).all():
                break
    return _learn(models["model"], tokens[:, :learnt])


def counted_long(models, batch):
    return counted(models, batch, 100_000, learnt=4)


def every_token(models, batch):
    """`counted` as a loop over a list, which is never moved on."""
    tokens, cache = batch["ids"], None
    with torch.no_grad():
        for _ in [None] * 60:
            tokens, cache = _next(models["model"], tokens, cache)
            (tokens[:, -1] == END).all()
    return _learn(models["model"], tokens)


def while_shorter(models, batch):
    tokens, cache = batch["ids"], None
    with torch.no_grad():
        while tokens.shape[1] < 64 and (cache is None or tokens[0, -1].item() != END):
            tokens, cache = _next(models["model"], tokens, cache)
    return _learn(models["model"], tokens)


def unbounded(models, batch):
    tokens, cache = batch["ids"], None
    with torch.no_grad():
        while True:
            tokens, cache = _next(models["model"], tokens, cache)
            if (tokens[:, -1] == END).all():
                break
    return _learn(models["model"], tokens)


def with_vllm(models, batch):
    import vllm

    outputs = vllm.LLM("any", gpu_memory_utilization=0.3).generate(["a prompt"])
    assert outputs[0].outputs[0].token_ids
    return _learn(models["model"], batch["ids"])


class TwoCards(nn.Module):
    """The second half is four times the first."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2048, 2048, bias=False), nn.Linear(2048, 8192, bias=False)

    def forward(self, x):
        self.second.to("cuda:1")
        return self.second(self.first(x).to("cuda:1")).sum()


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(64, 1 << 16)

    def forward(self, x):
        return self.up(x).relu().sum(1)


def in_parallel(models, batch):
    return nn.DataParallel(models["model"], [0, 1])(batch["x"]).sum()


def alone(models, batch):
    return models["model"](batch["x"]).sum()
