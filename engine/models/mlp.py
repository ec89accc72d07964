"""A stack of linear layers with no activations: all weights, which makes it the plainest test of offloading."""

from itertools import pairwise

from torch import nn

from ..data.checks import require_counts


def linear_stack(features: int = 10_000, width: int = 1000, layers: int = 100, num_classes: int = 5) -> nn.Sequential:
    """``layers`` square layers between one that narrows the input and one that classifies."""
    require_counts("model", features=features, width=width, layers=layers, num_classes=num_classes)
    sizes = [features, *[width] * (layers + 1), num_classes]
    return nn.Sequential(*(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)))
