"""A layout is a function of its choices, and its memory is the simulator's."""

import random

import numpy as np
import pytest
from toy_traces import CPU, GPU, problem_of, stack

from tightfit.engine.planning.joint import serial
from tightfit.engine.planning.joint.layout import Layout, Way
from tightfit.engine.planning.joint.replays import Replays
from tightfit.engine.residency.plan import Plan


def chosen_at_random(problem, seed):
    source, costs = random.Random(seed), problem.costs
    layout = Layout(problem.step, costs, Replays(problem.step, costs), workspace=False, fetches_state=costs.overlaps)
    untouched = layout.memory.copy()
    for _ in range(30):
        gap = source.choice([gap for gap in layout.changed if gap.is_current and not gap.way])
        way = Way.REPLAY if layout.replay_of(gap) and source.random() < 0.7 else Way.TRANSFER
        layout.choose(gap, way)
    return layout, untouched


@pytest.mark.parametrize("seed", range(5))
def test_taking_every_choice_back_leaves_no_trace(seed):
    layout, untouched = chosen_at_random(problem_of(stack(seed=seed), GPU), seed)
    assert layout.recorded and layout.uploads.any()
    while layout.chosen:
        layout.keep(random.Random(seed).choice(list(layout.chosen)))
    assert np.array_equal(layout.memory, untouched)
    assert not (layout.recorded or layout.uploads.any() or layout.downloads.any() or layout.replay_seconds.any())


@pytest.mark.parametrize("seed", range(5))
def test_the_simulator_needs_no_more_than_the_layouts_peak(seed):
    problem = problem_of(stack(seed=seed), CPU)
    layout, _ = chosen_at_random(problem, seed)
    plan = Plan("auto", frozenset(problem.early), recorded=set(layout.recorded))
    serial.schedule(layout, int(layout.memory.max()), plan)
    assert problem.simulate(plan).peak <= layout.memory.max()
