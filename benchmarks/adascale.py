"""AdaScale's claim on Fashion-MNIST: tune one schedule at scale 1, then grow the batch without touching it.

    python benchmarks/adascale.py [--epochs 8] [--seeds 3] [--plot docs/images/adascale.png]

The rate is tuned on 5,000 held-out training images; the table gives accuracy on the test set. Runs on one thread.
"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from tightfit.engine import AdaScale
from tightfit.engine.data.small_images import load

BATCH, HELD_OUT = 32, 5000
RATES = (0.0025, 0.005, 0.01, 0.02, 0.04)
SCALES = (4, 16, 64)
METHODS = ("AdaScale", "unchanged rate", "linear rate")

Images = tuple[Tensor, Tensor]


@dataclass
class Run:
    accuracy: float
    gains: list[float]  # per update: how many base steps it counted as


def read_images(root: str | None) -> tuple[Images, Images, Images]:
    """Training, held-out and test images."""
    splits = load("fashion_mnist", root, size=28, channels=1)
    (x, y), test = (
        (((s.images - s.mean) / s.deviation).flatten(1), s.labels.long()) for s in (splits["train"], splits["val"])
    )
    return (x[:-HELD_OUT], y[:-HELD_OUT]), (x[-HELD_OUT:], y[-HELD_OUT:]), test


def batches(images: Images, size: int) -> Iterator[Images]:
    while True:
        order = torch.randperm(len(images[0]))
        for rows in order[: len(order) // size * size].split(size):
            yield images[0][rows], images[1][rows]


def train(images: Images, scored: Images, steps: int, rate: float, seed: int, scale: int = 1, method: str = "") -> Run:
    """SGD with momentum on a cosine over ``steps`` base steps. Without AdaScale, an update counts as ``scale``."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=1e-4, fused=True)
    passes = scale if method == "AdaScale" else 1  # the others need only the sum, which one large batch gives sooner
    if method == "AdaScale":
        optimizer = AdaScale(optimizer, num_gradients_to_accumulate=passes)
    peak = rate * scale if method == "linear rate" else rate
    iterator, gains, progress = batches(images, BATCH * scale // passes), [], 0.0
    while progress < steps:
        for _ in range(passes):
            x, y = next(iterator)
            (cross_entropy(model(x), y) / passes).backward()
        optimizer.param_groups[0]["lr"] = peak * (1 + math.cos(math.pi * math.floor(progress) / steps)) / 2
        optimizer.step()
        optimizer.zero_grad()
        gains.append(optimizer.gain() if method == "AdaScale" else scale)
        progress += gains[-1]
    with torch.no_grad():
        return Run(100 * (model(scored[0]).argmax(1) == scored[1]).float().mean().item(), gains)


def updates(runs: list[Run]) -> float:
    return mean(len(run.gains) for run in runs)


def accuracy(runs: list[Run]) -> float:
    return mean(run.accuracy for run in runs)


def draw(results: dict[tuple[int, str], list[Run]], path: Path) -> None:
    figure = Figure((12, 3.6), layout="constrained")
    by_scale, counts, gains = figure.subplots(1, 3)
    scales = (1, *SCALES)
    for method in METHODS:
        rows = [results[1, "tuned"], *(results[scale, method] for scale in SCALES)]
        by_scale.plot(scales, [accuracy(runs) for runs in rows], "o-", label=method)
        counts.plot(scales, [updates(runs) for runs in rows], "o:" if method == "linear rate" else "o-", label=method)
    tuned = accuracy(results[1, "tuned"])
    by_scale.set(title="Test accuracy, % (lower values are cut off)", ylim=(tuned - 6, tuned + 1))
    counts.set(title="Updates", yscale="log")
    for axes in (by_scale, counts):
        axes.set_xscale("log")
        axes.set_xticks(scales, map(str, scales))
        axes.set(xlabel="scale")
        axes.tick_params(axis="x", which="minor", bottom=False)
    for scale, colour in zip(SCALES, ("C4", "C5", "C6"), strict=True):
        series = torch.tensor(results[scale, "AdaScale"][0].gains)
        gains.plot(series.cumsum(0), series, colour, linewidth=1, label=f"scale {scale}")
    gains.set(title="AdaScale's gain (first seed)", xlabel="scale-invariant steps")
    for axes in (by_scale, counts, gains):
        axes.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=float, default=8, help="length of the schedule at scale 1")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--root", help="a folder with Fashion-MNIST's files; by default they are found or downloaded")
    parser.add_argument("--plot", type=Path, default=Path("outputs/adascale.png"))
    options = parser.parse_args()
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # the momentum of a dead unit decays into denormals, which are slow
    images, held_out, test = read_images(options.root)
    steps = int(options.epochs * (len(images[0]) // BATCH))

    tuning = {rate: train(images, held_out, steps, rate, seed=0).accuracy for rate in RATES}
    rate = max(tuning, key=tuning.__getitem__)
    print("Held-out accuracy by rate:", ", ".join(f"{r}: {a:.2f}" for r, a in tuning.items()), f"-> {rate}\n")
    print("| scale | batch | method | test accuracy, % | by seed | updates | fewer updates |\n" + "|---" * 7 + "|")
    results = {}
    for scale, method in [(1, "tuned"), *((scale, method) for scale in SCALES for method in METHODS)]:
        runs = [train(images, test, steps, rate, seed, scale, method) for seed in range(1, options.seeds + 1)]
        results[scale, method] = runs
        each = ", ".join(f"{run.accuracy:.2f}" for run in runs)
        print(
            f"| {scale} | {BATCH * scale} | {method} | {accuracy(runs):.2f} | {each} | {updates(runs):.0f} "
            f"| {steps / updates(runs):.1f}x |",
            flush=True,
        )
    draw(results, options.plot)


if __name__ == "__main__":
    main()
