import pytest

from tightfit.engine.training import schedules
from tightfit.engine.training.loss_scale import LossScale


def test_cosine_warms_up_falls_and_stays():
    factor = schedules.cosine(warmup_steps=4, final_factor=0.2)
    assert [factor(step, 14) for step in (0, 3, 4, 9, 14, 99)] == pytest.approx([0.25, 1, 1, 0.6, 0.2, 0.2])


def test_step_falls_every_so_many_steps():
    assert [schedules.step(3, 0.5)(step, 9) for step in (0, 2, 3, 7)] == [1, 1, 0.5, 0.25]


def test_the_loss_scale_forgives_one_overflow_between_growths():
    scale = LossScale()
    for overflowed in [True] + [False] * 999:
        scale.update(overflowed)
    assert scale.value == 2**16
    for overflowed, expected in [(False, 2**17), (True, 2**17), (True, 2**16)]:
        scale.update(overflowed)
        assert scale.value == expected


@pytest.mark.parametrize(("value", "overflowed"), [(1.0, True), (2.0**32, False)])
def test_the_loss_scale_stays_in_its_range(value, overflowed):
    scale = LossScale(value)
    for _ in range(1000):
        scale.update(overflowed)
    assert scale.value == value


@pytest.mark.parametrize("warmup", [3, 0.1, 0.09])
def test_linear_warms_up_over_a_count_or_a_share(warmup):
    factor = schedules.linear(warmup)
    assert [factor(step, 30) for step in (0, 2, 3, 12, 30)] == pytest.approx([1 / 3, 1, 1, 2 / 3, 0])
