"""What five libraries' own training takes at a third of its tensors' memory, and whether its result is the same.

    python benchmarks/trainers.py [--pairs 4] [--rows dpo vit] [--budget 33%] [--toy]

It needs the `benchmarks` extra. Each runs with and without `fit`, taking steps in turns, and a slowdown is the median
ratio of those. Where the share is refused, the row is for the least one, and names the operator that needs the most.
"""

import argparse
import hashlib
import os
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from statistics import median

from library_loops import LOOPS
from turns import loops_in_turns

WARM_UP = 4  # steps: two are traced, one more where a loss runs in tiles, and the next is planned
MIB = 2**20


@dataclass
class Outcome:
    weights: str  # a digest
    peak_bytes: int
    tensor_share: float | None = None  # the tensors' measured peak, over the one that plain training has in the trace
    steps: str = ""


def train(name: str, steps: int, is_toy: bool, budget: str | None, end_step: Callable[[], None]) -> Outcome | str:
    """Returns the message, if the budget is refused."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from tightfit.engine import BudgetTooSmall, fit
    from tightfit.engine.memory.process import peak_resident_bytes

    torch.manual_seed(0)
    try:
        with fit(budget=budget, device="cpu") if budget else nullcontext() as block:
            with register_optimizer_step_post_hook(lambda *_: end_step()):
                model = LOOPS[name].run(steps, is_toy)
            digest = hashlib.sha256()
            for tensor in model.state_dict().values():
                digest.update(tensor.clone().numpy())
            outcome = Outcome(digest.hexdigest(), peak_resident_bytes())
            if block:
                controller, result = block._controller, block._tally.result()
                outcome.tensor_share = result.tensor_peak_bytes / controller.limits.decision.problem.plain.ordinary.peak
                outcome.steps = f"{result.planned_steps} of {result.steps}"
    except BudgetTooSmall as refusal:
        return str(refusal)
    return outcome


def measure(name: str, budget: str, pairs: int, is_toy: bool, obstacle: str = "") -> bool:
    """Print the row, and say whether the result was the same."""
    loops = (partial(train, name, WARM_UP + pairs, is_toy, each) for each in (None, budget))
    seconds, plain, ours = loops_in_turns(*loops)
    if isinstance(ours, str):
        found = re.search(r"as a share, (\d+%).* largest unit, (.*), needs (\d+%) for one operator \((.*?)\)", ours)
        if obstacle or found is None:
            raise SystemExit(f"{name}: {ours}")
        return measure(name, found[1], pairs, is_toy, f"`{found[4]}` in `{found[2]}` needs {found[3]}")
    timed, is_exact = seconds[WARM_UP:], ours.weights == plain.weights
    cells = [
        LOOPS[name].label,
        budget,
        f"{ours.tensor_share:.0%}",
        f"{ours.peak_bytes // MIB} / {plain.peak_bytes // MIB}",
        f"{median(before for before, _ in timed):.2f}",
        f"{median(after / before for before, after in timed):.2f}x",
        ours.steps,
        "yes" if is_exact else "NO",
        obstacle,
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return is_exact


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=4)
    parser.add_argument("--rows", nargs="+", choices=LOOPS, default=list(LOOPS))
    parser.add_argument("--budget", default="33%")
    parser.add_argument("--toy", action="store_true", help="tiny models, to try the benchmark itself")
    args = parser.parse_args()
    os.environ.setdefault("TQDM_DISABLE", "1")
    headings = ["training", "budget", "tensors", "process MiB, with / without", "plain step, s", "slowdown"]
    headings += ["planned steps", "same bits", "largest operator, where a third is refused"]
    print(f"| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    are_exact = [measure(name, args.budget, args.pairs, args.toy) for name in args.rows]
    raise SystemExit(not all(are_exact))


if __name__ == "__main__":
    main()
