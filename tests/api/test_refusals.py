"""A size holds, or is refused with a figure that holds. Each run is a fork of one fresh process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import sized_scripts

from tightfit.engine.spec.budget import MIB


@pytest.fixture(scope="module")
def apart():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), sized_scripts.warm_up) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.mark.slow
def test_a_scripts_own_checkpoint_keeps_to_the_budget(apart):
    apart(sized_scripts.keeps_to, sized_scripts.saving_and_loading, 220 * MIB)


@pytest.mark.parametrize(
    "script",
    [
        sized_scripts.wide_activations,
        sized_scripts.long_validation,
        pytest.param(sized_scripts.large_update_by_script, marks=pytest.mark.slow),
        pytest.param(sized_scripts.large_update_by_fitted, marks=pytest.mark.slow),
    ],
)
def test_the_figure_in_a_refusal_is_enough(apart, script):
    apart(sized_scripts.refused_and_then_enough, script, 250 * MIB)


def test_an_overrun_is_noticed_though_an_earlier_run_went_as_high(apart):
    apart(sized_scripts.keeps_to, sized_scripts.ignoring_its_budget, 100 * MIB)
    with pytest.raises(AssertionError, match="the peak was"):
        apart(sized_scripts.keeps_to, sized_scripts.ignoring_its_budget, 32 * MIB)
