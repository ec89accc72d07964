"""CPU seconds to trace and to plan ever longer steps, of an unrolled LSTM and of a deep transformer.

    python benchmarks/planning.py [--operators 50000]

Each step is planned for half of its memory: on this CPU, and on a described GPU whose RAM holds a quarter. A solve
includes the minimum budget. Exits with 1 if one takes over 20 s, or if the longest step's grows faster than the step.
"""

import argparse
import sys
import time
from dataclasses import replace

import torch
from torch import Tensor, nn

from tightfit.engine import fit
from tightfit.engine.control.budget import ProcessBudget
from tightfit.engine.control.decision import decide
from tightfit.engine.planning.costs import Costs
from tightfit.engine.spec.budget import parse_budget
from tightfit.engine.strategies.problem import Problem

LIMIT_SECONDS, NOISE, WIDTH = 20.0, 1.25, 128
GPU = Costs(upload=24e9, download=24e9, stream=24e9, memory=900e9, flops=160e12, overlaps=True, disk=3e9)


class Unrolled(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(WIDTH, WIDTH)

    def forward(self, inputs: Tensor) -> Tensor:
        state = None
        for row in inputs:
            state = self.cell(row, state)
        return state[0]


def lstm(operators: int) -> tuple[nn.Module, Tensor]:
    return Unrolled(), torch.randn(operators // 35, 64, WIDTH)


def transformer(operators: int) -> tuple[nn.Module, Tensor]:
    layers = (nn.TransformerEncoderLayer(WIDTH // 2, 2, WIDTH, 0.0, norm_first=True) for _ in range(operators // 62))
    return nn.Sequential(*layers), torch.randn(32, 4, WIDTH // 2)


def traced(model: nn.Module, inputs: Tensor) -> tuple[Problem, float]:
    """The planner's problem, and the seconds of the first step, which traces and plans it."""
    with fit(model, torch.optim.AdamW(model.parameters(), 1e-5), "50%", device="cpu") as fitted:
        started = time.process_time()
        fitted.step(lambda inputs: model(inputs).square().mean(), inputs)
        return fitted._controller.limits.decision.problem, time.process_time() - started


def solve_seconds(problem: Problem, costs: Costs) -> float:
    share_bytes, started = problem.ordinary.peak / 2, time.process_time()
    decide(replace(problem, costs=costs), parse_budget("50%"), ProcessBudget(2**50), share_bytes, 0)
    return time.process_time() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--operators", type=int, default=50_000, help="of the longest step")
    longest, is_met = parser.parse_args().operators, True
    torch.set_num_threads(1)
    print(
        "| model | operators | first step, with its trace and plan | solve, CPU | solve, GPU |\n|---|---|---|---|---|"
    )
    for build in (lstm, transformer):
        each = []  # seconds for an operator, in the slower solve
        for operators in (longest // 4, longest // 2, longest):
            problem, first = traced(*build(operators))
            on_cpu = solve_seconds(problem, problem.costs)
            on_gpu = solve_seconds(problem, replace(GPU, host_bytes=problem.ordinary.peak / 4))
            count = len(problem.one_pass.operators)
            print(f"| {build.__name__} | {count:,} | {first:.1f} s | {on_cpu:.1f} s | {on_gpu:.1f} s |", flush=True)
            each.append(max(on_cpu, on_gpu) / count)
        is_met &= max(on_cpu, on_gpu) <= LIMIT_SECONDS and each[-1] <= NOISE * max(each[:-1])
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
