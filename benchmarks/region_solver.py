"""Time both region solvers on a long model. Exits with 1 if a solve takes 2 s or more.

python benchmarks/region_solver.py [--regions 500]
"""

import argparse
import random
import sys
import time
from itertools import product

from tightfit.engine.planning.region.problem import Region, RegionChoice, RegionProblem, Weight
from tightfit.engine.planning.region.simulator import simulate_syn
from tightfit.engine.planning.region.solver import lowest_peak, solve
from tightfit.engine.spec.budget import MIB

LIMIT_SECONDS = 2.0


def long_model(count: int, uniform: bool) -> RegionProblem:
    """Blocks whose activations pile up through forward, with the first and the last sharing a weight."""
    rng = random.Random(0)
    tied = Weight("tied", 200 * MIB, 200 * MIB)
    regions, activations = [], 0
    for index in range(count):
        size, seconds = (32 * MIB, 2e-3) if uniform else (rng.randint(MIB, 64 * MIB), rng.uniform(1e-3, 4e-3))
        activations += 8 * MIB
        weights = (Weight(index, size, size), *([tied] if index in (0, count - 1) else []))
        regions.append(Region(weights, seconds, 2 * seconds, activations, activations + 16 * MIB))
    return RegionProblem(tuple(regions), 12e9, 12e9)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--regions", type=int, default=500)
    count = parser.parse_args().regions
    print("| blocks | aim, from lowest to plain peak | solver | offloaded | predicted slowdown | solve |")
    print("|---|---|---|---|---|---|")
    slowest = 0.0
    for uniform, share, solver in product((True, False), (0.0, 0.1, 0.5, 0.9), ("syn", "asyn")):
        problem = long_model(count, uniform)
        lowest, plain = lowest_peak(problem), simulate_syn(problem, [RegionChoice()] * count).peak_bytes
        start = time.perf_counter()
        plan = solve(problem, lowest + int(share * (plain - lowest)), solver)
        seconds = time.perf_counter() - start
        slowest = max(slowest, seconds)
        offloaded = sum(choice.need_offload for choice in plan.choices)
        print(
            f"| {'equal' if uniform else 'mixed'} | {share:.0%} | {solver} | {offloaded} "
            f"| {plan.step_seconds / plan.compute_seconds:.2f}x | {seconds:.2f} s |"
        )
    print(f"\nSlowest solve of {count} regions: {slowest:.2f} s (limit {LIMIT_SECONDS:g} s).")
    return int(slowest >= LIMIT_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
