"""A U-Net with bilinear upsampling, whose skips reach from the first blocks to the last."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..data.checks import require_counts
from .cnn import conv_norm_relu


def _double_conv(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(*conv_norm_relu(inputs, outputs), *conv_norm_relu(outputs, outputs))


class Up(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.convs = _double_conv(inputs, outputs)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = functional.interpolate(x, size=skip.shape[2:], mode="bilinear", align_corners=True)
        return self.convs(torch.cat([skip, x], dim=1))


class UNet(nn.Module):
    """Maps images of any size from 16 x 16 up to one logit per pixel."""

    def __init__(self, width: int = 16, channels: int = 3) -> None:
        super().__init__()
        require_counts("model", width=width, channels=channels)
        self.stem = _double_conv(channels, width)
        self.down = nn.ModuleList(
            nn.Sequential(nn.MaxPool2d(2), *_double_conv(inputs * width, outputs * width))
            for inputs, outputs in ((1, 2), (2, 4), (4, 8), (8, 8))
        )
        self.up = nn.ModuleList(
            Up(inputs * width, outputs * width) for inputs, outputs in ((16, 4), (8, 2), (4, 1), (2, 1))
        )
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        x, skips = self.stem(images), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up in self.up:
            x = up(x, skips.pop())
        return self.head(x)
