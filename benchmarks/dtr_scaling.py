"""Whether DTR's cost per operator and per eviction grows with the graph: a chain of N layers, then one of 10 N.

    python benchmarks/dtr_scaling.py

The runtime's cost is the step time beyond plain PyTorch's, less the replays' own compute and the evictions. An
eviction's cost is the search for a victim and its release. Prints a Markdown table; run it on an idle machine.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import nn

from tightfit.engine.compat.dispatch import DispatchMode
from tightfit.engine.control.controller import Controller
from tightfit.engine.control.dry_run import Work
from tightfit.engine.planning.step import StepShape
from tightfit.engine.residency.heuristics import Candidates
from tightfit.engine.spec.budget import Budget
from tightfit.engine.spec.options import HEURISTICS, MemoryOptions, Strategy

WIDTH, BATCH, WARM_UP = 32, 1024, 2
COLUMNS = {
    "operators": ".0f",
    "evictions": ".0f",
    "step / plain": ".2f",
    "runtime µs per operator": ".1f",
    "µs per eviction": ".1f",
    "of which scoring": ".1f",
}


class OperatorCount(DispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


def timed(step: Callable[[], None]) -> float:
    started = time.perf_counter()
    step()
    return time.perf_counter() - started


def chain(layers: int) -> nn.Module:
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()) for _ in range(layers)]
    for block in blocks:
        # The default would shrink a deep chain's values to denormal numbers, which are slow.
        nn.init.orthogonal_(block[0].weight, gain=1.05)
    return nn.Sequential(*blocks)


def measure(layers: int, args: argparse.Namespace) -> list[float]:
    """The figures of COLUMNS, each a median over steps that alternate with plain ones."""
    torch.manual_seed(0)
    inputs, plain = torch.randn(BATCH, WIDTH), chain(layers)
    plain_optimizer = torch.optim.SGD(plain.parameters(), 1e-4)
    options = MemoryOptions(Strategy("dtr", heuristic=args.heuristic), Budget(share=args.share), device="cpu")
    controller = Controller(options, measure=True, in_own_process=False)
    model = controller.build(lambda: copy.deepcopy(plain))
    controller.attach(model, torch.optim.SGD(model.parameters(), 1e-4), StepShape())

    def forward() -> torch.Tensor:
        return model(inputs).square().mean()

    def plain_step() -> None:
        plain(inputs).square().mean().backward()
        plain_optimizer.step()
        plain_optimizer.zero_grad()

    def fitted_step() -> None:
        controller.backward(forward, last=True)
        controller.step()

    with OperatorCount() as operators:
        plain_step()
    controller.plan(Work([forward]))
    # Every pass makes the same choices, so the evictions are counted in one that is not timed.
    with mock.patch.object(Candidates, "choose", autospec=True, side_effect=Candidates.choose) as searches:
        fitted_step()
    evictions = searches.call_count
    if not evictions:
        raise SystemExit("error: nothing was evicted. Lower --share.")
    rows = []
    for _ in range(WARM_UP + args.steps):
        base = timed(plain_step)
        controller.report.reset()
        total, spent = timed(fitted_step), controller.report.timings()
        runtime = total - base - spent.remat_compute - spent.search
        costs = runtime / operators.count, spent.search / evictions, spent.cost / evictions
        rows.append([operators.count, evictions, total / base, *(1e6 * cost for cost in costs)])
    controller.close()
    return [statistics.median(column) for column in zip(*rows[WARM_UP:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=150, help="N")
    parser.add_argument("--share", type=float, default=0.5)
    parser.add_argument("--heuristic", choices=HEURISTICS, default="dtr_eq")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    small, large = measure(args.layers, args), measure(10 * args.layers, args)
    rows = [["layers", *COLUMNS], ["---"] * (len(COLUMNS) + 1)]
    for layers, figures in ((args.layers, small), (10 * args.layers, large)):
        rows.append([str(layers), *map(format, figures, COLUMNS.values())])
    rows.append(["growth", *(f"{after / before:.2f}x" for before, after in zip(small, large, strict=True))])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
