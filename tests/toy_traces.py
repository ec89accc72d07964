"""Traces written down by hand, so that planners are tested with no model and no clock."""

import random

from tightfit.engine.planning.costs import Costs
from tightfit.engine.planning.step import StepShape, early_parameters
from tightfit.engine.residency.trace import GRADIENT_READY, Kind, Operator, Parameter, Storage, Trace
from tightfit.engine.spec.options import Strategy
from tightfit.engine.strategies.problem import Problem

MIB = 2**20
GPU = Costs(upload=25e9, download=25e9, stream=25e9, memory=1e12, flops=1e14, overlaps=True)
CPU = Costs(upload=8e9, download=2e9, stream=3e9, memory=2e10, flops=1e11)


def stack(layers=8, width=64 * MIB, weight=32 * MIB, product=2e-3, trained=True, seed=None):
    """Each layer is a costly product, a cheap activation function and a sum, and saves all three for backward.

    A seed varies the sizes and the times.
    """
    source = random.Random(seed)
    vary = (lambda x: x) if seed is None else (lambda x: type(x)(x * source.choice((0.1, 0.5, 1, 1, 3))))
    storages = [Storage(vary(weight), Kind.WEIGHT, f"w{unit}", (unit,)) for unit in range(layers)]
    operators, saved = [], []

    def run(name, reads, seconds, unit, nbytes=None, kind=Kind.ACTIVATION, backward=False, frees=()):
        storages.append(Storage(nbytes or vary(width), kind, name))
        made, needs = (len(storages) - 1,), None if backward else reads
        operators.append(
            Operator(name, reads, (), made, frees, needs=needs, seconds=vary(seconds), unit=unit, backward=backward)
        )
        return made[0]

    storages.append(Storage(width, Kind.INPUT))
    x = len(storages) - 1
    for unit in range(layers):
        y = run("product", (x, unit), product, unit)
        z = run("activation", (y,), product / 50, unit)
        saved.append((x, y, z))
        x = run("sum", (x, z), product / 50, unit)
    flowing = run("loss", (x,), product / 50, layers - 1, backward=True, frees=(x,))
    for unit, (x, y, z) in reversed(list(enumerate(saved))):
        inner = run("dsum", (flowing, z), product / 50, unit, backward=True, frees=(flowing, z))
        outer = run("dactivation", (inner, y), product / 50, unit, backward=True, frees=(inner, y))
        flowing = run("dinput", (outer, unit), product, unit, backward=True)
        gradient = run("dweight", (outer, x), product, unit, storages[unit].nbytes, Kind.GRADIENT, True)
        operators[-1].frees = (outer, *[x] * (unit > 0), *[gradient] * (not trained))
        if trained:
            operators.append(
                Operator(GRADIENT_READY, (gradient,), frees=(gradient,), unit=unit, backward=True, parameter=unit)
            )
    operators[-1].frees += (flowing,)
    parameters = [
        Parameter(unit, storages[unit].nbytes, (storages[unit].nbytes,) * 2) for unit in range(layers) if trained
    ]
    return Trace(storages, operators, [f"layer {unit}" for unit in range(layers)], parameters)


def problem_of(trace, costs=GPU, **shape):
    early = set() if shape.get("whole_gradients") else early_parameters([trace])
    return Problem(trace, StepShape(**shape), early, costs, Strategy())
