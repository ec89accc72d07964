"""Inception-v4 (Szegedy et al., "Inception-v4, Inception-ResNet and ..."), which torchvision lacks."""

import torch
from torch import Tensor, nn

from ..data.checks import require_counts
from .cnn import pooled_head

WIDE, TALL = (1, 7), (7, 1)


class Branches(nn.Module):
    """Runs every branch on the input and joins their channels."""

    def __init__(self, *branches: nn.Module) -> None:
        super().__init__()
        for index, branch in enumerate(branches):
            self.add_module(f"branch{index}", branch)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.children()], dim=1)


def inception_v4(num_classes: int = 1001, channels: int = 3) -> nn.Sequential:
    require_counts("model", num_classes=num_classes, channels=channels)
    pool, flatten, classify = pooled_head(1536, num_classes)
    return nn.Sequential(
        *_stem(channels),
        *(_block_a() for _ in range(4)),
        _reduction(_valid(384, 384, 2), _chain(384, (192, 1), (224, 3)).append(_valid(224, 256, 2))),
        *(_block_b() for _ in range(7)),
        _reduction(
            _chain(1024, (192, 1)).append(_valid(192, 192, 2)),
            _chain(1024, (256, 1), (256, WIDE), (320, TALL)).append(_valid(320, 320, 2)),
        ),
        *(_block_c() for _ in range(3)),
        nn.Sequential(pool, flatten, nn.Dropout(0.2), classify),
    )


def _stem(channels: int) -> list[nn.Module]:
    return [
        _valid(channels, 32, 2),
        _valid(32, 32),
        _chain(32, (64, 3)),
        _reduction(_valid(64, 96, 2)),
        Branches(
            _chain(160, (64, 1)).append(_valid(64, 96)),
            _chain(160, (64, 1), (64, WIDE), (64, TALL)).append(_valid(64, 96)),
        ),
        _reduction(_valid(192, 192, 2)),
    ]


def _block_a() -> Branches:
    return Branches(
        _chain(384, (96, 1)), _chain(384, (64, 1), (96, 3)), _chain(384, (64, 1), (96, 3), (96, 3)), _pooled(384, 96)
    )


def _block_b() -> Branches:
    return Branches(
        _chain(1024, (384, 1)),
        _chain(1024, (192, 1), (224, WIDE), (256, TALL)),
        _chain(1024, (192, 1), (192, TALL), (224, WIDE), (224, TALL), (256, WIDE)),
        _pooled(1024, 128),
    )


def _block_c() -> Branches:
    def fork(inputs: int) -> Branches:
        return Branches(_chain(inputs, (256, (1, 3))), _chain(inputs, (256, (3, 1))))

    return Branches(
        _chain(1536, (256, 1)),
        _chain(1536, (384, 1)).append(fork(384)),
        _chain(1536, (384, 1), (448, (3, 1)), (512, (1, 3))).append(fork(512)),
        _pooled(1536, 256),
    )


def _reduction(*branches: nn.Module) -> Branches:
    return Branches(*branches, nn.MaxPool2d(3, 2))


def _pooled(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.AvgPool2d(3, 1, 1, count_include_pad=False), *_chain(inputs, (outputs, 1)))


def _chain(inputs: int, *steps: tuple[int, int | tuple[int, int]]) -> nn.Sequential:
    """Convolutions that keep the image's size, each given as (outputs, kernel)."""
    chain = nn.Sequential()
    for outputs, kernel in steps:
        height, width = (kernel, kernel) if isinstance(kernel, int) else kernel
        chain.append(_normed(nn.Conv2d(inputs, outputs, kernel, padding=(height // 2, width // 2), bias=False)))
        inputs = outputs
    return chain


def _valid(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    """A 3 x 3 convolution with no padding."""
    return _normed(nn.Conv2d(inputs, outputs, 3, stride, bias=False))


def _normed(conv: nn.Conv2d) -> nn.Sequential:
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels, eps=1e-3), nn.ReLU(inplace=True))
