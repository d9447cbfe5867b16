"""A stereo network with the large tensors of LIGA-Stereo: a cost volume, a depth head and a voxel grid.

Its 2D detection head and its LiDAR teacher are left out.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


def conv2d(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def conv3d(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv3d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(32, outputs), nn.ReLU(inplace=True))


def up3d(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.ConvTranspose3d(inputs, outputs, 3, 2, 1, 1, bias=False), nn.GroupNorm(32, outputs))


def resized(x: Tensor, like: Tensor) -> Tensor:
    return functional.interpolate(x, like.shape[2:], mode="bilinear")


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, dilation: int) -> None:
        super().__init__()
        self.body = nn.Sequential(conv2d(inputs, outputs, stride, dilation), conv2d(outputs, outputs, 1, dilation)[:2])
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.skip(x)).relu_()


def stage(inputs: int, outputs: int, blocks: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    rest = (Residual(outputs, outputs, 1, dilation) for _ in range(blocks - 1))
    return nn.Sequential(Residual(inputs, outputs, stride, dilation), *rest)


class Features(nn.Module):
    """A dilated ResNet-34. Gives stereo features at full resolution, and semantic ones at a quarter."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(conv2d(3, 64, 2), stage(64, 64, 3))
        self.stages = nn.ModuleList([stage(64, 128, 4, 2), stage(128, 128, 6, 1, 2), stage(128, 128, 3, 1, 4)])
        self.pools = nn.ModuleList(nn.Sequential(nn.AvgPool2d(size), nn.Conv2d(128, 32, 1)) for size in (64, 32, 16, 8))
        self.to_half, self.to_full, self.stereo = conv2d(512, 64), conv2d(64, 32), conv2d(32, 32)
        self.semantic = nn.Sequential(conv2d(512, 128), conv2d(128, 32))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        levels = [self.stem(image)]
        for layers in self.stages:
            levels.append(layers(levels[-1]))
        joined = torch.cat([*levels[1:], *(resized(pool(levels[-1]), levels[-1]) for pool in self.pools)], 1)
        half = resized(self.to_half(joined), levels[0]) + levels[0]
        return self.stereo(resized(self.to_full(half), image)), self.semantic(joined)


class Hourglass(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Sequential(conv3d(32, 64, 2), conv3d(64, 64))
        self.bottom = nn.Sequential(conv3d(64, 64, 2), conv3d(64, 64), up3d(64, 64))
        self.up = up3d(64, 32)

    def forward(self, x: Tensor) -> Tensor:
        half = self.down(x)
        return x + self.up((half + self.bottom(half)).relu_())


class StereoDetector(nn.Module):
    def __init__(self, depths: int = 288, voxels: tuple[int, int, int] = (20, 304, 288)) -> None:
        super().__init__()
        self.depths, self.voxels = depths, voxels
        self.features = Features()
        self.entry, self.residual, self.hourglass = conv3d(64, 32), conv3d(32, 32), Hourglass()
        self.depth_head = nn.Sequential(conv3d(32, 32), nn.Conv3d(32, 1, 3, 1, 1))
        self.voxel_head = nn.Sequential(conv3d(64, 32), nn.AvgPool3d((4, 1, 1)))
        self.box_head = nn.Sequential(conv2d(8 * voxels[0], 64), stage(64, 64, 3), nn.Conv2d(64, 72, 3, 1, 1))

    def cost_volume(self, left: Tensor, right: Tensor) -> Tensor:
        """[batch, 64, depths / 4, height / 4, width / 4]: the left view beside each shift of the right one."""
        left, right = left[..., ::4, ::4], right[..., ::4, ::4]
        shifted = functional.pad(right, (self.depths // 4 - 1, 0)).unfold(3, right.shape[3], 1).transpose(2, 3)
        return torch.cat([left.unsqueeze(2).expand_as(shifted), shifted], 1)

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        (stereo, semantic), (other, _) = self.features(left), self.features(right)
        volume = self.entry(self.cost_volume(stereo, other))
        volume = self.hourglass(volume + self.residual(volume))
        scores = functional.interpolate(self.depth_head(volume), scale_factor=4, mode="trilinear")
        depth = (scores.softmax(2) * torch.arange(self.depths, device=left.device).view(-1, 1, 1)).sum(2)
        grid = left.new_zeros((left.shape[0], *self.voxels, 3))
        visible = grid.abs().amax(-1).unsqueeze(1) <= 1
        sampled = [
            functional.grid_sample(x, grid, align_corners=True) * visible for x in (volume, semantic.unsqueeze(2))
        ]
        boxes = self.box_head(self.voxel_head(torch.cat(sampled, 1)).flatten(1, 2))
        return depth.abs().mean() + boxes.square().mean()
