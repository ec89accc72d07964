"""Random data for measuring memory and speed.

A sample is made when it is read, from its index alone: it takes no memory until then, is the same in every process
and epoch, and leaves the global generator untouched.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor
from torch.utils.data import Dataset

from ..tasks.task import Task
from .checks import require_choice, require_counts

Splits = dict[str, Dataset]


class Generated(Dataset):
    def __init__(self, make: Callable[[Generator], Any], seeds: range) -> None:
        self.make, self.seeds = make, seeds

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> Any:
        return self.make(Generator().manual_seed(self.seeds[index]))


def images(channels: int, size: int, classes: int, samples: int, val_samples: int) -> Splits:
    require_counts("data", channels=channels, size=size, classes=classes)
    return _splits(partial(_labelled, (channels, size, size), classes), samples, val_samples)


def vectors(features: int, classes: int, samples: int, val_samples: int) -> Splits:
    require_counts("data", features=features, classes=classes)
    return _splits(partial(_labelled, (features,), classes), samples, val_samples)


def masks(channels: int, height: int, width: int, samples: int, val_samples: int) -> Splits:
    require_counts("data", channels=channels, height=height, width=width)
    return _splits(partial(_masked, (channels, height, width)), samples, val_samples)


def tokens(vocabulary: int, length: int | None, task: str | None, samples: int, val_samples: int) -> Splits:
    length, task = Task.context if length is None else length, task or "causal_lm"
    require_counts("data", least=2, vocabulary=vocabulary, length=length)
    require_choice("data.task", task, ("next_token", "causal_lm", "masked_lm"))
    return _splits(partial(_tokens, vocabulary, length, task), samples, val_samples)


def sequences(features: int, length: int, samples: int, val_samples: int) -> Splits:
    require_counts("data", features=features, length=length)
    return _splits(partial(_noise, "sequence", (length, features)), samples, val_samples)


def sequence_pairs(features: int, source: int, target: int, samples: int, val_samples: int) -> Splits:
    require_counts("data", features=features, source=source, target=target)
    return _splits(partial(_sequence_pair, features, source, target), samples, val_samples)


def full_trees(features: int, depth: int, samples: int, val_samples: int) -> Splits:
    require_counts("data", features=features, depth=depth)
    return _splits(partial(_noise, "nodes", (2**depth - 1, features)), samples, val_samples)


def random_trees(features: int, nodes: int, samples: int, val_samples: int) -> Splits:
    require_counts("data", features=features, nodes=nodes)
    return _splits(partial(_random_tree, features, nodes), samples, val_samples)


def gaussians(noise: int, modes: int, samples: int, val_samples: int) -> Splits:
    require_counts("data", noise=noise, modes=modes)
    return _splits(partial(_point_on_ring, noise, modes), samples, val_samples)


def _splits(make: Callable[[Generator], Any], samples: int, val_samples: int) -> Splits:
    require_counts("data", samples=samples)
    require_counts("data", least=0, val_samples=val_samples)
    seeds = {"train": range(samples), "val": range(samples, samples + val_samples)}
    return {split: Generated(make, part) for split, part in seeds.items() if part}


def _labelled(shape: tuple[int, ...], classes: int, generator: Generator) -> tuple[Tensor, Tensor]:
    return torch.randn(shape, generator=generator), torch.randint(classes, (), generator=generator)


def _masked(shape: tuple[int, ...], generator: Generator) -> tuple[Tensor, Tensor]:
    image = torch.randn(shape, generator=generator)
    return image, (image[:1] > 0).float()


def _noise(key: str, shape: tuple[int, ...], generator: Generator) -> dict[str, Tensor]:
    return {key: torch.randn(shape, generator=generator)}


def _tokens(vocabulary: int, length: int, task: str, generator: Generator) -> Any:
    row = torch.randint(1, vocabulary, (length + 1,), generator=generator)
    return (row[:-1], row[1:]) if task == "next_token" else {"input_ids": row[:-1], "labels": row[:-1]}


def _sequence_pair(features: int, source: int, target: int, generator: Generator) -> dict[str, Tensor]:
    return {
        **_noise("source", (source, features), generator),
        **_noise("target", (target, features), generator),
        "labels": torch.randint(features, (target,), generator=generator),
    }


def _random_tree(features: int, nodes: int, generator: Generator) -> dict[str, Tensor]:
    """Each node takes a random free place under an earlier one, which keeps the depth logarithmic."""
    children = [[-1, -1] for _ in range(nodes)]
    free = [(0, 0), (0, 1)]
    for node in range(1, nodes):
        parent, side = free.pop(int(torch.randint(len(free), (), generator=generator)))
        children[parent][side] = node
        free += [(node, 0), (node, 1)]
    return {**_noise("nodes", (nodes, features), generator), "children": torch.tensor(children)}


def _point_on_ring(noise: int, modes: int, generator: Generator) -> dict[str, Tensor]:
    angle = 2 * math.pi * int(torch.randint(modes, (), generator=generator)) / modes
    real = 2 * torch.tensor([math.cos(angle), math.sin(angle)]) + 0.02 * torch.randn(2, generator=generator)
    return {"real": real, **_noise("noise", (noise,), generator)}
