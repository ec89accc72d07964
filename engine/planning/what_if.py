"""Replay an operator log offline at any budget and heuristic, through the eviction code that training runs.

python -m tightfit.engine.planning.what_if RUN/operators.jsonl
"""

import argparse
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from ..residency.plan import Plan
from ..residency.trace import SMALLEST_MOVED, Kind, Operator, Storage, Trace
from ..spec.budget import format_bytes
from ..spec.errors import ConfigError
from ..spec.options import HEURISTICS
from .costs import FREE
from .operator_log import read_log
from .simulator import simulate

_SHARES = [tenths / 10 for tenths in range(10, 0, -1)]


@dataclass(frozen=True)
class Replay:
    status: str  # ok, out of memory or thrashing
    peak: int
    overhead: float  # all compute, as a multiple of the log's own
    evaluations: int

    def __str__(self) -> str:
        return f"{self.overhead:.2f}" if self.status == "ok" else self.status


def replay(trace: Trace, heuristic: str, share: float, max_recompute: float = 1.0) -> Replay:
    """``share`` is of the log's own peak. Masks are kept as bits where that is faster, as they are in training."""
    limit = share * simulate(trace, Plan("none"), FREE).peak
    plan = Plan("dtr", recorded=None, heuristic=heuristic, max_recompute=max_recompute, limit=limit)
    replays = [_replay(trace, replace(plan, packs_masks=packs)) for packs in trace.packings]
    return min(replays, key=lambda result: (result.status != "ok", result.overhead))


def _replay(trace: Trace, plan: Plan) -> Replay:
    outcome = simulate(trace, plan, FREE)
    status = "out of memory" if outcome.forced_bytes or outcome.peak > plan.limit else "ok"
    status = "thrashing" if status == "ok" and not outcome.finished else status
    packing = sum(op.packing.seconds for op in trace.operators if op.packing) / trace.seconds if plan.packs_masks else 0
    return Replay(status, outcome.peak, 1 + outcome.recompute + packing, outcome.evaluations)


def chain(layers: int) -> Trace:
    """The paper's linear network: equal tensors, equal operators, and a backward that reads each layer's input."""
    storages = [Storage(SMALLEST_MOVED, Kind.ACTIVATION if index else Kind.INPUT) for index in range(2 * layers + 1)]
    forward = [Operator("layer", (i,), makes=(i + 1,), needs=(i,), seconds=1) for i in range(layers)]
    backward = []
    for step in range(layers):
        reads = (layers - 1 - step, layers + step)
        backward.append(Operator("gradient", reads, makes=(layers + step + 1,), frees=reads, seconds=1, backward=True))
    return Trace(storages, forward + backward)


def table(trace: Trace, max_recompute: float = 1.0) -> str:
    """Compute overhead by share and heuristic, in Markdown."""
    rows = [["share", *HEURISTICS], ["---"] * (len(HEURISTICS) + 1)]
    rows += [[f"{s:.0%}", *(str(replay(trace, h, s, max_recompute)) for h in HEURISTICS)] for s in _SHARES]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path, help="written by strategy.save_log=true")
    parser.add_argument("--max-recompute", type=float, default=1.0, help="replay time past which a run is thrashing")
    arguments = parser.parse_args()
    try:
        trace = read_log(arguments.log)
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    constants = sum(trace.storages[index].nbytes for index in trace.persistent)
    widest = max(sum(trace.storages[i].nbytes for i in (*op.reads, *op.makes)) for op in trace.operators)
    print(
        f"peak {format_bytes(replay(trace, 'lru', 1.0).peak)}, constants {format_bytes(constants)}, "
        f"largest operator {format_bytes(widest)}, compute {trace.seconds:.3g} s\n"
    )
    print(table(trace, arguments.max_recompute))
    return 0


if __name__ == "__main__":
    sys.exit(main())
