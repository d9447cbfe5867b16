"""Convolutions, pooling and resampling."""

import torch.nn.functional as F
from torch import nn

from tools.operators.case import floats, function, images, layer

MAPS, SOUND, VOLUME = images(32, 64, 56, 56), floats(16, 256, 1000), images(4, 32, 32, 56, 56)

CASES = {
    "conv1d": layer(lambda: nn.Conv1d(256, 512, 3, 2), SOUND),
    "conv1d_depthwise": layer(lambda: nn.Conv1d(256, 256, 31, padding=15, groups=256), SOUND),
    "conv2d": layer(lambda: nn.Conv2d(64, 128, 3, padding=1), MAPS),
    "conv2d_pointwise": layer(lambda: nn.Conv2d(64, 256, 1, bias=False), MAPS),
    "conv2d_patches": layer(lambda: nn.Conv2d(3, 768, 16, 16), images(32, 3, 224, 224)),
    "conv2d_grouped": layer(lambda: nn.Conv2d(64, 128, 3, padding=1, groups=8), MAPS),
    "conv2d_depthwise": layer(lambda: nn.Conv2d(64, 64, 7, padding=3, groups=64), MAPS),
    "conv2d_dilated": layer(lambda: nn.Conv2d(64, 64, 3, padding=2, dilation=2), MAPS),
    "conv2d_same": layer(lambda: nn.Conv2d(64, 64, 4, padding="same"), MAPS),
    "conv3d": layer(lambda: nn.Conv3d(32, 32, 3, padding=1), VOLUME),
    "conv3d_depthwise": layer(lambda: nn.Conv3d(32, 32, 3, padding=1, groups=32), VOLUME),
    "conv_transpose1d": layer(lambda: nn.ConvTranspose1d(256, 128, 16, 8, 4), SOUND),
    "conv_transpose2d": layer(lambda: nn.ConvTranspose2d(64, 32, 4, 2, 1), MAPS),
    "max_pool1d": layer(lambda: nn.MaxPool1d(2), SOUND),
    "max_pool2d": layer(lambda: nn.MaxPool2d(3, 2, 1), MAPS),
    "max_pool3d": layer(lambda: nn.MaxPool3d(2), VOLUME),
    "avg_pool1d": layer(lambda: nn.AvgPool1d(2), SOUND),
    "avg_pool2d": layer(lambda: nn.AvgPool2d(2), MAPS),
    "avg_pool3d": layer(lambda: nn.AvgPool3d(2), VOLUME),
    "global_avg_pool": layer(lambda: nn.AdaptiveAvgPool2d(1), MAPS),
    "adaptive_avg_pool": layer(lambda: nn.AdaptiveAvgPool2d(7), MAPS),
    "adaptive_max_pool": layer(lambda: nn.AdaptiveMaxPool2d(7), MAPS),
    "nearest": layer(lambda: nn.Upsample(scale_factor=2), MAPS),
    "linear": layer(lambda: nn.Upsample(scale_factor=2, mode="linear"), SOUND),
    "bilinear": layer(lambda: nn.Upsample(scale_factor=2, mode="bilinear"), MAPS),
    "bicubic": layer(lambda: nn.Upsample(scale_factor=2, mode="bicubic"), MAPS),
    "trilinear": layer(lambda: nn.Upsample(scale_factor=2, mode="trilinear"), VOLUME),
    "grid_sample": function(lambda x, grid: F.grid_sample(x, grid, align_corners=False), MAPS, floats(32, 56, 56, 2)),
    "pixel_shuffle": layer(lambda: nn.PixelShuffle(2), MAPS),
    "reflection_pad": layer(lambda: nn.ReflectionPad2d(3), MAPS),
    "replication_pad": layer(lambda: nn.ReplicationPad2d(3), MAPS),
    "unfold": layer(lambda: nn.Unfold(3, padding=1), MAPS),
    "fold": layer(lambda: nn.Fold(56, 3, padding=1), floats(32, 576, 3136)),
}
