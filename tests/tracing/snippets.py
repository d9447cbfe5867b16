"""A few operators each, and small models, as users write them."""

import functools
import random

import torch
from torch import nn
from torch.nn import functional


def _heads(batch, dtype):
    return torch.ones(batch, 4, 512, 64, dtype=dtype, device="cuda", requires_grad=True)


def attention_bf16(measure, batch):
    heads = _heads(batch, torch.bfloat16)
    with measure():
        functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


def cast_first_without_gradients(measure, batch):
    layer, rows = nn.Linear(256, 256, bias=False).cuda(), torch.ones(batch, 256, device="cuda")
    with torch.autocast("cuda", torch.float16):
        with torch.no_grad():
            layer(rows)
        total = layer(rows).sum()
    with measure():
        total.backward()
    assert layer.weight.grad is not None


def names_cuda(measure, batch):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with measure():
        on_host = torch.ones(batch, 1000)
        moved = on_host.to(device)
        assert moved.is_cuda and moved.device == torch.device("cuda", 0) and not on_host.is_cuda
        assert torch.cuda.get_device_properties(0).memory_bus_width > 0
        moved.cpu()


def constant_on_meta(measure, batch):
    with torch.device("meta"):
        assert torch.tensor([1.0, 2.0]).shape == (2,)
    with measure(), torch.device("cuda"):
        made = torch.tensor([1, 2, 3])
        assert made.is_cuda and made.cuda() is made


def nonzero(measure, batch):
    with measure():
        torch.randn(batch, 100, device="cuda").nonzero()


def spectrogram(measure, batch):
    sound, window = torch.randn(batch, 16000, device="cuda"), torch.hann_window(400, device="cuda")
    with measure():
        assert torch.stft(sound, 400, 160, window=window, return_complex=True).shape == (batch, 201, 101)


def resized_results(measure, batch):
    rows = torch.randn(batch, 300, device="cuda")
    with measure():
        assert rows.kthvalue(3).values.shape == (batch,)


def asks_for_an_int(measure, batch):
    with measure():
        torch.ones((batch, batch) if isinstance(batch, int) else batch, device="cuda")


def mask_by_vmap(measure, batch):
    positions = torch.arange(batch, device="cuda")
    with measure():
        torch.vmap(lambda row: (positions <= row).to(row.device))(positions)


def equal_by_coincidence(measure, batch):
    with measure():
        torch.ones(batch, 8, 4, device="cuda") * torch.ones(8, 1, 1, device="cuda").transpose(0, 1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(16, 32, 2, batch_first=True, bidirectional=True, dropout=0.1)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0].mean()


class Branches(nn.Module):
    """The larger side is the one that a draw near 1, or a value taken as false, would skip."""

    def __init__(self, by, spare=1):
        super().__init__()
        self.spare = nn.Parameter(torch.ones(spare))
        self.by, self.layer = by, nn.Linear(64, 64)

    def forward(self, x):
        x = self.layer(x)
        if {
            "value": lambda: x.sum() > 0,
            "python": lambda: random.random() < 0.1,
            "torch": lambda: torch.rand(1) < 0.1,
        }[self.by]():
            x = x.repeat(1, 1000)
        return x.square().mean() + self.spare.sum()


class Checks(nn.Linear):
    def forward(self, x):
        assert x.isfinite().all()
        if x.isnan().any():
            raise ValueError("a value is not a number")
        assert x.std() > 0
        return super().forward(x).sum()


class Latent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LazyLinear(100)

    def forward(self, x):
        return torch.distributions.Normal(self.layer(x), 1.0).rsample().sum()


@functools.cache
def table(size):
    return torch.ones(size, size, device="cuda")


class Tabled(nn.Linear):
    def forward(self, x):
        return super().forward(x).sum() + table(1000).sum()


class Native(nn.Linear):
    def forward(self, x):
        hex(x.data_ptr())
        return super().forward(x).sum()


class Raises(nn.Linear):
    def forward(self, x):
        raise ValueError("the mask is missing")
