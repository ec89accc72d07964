"""The targets of conf/adapter. Each returns a function that gives a model its adapter."""

from collections.abc import Callable

from torch import nn

Adapt = Callable[[nn.Module], nn.Module]


def none() -> Adapt:
    return lambda model: model
