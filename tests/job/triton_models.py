"""Models that call Triton and flash-attn themselves."""

import torch
from torch import nn


class Tuned(nn.Linear):
    def __init__(self):
        import triton
        import triton.language as tl

        super().__init__(512, 512, bias=False)
        sizes = [triton.Config({"BLOCK": size}) for size in (256, 512)]

        @triton.autotune(sizes, key=["count"], restore_value=["values"])
        @triton.jit
        def double(values, count, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(values + at, 2 * tl.load(values + at, at < count), at < count)

        self.double = double

    def forward(self, x):
        self.double[lambda chosen: (x.numel() // chosen["BLOCK"],)](x, x.numel())
        return super().forward(x).sum()


class Attention(nn.Linear):
    def __init__(self, flash):
        super().__init__(512, 3 * 512, bias=False)
        self.flash = flash

    def forward(self, x):
        qkv = super().forward(x).view(1, -1, 3, 8, 64)
        if not self.flash:
            return torch.nn.functional.scaled_dot_product_attention(*qkv.transpose(1, 3).unbind(2)).sum()
        from flash_attn import flash_attn_qkvpacked_func

        return flash_attn_qkvpacked_func(qkv, causal=True).sum()


def optional_flash():
    try:
        import flash_attn  # noqa: F401
    except ImportError:
        return Attention(flash=False)
    return None


class Chain(nn.Linear):
    """Pointwise operators, which Inductor fuses. The loop and the test are rewritten as the file is imported."""

    def __init__(self):
        super().__init__(512, 512, bias=False)

    def forward(self, x):
        x = super().forward(x)
        for number in range(4):
            x = x.sin() if number % 2 == 0 else x.cos()
        return x.sum() * float(x.size(1))
