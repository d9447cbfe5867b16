"""Lookups, scatters, and moving data about."""

import torch
import torch.nn.functional as F
from torch import nn

from tools.operators.case import floats, function, heads, images, indices, layer

X = floats(16, 512, 768)
TABLE = floats(8192, 768)


def assign_slice(x: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    x = x.clone()
    x[:, :128] = part
    return x


CASES = {
    "embedding": layer(lambda: nn.Embedding(30522, 768), indices(16, 512)),
    "embedding_few": layer(lambda: nn.Embedding(30522, 768), indices(4, 128)),
    "embedding_padding": layer(lambda: nn.Embedding(512, 768, padding_idx=0), indices(16, 512)),
    "embedding_bag": layer(lambda: nn.EmbeddingBag(50000, 128), indices(4096, 20)),
    "one_hot": function(lambda labels: F.one_hot(labels, 1000), indices(64, 128)),
    "gather": function(lambda x, at: x.gather(-1, at), X, indices(16, 512, 8)),
    "scatter": function(lambda x, at, new: x.scatter(-1, at, new), X, indices(16, 512, 8), floats(16, 512, 8)),
    "scatter_add": function(lambda x, at, new: x.scatter_add(0, at, new), TABLE, indices(4096, 768), floats(4096, 768)),
    "index_select": function(lambda x, at: x.index_select(0, at), TABLE, indices(20000)),
    "index_add": function(lambda x, at, new: x.index_add(0, at, new), TABLE, indices(4096), floats(4096, 768)),
    "index": function(lambda x, at: x[at], TABLE, indices(20000)),
    "index_middle": function(lambda x, at: x[:, at], X, indices(256)),
    "index_pairs": function(lambda x, rows, columns: x[rows, columns], X, indices(4096), indices(4096)),
    "index_put": function(lambda x, at, new: x.index_put((at,), new), TABLE, indices(4096), floats(4096, 768)),
    "index_put_accumulate": function(
        lambda x, at, new: x.index_put((at,), new, accumulate=True), TABLE, indices(4096), floats(4096, 768)
    ),
    "slice": function(lambda x: x[:, 1:].contiguous(), X),
    "select": function(lambda x: x[:, 0] * 2, X),
    "assign_slice": function(assign_slice, X, floats(16, 128, 768)),
    "cat": function(lambda a, b: torch.cat((a, b), -1), X, X),
    "cat_channels": function(lambda a, b: torch.cat((a, b), 1), images(32, 64, 56, 56), images(32, 32, 56, 56)),
    "stack": function(lambda a, b: torch.stack((a, b), 1), X, X),
    "split": function(lambda x: [part * 2 for part in x.split(256, -1)], X),
    "unbind": function(lambda x: x.unbind(0)[0] * 2, X),
    "reshape": function(lambda x: x.transpose(1, 2).reshape(8, 512, 768), heads(8, 12, 512, 64)),
    "expand": function(lambda x: x[:, :, None].expand(4, 8, 4, 512, 128).flatten(1, 2), heads(4, 8, 512, 128)),
    "repeat": function(lambda x: x.repeat(2, 1, 2), X),
    "repeat_interleave": function(lambda x: x.repeat_interleave(4, 1), heads(4, 8, 512, 128)),
    "roll": function(lambda x: x.roll((-3, -3), (1, 2)), floats(32, 56, 56, 96)),
    "flip": function(lambda x: x.flip(1), X),
    "tril": function(torch.tril, floats(32, 512, 512)),
    "pad": function(lambda x: F.pad(x, (0, 0, 0, 7)), X),
    "windows": function(lambda x: x.unfold(1, 400, 160) * 2, floats(16, 160000)),
}
