"""The DTR paper's two findings, replayed offline through the eviction code that training runs.

    python benchmarks/dtr_findings.py

1. On logs of real models, the lowest share of the log's peak that each heuristic reaches without thrashing.
2. On a chain of N layers with room for 2 sqrt(N) tensors, the compute overhead, which should not grow with N.

Prints two Markdown tables. A log holds measured operator times, so the first differs a little from run to run.
"""

import argparse
import math
import subprocess
import sys
import tempfile
from pathlib import Path

from tightfit.engine.planning.operator_log import read_log
from tightfit.engine.planning.what_if import chain, replay
from tightfit.engine.residency.trace import SMALLEST_MOVED, Trace
from tightfit.engine.spec.options import HEURISTICS

MODELS = ("resnet32", "densenet100", "unet", "treelstm")
CHAIN_RECOMPUTE = 4.0


def record(model: str, folder: Path) -> Trace:
    """A log that is already in the folder is used again."""
    log = folder / model / "operators.jsonl"
    if not log.exists():
        keys = [f"model={model}", "strategy=dtr", "strategy.save_log=true", "device=cpu", f"hydra.run.dir={model}"]
        command = [sys.executable, "-m", "tightfit.launcher", "plan", *keys]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"launch plan model={model} failed:\n{done.stdout}{done.stderr}")
    return read_log(log)


def lowest_share(trace: Trace, heuristic: str, stride: int, max_recompute: float) -> str:
    """Go down until two shares in a row fail: less room does not always mean more replays."""
    lowest, failures = "none", 0
    for percent in range(100 - stride, 0, -stride):
        outcome = replay(trace, heuristic, percent / 100, max_recompute)
        if outcome.status == "ok":
            lowest, failures = f"{percent}% ({outcome.overhead:.2f}x)", 0
        elif (failures := failures + 1) == 2:
            break
    return lowest


def chain_row(layers: int) -> list[object]:
    trace, tensors = chain(layers), math.ceil(2 * math.sqrt(layers))
    # Half a tensor more, so that rounding the share cannot take a whole one away.
    share = (tensors + 0.5) * SMALLEST_MOVED / replay(trace, "lru", 1.0).peak
    return [layers, tensors, *(replay(trace, heuristic, share, CHAIN_RECOMPUTE) for heuristic in HEURISTICS)]


def print_row(cells: list[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_head(title: str, *columns: str) -> None:
    print(f"{title}\n")
    print_row([*columns, *HEURISTICS])
    print_row(["---"] * (len(columns) + len(HEURISTICS)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="*", default=MODELS)
    parser.add_argument("--layers", nargs="*", type=int, default=[64, 256, 1024])
    parser.add_argument("--stride", type=int, default=5, help="percent between the shares that are tried")
    parser.add_argument("--max-recompute", type=float, default=1.0, help="replay time past which a run is thrashing")
    parser.add_argument("--logs", type=Path, help="keep the logs in this folder, and reuse those in it")
    args = parser.parse_args()

    print_head(f"Lowest share within {1 + args.max_recompute:g}x the compute, and its overhead:", "model", "operators")
    with tempfile.TemporaryDirectory(prefix="dtr-logs-") as scratch:
        folder = args.logs or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for model in args.models:
            trace = record(model, folder)
            shares = [lowest_share(trace, heuristic, args.stride, args.max_recompute) for heuristic in HEURISTICS]
            print_row([model, len(trace.operators), *shares])

    title = f"\nCompute overhead of a chain in 2 sqrt(N) tensors (thrashing is past {1 + CHAIN_RECOMPUTE:g}x):"
    print_head(title, "layers", "tensors")
    for layers in args.layers:
        print_row(chain_row(layers))


if __name__ == "__main__":
    main()
