"""Attention kernels and transformer layers."""

from functools import partial

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend

from tools.operators.case import constant, floats, function, heads, layer, mask

QKV = (heads(8, 12, 512, 64),) * 3
GROUPED = (heads(2, 32, 1024, 128), heads(2, 8, 1024, 128), heads(2, 8, 1024, 128))
TOKENS = floats(16, 256, 512)


class SelfAttention(nn.MultiheadAttention):
    def __init__(self, weights: bool) -> None:
        super().__init__(512, 8, dropout=0.1, batch_first=True)
        self.weights = weights

    def __call__(self, x: torch.Tensor, padding: torch.Tensor | None = None) -> object:
        return super().__call__(x, x, x, key_padding_mask=padding, need_weights=self.weights)


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


CASES = {
    "plain": function(attend, *QKV),
    "causal": function(partial(attend, is_causal=True), *QKV),
    "dropout": function(partial(attend, dropout_p=0.1), *QKV),
    "boolean_mask": function(attend, *QKV, mask(8, 1, 512, 512)),
    "additive_mask": function(attend, *QKV, constant(8, 1, 512, 512)),
    "learned_bias": function(attend, *QKV, floats(1, 12, 512, 512)),
    "odd_length_mask": function(attend, *(heads(8, 12, 197, 64),) * 3, mask(8, 1, 197, 197)),
    "cross": function(attend, heads(8, 12, 100, 64), heads(8, 12, 1500, 64), heads(8, 12, 1500, 64)),
    "grouped": function(partial(attend, is_causal=True, enable_gqa=True), *GROUPED),
    "multi_query": function(attend, heads(2, 16, 1024, 64), *[heads(2, 1, 1024, 64)] * 2),
    "grouped_mask": function(partial(attend, enable_gqa=True), *GROUPED, mask(2, 1, 1024, 1024)),
    "wide_heads": function(attend, *(heads(4, 8, 512, 256),) * 3),
    "odd_heads": function(attend, *(heads(8, 8, 512, 36),) * 3),
    "narrow_values": function(attend, heads(4, 16, 512, 192), heads(4, 16, 512, 192), heads(4, 16, 512, 128)),
    "few_blocks": function(attend, heads(1, 4, 128, 64), heads(1, 4, 4096, 64), heads(1, 4, 4096, 64)),
    "three_dimensions": function(attend, *(floats(64, 256, 64),) * 3),
    "by_hand": function(lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v, *QKV),
    "rotary": function(rotate, QKV[0], constant(512, 64), constant(512, 64)),
    "multihead": layer(lambda: SelfAttention(weights=False), TOKENS),
    "multihead_weights": layer(lambda: SelfAttention(weights=True), TOKENS),
    "multihead_padding": layer(lambda: SelfAttention(weights=False), TOKENS, mask(16, 256)),
    "encoder_layer": layer(lambda: nn.TransformerEncoderLayer(512, 8, batch_first=True), TOKENS),
    "decoder_layer": layer(lambda: nn.TransformerDecoderLayer(512, 8, batch_first=True), floats(16, 64, 512), TOKENS),
}
