"""Convolutional classifiers for small images: a two-layer CNN, the CIFAR ResNets and DenseNet-BC."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..data.checks import require_counts
from ..spec.errors import ConfigError


def conv_norm_relu(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def small_cnn(num_classes: int = 10, channels: int = 1, size: int = 28, width: int = 16) -> nn.Sequential:
    require_counts("model", num_classes=num_classes, channels=channels, width=width)
    require_counts("model", least=4, size=size)
    return nn.Sequential(
        nn.Sequential(*conv_norm_relu(channels, width), nn.MaxPool2d(2)),
        nn.Sequential(*conv_norm_relu(width, 2 * width), nn.MaxPool2d(2)),
        nn.Sequential(nn.Flatten(), nn.Linear(2 * width * (size // 4) ** 2, 128), nn.ReLU()),
        nn.Linear(128, num_classes),
    )


class ResidualBlock(nn.Module):
    """A block that widens also halves the image, and its shortcut pads with zeros: it has no parameters."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.added = outputs - inputs
        self.first = conv_norm_relu(inputs, outputs, stride=2 if self.added else 1)
        self.second = conv_norm_relu(outputs, outputs)[:-1]

    def forward(self, x: Tensor) -> Tensor:
        shortcut = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added)) if self.added else x
        return functional.relu(self.second(self.first(x)) + shortcut)


def cifar_resnet(depth: int, num_classes: int = 10, channels: int = 3) -> nn.Sequential:
    """He et al., "Deep Residual Learning for Image Recognition", section 4.2."""
    require_counts("model", depth=depth, num_classes=num_classes, channels=channels)
    if depth < 8 or (depth - 2) % 6:
        raise ConfigError(f"model.depth={depth} is not a CIFAR ResNet's. Use 6n + 2, such as 20, 32 or 56.")
    widths = [width for width in (16, 32, 64) for _ in range((depth - 2) // 6)]
    blocks = map(ResidualBlock, [16, *widths], widths)
    return _he_initialized(nn.Sequential(conv_norm_relu(channels, 16), *blocks, pooled_head(64, num_classes)))


class DenseLayer(nn.Module):
    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__()
        self.narrow = _norm_relu_conv(inputs, 4 * growth, 1)
        self.grow = _norm_relu_conv(4 * growth, growth, 3)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.grow(self.narrow(x))], dim=1)


def densenet_bc(depth: int = 100, growth: int = 12, num_classes: int = 10, channels: int = 3) -> nn.Sequential:
    """Huang et al., "Densely Connected Convolutional Networks", with bottlenecks and compression by half."""
    require_counts("model", depth=depth, growth=growth, num_classes=num_classes, channels=channels)
    if depth < 10 or (depth - 4) % 6:
        raise ConfigError(f"model.depth={depth} is not a DenseNet-BC's. Use 6n + 4, such as 40, 100 or 190.")
    width = 2 * growth
    model = nn.Sequential(nn.Conv2d(channels, width, 3, padding=1, bias=False))
    for stage in range(3):
        if stage:
            model.append(nn.Sequential(*_norm_relu_conv(width, width // 2, 1), nn.AvgPool2d(2)))
            width //= 2
        for _ in range((depth - 4) // 6):
            model.append(DenseLayer(width, growth))
            width += growth
    model.append(nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(inplace=True), *pooled_head(width, num_classes)))
    return _he_initialized(model)


def pooled_head(width: int, num_classes: int) -> nn.Sequential:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, num_classes))


def _norm_relu_conv(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), conv)


def _he_initialized(model: nn.Sequential) -> nn.Sequential:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
    return model
