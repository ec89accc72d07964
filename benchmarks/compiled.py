"""Tightfit beside torch.compile's own `activation_memory_budget`, at equal memory.

    python benchmarks/compiled.py [--workload gpt] [--batch-size 4] [--budgets 0.5 0.2] [--pairs 10] [--whole]
    python benchmarks/compiled.py --device cuda --workload llama1b

Both sides compile each block, or with --whole the model. For each setting of `activation_memory_budget`, PyTorch's
allocator says what share of the tensors' peak is left, and `fit` gets that share as its budget. The two then take steps
in turns, each in a process of its own, and the figure is the median ratio of their times. Below 1, Tightfit is faster.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import accumulate
from statistics import median

import torch
import workloads
from peers import blocks_of, loss_of
from torch.utils.data import DataLoader
from turns import in_turns

from tightfit.engine import fit
from tightfit.engine.compat.memory import set_compiler_memory_budget

WARM_UP = 4


@contextmanager
def training(args: argparse.Namespace, kept: float, share: float | None = None) -> Iterator[Callable[[], int]]:
    """Gives a function that takes a step, and returns the bytes of the weights and the optimizer's state."""
    torch.compiler.reset()
    set_compiler_memory_budget(kept)
    torch.manual_seed(0)
    device = torch.device(args.device)
    model = workloads.build_model(args.workload, args.device).to(device)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-4, fused=True)
    batch = next(iter(DataLoader(workloads.build_data(args.workload), args.batch_size)))
    for module in [model] if args.whole else blocks_of(model):
        module.compile()

    def forward() -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=args.workload in workloads.LLAMAS):
            return loss_of(model, batch, device)

    def step() -> int:
        if fitted:
            loss = fitted.step(forward)
        else:
            (loss := forward()).backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()
        states = (tensor for state in optimizer.state.values() for tensor in state.values())
        return sum(tensor.nbytes for tensor in (*model.parameters(), *states))

    with fit(model, optimizer, share) if share else nullcontext() as fitted:
        yield step


def tensor_peak(args: argparse.Namespace, kept: float) -> int:
    with training(args, kept) as step:
        lasting = step()
        if args.device != "cpu":
            torch.cuda.reset_peak_memory_stats()
            step()
            return torch.cuda.max_memory_allocated()
        with torch.profiler.profile(profile_memory=True) as profile:
            step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return lasting + max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", default="gpt")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--budgets", type=float, nargs="+", default=[0.5, 0.2])
    parser.add_argument("--pairs", type=int, default=10)
    parser.add_argument("--whole", action="store_true")
    args = parser.parse_args()
    whole, peaks = tensor_peak(args, 1.0), {kept: tensor_peak(args, kept) for kept in args.budgets}
    torch.cuda.empty_cache()
    print(f"{args.workload}, compiled: the tensors peak at {whole / 2**20:.0f} MiB\n")
    print("| activation_memory_budget | MiB | share | its seconds | Tightfit's seconds | ratio |\n" + "|---" * 6 + "|")
    for kept, peak in peaks.items():
        ways = partial(training, args, kept), partial(training, args, 1.0, min(peak / whole, 1.0))
        pairs = in_turns(*ways, args.pairs, WARM_UP)
        theirs, ours = map(median, zip(*pairs, strict=True))
        ratio = median(second / first for first, second in pairs)
        print(
            f"| {kept} | {peak / 2**20:.0f} | {peak / whole:.0%} | {theirs:.3f} | {ours:.3f} | {ratio:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
