from functools import partial

import pytest
import torch
from torch.nn import functional as F
from toy_jobs import SGD, Points, assert_close, assert_identical, memory, metric, mlp, toy, trained

from tightfit.engine.adascale.optimizer import AdaScale
from tightfit.engine.spec.job import AdaScaleOptions
from tightfit.engine.training import schedules

scaled = partial(toy, adascale=AdaScaleOptions(), accumulate=3, data=partial(Points, 48))


@pytest.mark.parametrize("microbatches", [1, 3])
def test_the_loop_agrees_with_the_optimizer_for_own_loops(tmp_path, microbatches):
    torch.manual_seed(0)
    model, points, gains = mlp(), Points(48), []
    optimizer = AdaScale(SGD(model.parameters()), num_gradients_to_accumulate=3)
    for window in torch.arange(48).view(4, 3, 4):
        for rows in window:
            (F.cross_entropy(model(points.inputs[rows]), points.labels[rows]) / 3).backward()
        gains.append(optimizer.gain())
        optimizer.step()
        optimizer.zero_grad()
    assert_close(trained(scaled(tmp_path, microbatches=microbatches)), model.state_dict())
    assert metric(tmp_path, "gain") == pytest.approx(gains, rel=1e-5) and min(gains) > 1


@pytest.mark.parametrize("options", [memory("offload", slices=2), memory("checkpoint")], ids=["offload", "checkpoint"])
def test_a_strategy_changes_neither_gain_nor_weights(tmp_path, options):
    assert_identical(trained(scaled(tmp_path / "a", memory=options)), trained(scaled(tmp_path / "b")))
    assert metric(tmp_path / "a", "gain") == metric(tmp_path / "b", "gain")


def test_the_schedule_and_the_end_follow_scale_invariant_steps(tmp_path):
    trained(scaled(tmp_path, steps=None, invariant_steps=12, scheduler=partial(schedules.step, 1, 0.9)))
    gains = metric(tmp_path, "gain")
    assert sum(gains[:-1]) < 12 <= sum(gains) and len(gains) < 12
    assert metric(tmp_path, "lr") == pytest.approx([0.1 * 0.9 ** int(sum(gains[:n])) for n in range(len(gains))])


def test_outrunning_the_schedule_is_pointed_out(tmp_path, capsys):
    trained(scaled(tmp_path, steps=8, scheduler=schedules.cosine))
    assert "invariant_steps=8" in capsys.readouterr().err


def test_a_last_window_of_one_batch_keeps_the_gain(tmp_path):
    trained(scaled(tmp_path, data=partial(Points, 14), steps=2))
    first, second = metric(tmp_path, "gain")
    assert first == second > 1


def test_the_loss_scale_does_not_reach_the_gain_and_a_skipped_step_does_not_count(tmp_path):
    keys = {"loss": lambda: lambda out, y: 40 * F.cross_entropy(out, y), "optimizer": partial(SGD, lr=0.0)}
    same_window = partial(scaled, data=partial(Points, 12), steps=10, **keys)
    trained(same_window(tmp_path / "half", precision="fp16"))
    trained(same_window(tmp_path / "full"))
    skipped = metric(tmp_path / "half", "skipped").index(False)
    assert skipped > 0 and metric(tmp_path / "half", "invariant_step")[skipped - 1] == 0
    assert metric(tmp_path / "half", "gain")[-1] == pytest.approx(metric(tmp_path / "full", "gain")[-1], rel=1e-2)
