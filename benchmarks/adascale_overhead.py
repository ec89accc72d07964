"""What AdaScale adds to a step, against the same accumulation with plain SGD. Exits with 1 if it adds over 5%.

    python benchmarks/adascale_overhead.py [--device cuda] [--rounds 15]

Its work grows with the weights and a step's with weights times samples, so the tiny MLP is the unfavourable case. It is
reported, and not held to the limit. Steps alternate between the two optimizers, so that drift touches both alike.
"""

import argparse
import copy
import sys
import time
from statistics import median

import torch
from torch import Tensor, nn
from torchvision.models import resnet18

from tightfit.engine import AdaScale

PASSES, WARM_UP, LIMIT = 4, 2, 0.05


def workloads() -> list[tuple[str, nn.Module, Tensor, bool]]:
    """Name, model, one batch, and whether the limit applies."""
    encoder = nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(4)))
    mlp = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    return [
        ("transformer, 4 x 256, batch 8 x 64", encoder, torch.randn(8, 64, 256), True),
        ("ResNet-18, batch 16 x 32 x 32", resnet18(num_classes=10), torch.randn(16, 3, 32, 32), True),
        ("MLP 784-128-10, batch 32", mlp, torch.randn(32, 784), False),
    ]


def step_seconds(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Tensor) -> float:
    start = time.perf_counter()
    for _ in range(PASSES):
        (model(batch).square().mean() / PASSES).backward()
    optimizer.step()
    optimizer.zero_grad()
    if batch.is_cuda:
        torch.cuda.synchronize(batch.device)
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print(f"| model ({PASSES} passes a step) | SGD | AdaScale | added |\n|---|---|---|---|")
    over = False
    for name, model, batch, limited in workloads():
        models, batch = (model.to(options.device), copy.deepcopy(model)), batch.to(options.device)
        plain, inner = (torch.optim.SGD(m.parameters(), 1e-4, momentum=0.9) for m in models)
        pairs = list(zip(models, (plain, AdaScale(inner, num_gradients_to_accumulate=PASSES)), strict=True))
        rounds = [[step_seconds(*pair, batch) for pair in pairs] for _ in range(WARM_UP + options.rounds)][WARM_UP:]
        added = median(scaled / base for base, scaled in rounds) - 1
        base, scaled = (1000 * median(column) for column in zip(*rounds, strict=True))
        print(f"| {name} | {base:.1f} ms | {scaled:.1f} ms | {added:+.1%} |", flush=True)
        over |= limited and added > LIMIT
    return int(over)


if __name__ == "__main__":
    sys.exit(main())
