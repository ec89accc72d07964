"""Models, optimizers, batches and budgets, composed at random: every strategy trains to a plain loop's bits.

Each test has a seed of its own, and together they use every layer, optimizer and container. To search further, give
the programs per test, and another seed:

    TIGHTFIT_EXAMPLES=100 TIGHTFIT_SEED=1 pytest tests/properties

Hypothesis shrinks a failure and prints it. Paste its arguments into a call of ``check`` to keep it as a test.
"""

import itertools
import os
import random
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from properties.layers import LARGE_LAYERS, LAYERS
from properties.programs import CONTAINERS, OPTIMIZERS, Program, around_the_script, by_fitted_step, plainly, train
from row_chains import noting_sweeps

from tightfit.engine import BudgetTooSmall, Unsupported
from tightfit.engine.runtime.tiling import rule
from tightfit.engine.spec.options import HEURISTICS, SOLVERS

EXAMPLES, SEED = os.environ.get("TIGHTFIT_EXAMPLES"), os.environ.get("TIGHTFIT_SEED", "0")
FORMS = {"step": by_fitted_step, "script": around_the_script}
# Those that keep the result exact.
OPTIONS = {
    "auto": {},
    "none": {},
    "checkpoint": {},
    "offload": {"slices": st.integers(1, 3), "checkpoint_activation": st.booleans(), "prefetch": st.integers(0, 2)},
    "region": {"solver": st.sampled_from(SOLVERS)},
    "dtr": {"heuristic": st.sampled_from(HEURISTICS), "max_recompute": st.sampled_from([3.0, 0.1])},
}
WAYS = list(itertools.product(FORMS, OPTIONS))

shape = st.tuples(st.integers(4, 8), st.integers(8, 24))
# The first steps are watched closely. Only later ones, of a shape that has come before, take the fast path.
shapes = st.lists(shape, min_size=2, max_size=3, unique=True).flatmap(
    lambda pool: st.lists(st.sampled_from(pool), min_size=7, max_size=11).filter(lambda run: len(set(run)) > 1)
)
programs = st.builds(
    Program,
    layers=st.lists(st.sampled_from(list(LAYERS)), max_size=3).map(tuple),
    shapes=shapes.map(tuple),
    width=st.sampled_from([32, 50, 64]),
    is_tied=st.booleans(),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    has_groups=st.booleans(),
    has_schedule=st.booleans(),
    container=st.sampled_from(list(CONTAINERS)),
    accumulate=st.sampled_from([1, 1, 2]),
    clip_norm=st.sampled_from([None, None, 0.5]),
    autocast=st.sampled_from([False, False, False, True]),
    validates_every=st.sampled_from([None, None, 3]),
)
shares = st.sampled_from([60, 80, 45, 30, 100, None])


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def train_within(program, form, share, **options):
    """As a user would: after a refusal, again with the share that it names, which a later, larger batch may raise."""
    while True:
        try:
            return train(program, form, budget="auto" if share is None else f"{share}%", **options)
        except BudgetTooSmall as refusal:
            if share is None:
                raise
            named = re.search(r"as a share, (\d+)%", str(refusal))
            assert not named or int(named[1]) > share or share == 100, f"{share}% was refused for less: {refusal}"
            share = int(named[1]) if named and share < 100 else None
        except Unsupported as refusal:
            if "step_in_backward" not in str(refusal) or "step_in_backward" in options:
                raise
            options["step_in_backward"] = False


def check(program, form, strategy, share, options):
    # So that these toy tensors count as large enough for auto to run their operators in tiles.
    with mock.patch.multiple(rule, SMALLEST=2**14, _SMALLEST_TILE=2**12):
        ours = train_within(program, FORMS[form], share, strategy=strategy, **options)
    plain = train(program, plainly, has_fast_path=form == "script")
    torch.testing.assert_close(ours, plain, rtol=0, atol=0, equal_nan=True)


def with_a_hand_of_parts(program, hand, hands):
    """Few draws would miss some layers and optimizers, so they are also dealt out among the tests."""
    optimizer = list(OPTIMIZERS)[(list(OPTIMIZERS).index(program.optimizer) + hand) % len(OPTIMIZERS)]
    container = list(CONTAINERS)[(list(CONTAINERS).index(program.container) + hand) % len(CONTAINERS)]
    dealt = tuple(LAYERS)[hand % hands :: hands]
    return replace(program, layers=program.layers + dealt, optimizer=optimizer, container=container)


@pytest.mark.parametrize(
    ("round_", "examples"), [(0, 2), pytest.param(1, 4, marks=pytest.mark.slow)], ids=["few", "more"]
)
@pytest.mark.parametrize(("form", "strategy"), WAYS)
def test_a_random_program_trains_as_it_does_in_a_plain_loop(form, strategy, round_, examples):
    hand = WAYS.index((form, strategy)) + round_ * len(WAYS) // 2  # The second round gives it the other form's.

    @seed(f"{SEED} {form} {strategy} {round_}")
    @settings(
        max_examples=int(EXAMPLES or examples), database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(
        program=programs.map(lambda program: with_a_hand_of_parts(program, hand, len(WAYS))),
        share=shares,
        options=st.fixed_dictionaries({}, optional=OPTIONS[strategy]),
    )
    def holds(program, share, options):
        check(program, form, strategy, share, options)

    holds()


# A rounding error could tip these to another branch, or they have no gradient but rounding errors.
_SENSITIVE = {"routed", "branch on a value", "batch norm"}


def large_program(large, draw):
    """Some random layers around a large one, on batches of two sizes."""
    layers = [*draw.sample(sorted(LAYERS.keys() - _SENSITIVE), 2), *large]
    draw.shuffle(layers)
    sizes = (draw.randint(7, 8), draw.randint(60, 64)), (draw.randint(5, 6), draw.randint(40, 64))
    return Program(
        tuple(layers),
        (sizes[0], sizes[0], sizes[1], sizes[0], sizes[1]),
        width=16,
        optimizer=draw.choice(["sgd", "nesterov"]),
        container=draw.choice(list(CONTAINERS)),
        accumulate=draw.choice([1, 1, 2]),
        clip_norm=draw.choice([None, None, 0.5]),
        validates_every=draw.choice([None, 3]),
        has_classes_second=not large or draw.random() < 0.5,
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("large", [*LARGE_LAYERS, None])
def test_a_random_program_with_a_large_layer_runs_it_in_tiles(large, form):
    """With no large layer, it is the loss over the second dimension that runs in tiles, and to the same bits."""
    draw, tolerance = random.Random(f"{SEED} {form} {large}"), 1e-4 if large else 0
    for _ in range(int(EXAMPLES or 1)):
        program = large_program([large] * bool(large), draw)
        with mock.patch.multiple(rule, SMALLEST=2**16, _SMALLEST_TILE=2**16), noting_sweeps() as sweeps:
            ours = train_within(program, FORMS[form], 15, split_products=bool(large))
        plain = train(program, plainly, has_fast_path=form == "script")
        torch.testing.assert_close(ours, plain, rtol=tolerance, atol=tolerance, msg=f"{program}: {{}}".format)
        reached = {name for sweep in sweeps for name in sweep}
        if large == "convolutions":
            assert {"convolution", "convolution_backward"} <= reached, program
        else:
            assert ({"mm"} if large else {"nll_loss2d_forward", "nll_loss2d_backward"}) <= reached, program
