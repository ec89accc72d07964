"""What a step in tiles takes, in a budget that the job's largest operator would not fit whole.

    python benchmarks/tiling.py [--pairs 5] [--rows voxels volume wide_mlp] [--shrink 1]

A figure is the median ratio to plain training, of steps taken in turns. Plain training takes up to 4 GiB.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from turns import in_turns

from tightfit.engine import fit

WARM_UP = 3
Job = tuple[nn.Module, Callable[[], Tensor]]  # a model, and what gives its loss


class Volume(nn.Module):
    """The two top levels of a 3-D U-Net."""

    def __init__(self) -> None:
        super().__init__()
        self.top, self.below = nn.Sequential(self._stage(1, 16), self._stage(16, 16)), self._stage(16, 32, 2)
        self.up, self.joined, self.head = nn.ConvTranspose3d(32, 16, 2, 2), self._stage(32, 16), nn.Conv3d(16, 3, 1)

    @staticmethod
    def _stage(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        convolution = nn.Conv3d(inputs, outputs, 3, stride, 1)
        return nn.Sequential(convolution, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU(inplace=True))

    def forward(self, image: Tensor) -> Tensor:
        skip = self.top(image)
        return self.head(self.joined(torch.cat([self.up(self.below(skip)), skip], 1)))


def segmenting(model: nn.Module, classes: int, shrink: int) -> Job:
    shape = (1, 96 // shrink, 96, 96)
    image, labels = torch.randn(shape)[:, None], torch.randint(classes, shape)
    return model, lambda: F.cross_entropy(model(image), labels)


def voxels(shrink: int) -> Job:
    return segmenting(nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv3d(4, 118, 1)), 118, shrink)


def volume(shrink: int) -> Job:
    return segmenting(Volume(), 3, shrink)


def wide_mlp(shrink: int) -> Job:
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 64, "intermediate_size": 32768, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, max_position_embeddings=4096, **shape))
    tokens = torch.randint(256, (1, 4096 // shrink))
    return model, lambda: model(input_ids=tokens, labels=tokens).loss


class Row(NamedTuple):
    label: str
    build: Callable[[int], Job]
    budget: str
    split_products: bool


ROWS = {
    "voxels": Row("a loss over 118 classes for each of 96-cubed voxels", voxels, "1500MiB", False),
    "volume": Row("two levels of a 3-D U-Net, `split_products`", volume, "900MiB", True),
    "wide_mlp": Row("a Llama whose MLP's tensors are 512 MiB each, `split_products`", wide_mlp, "900MiB", True),
}


@contextmanager
def training(row: Row, shrink: int, is_fitted: bool) -> Iterator[Callable[[], None]]:
    torch.manual_seed(0)
    model, loss = row.build(shrink)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def plain_step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    with fit(model, optimizer, row.budget, split_products=row.split_products) if is_fitted else nullcontext() as fitted:
        yield partial(fitted.step, loss) if fitted else plain_step
        if fitted and "tiles" not in fitted.describe():
            print(f"Nothing ran in tiles in {row.budget}.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--shrink", type=int, default=1, help="divides the size of the batch, to try the script")
    args = parser.parse_args()
    print("| job | budget | plain step | in tiles / plain | range |\n|---|---|---|---|---|")
    for row in map(ROWS.__getitem__, args.rows):
        plain, fitted = (partial(training, row, args.shrink, is_fitted) for is_fitted in (False, True))
        pairs = in_turns(plain, fitted, args.pairs, WARM_UP)
        ratios, seconds = [ours / theirs for theirs, ours in pairs], median(theirs for theirs, _ in pairs)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {row.label} | {row.budget} | {seconds:.2f} s | {median(ratios):.2f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
