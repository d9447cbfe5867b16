"""Latent diffusion at the sizes of Stable Diffusion 1.5. The text embeddings are computed beforehand."""

from typing import Any

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from torch import Tensor, nn


def unet(widths: tuple[int, ...] = (320, 640, 1280, 1280), layers: int = 2) -> nn.Module:
    return UNet2DConditionModel(block_out_channels=widths, layers_per_block=layers, cross_attention_dim=768)


def vae(layers: int = 2) -> nn.Module:
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=layers,
    )


def step(models: dict[str, Any], batch: dict[str, Tensor]) -> Tensor:
    with torch.no_grad():
        latents = models["vae"].encode(batch["images"]).latent_dist.sample()
    times = torch.randint(1000, (latents.shape[0],), device=latents.device)
    share = (times / 1000).view(-1, 1, 1, 1)
    noisy = (1 - share).sqrt() * latents + share.sqrt() * batch["noise"]
    predicted = models["model"](noisy, times, batch["text"]).sample
    return nn.functional.mse_loss(predicted.float(), batch["noise"])
