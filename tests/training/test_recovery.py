"""An error costs no finished step, and a checkpoint never holds a part of one."""

from functools import partial

import pytest
import torch
from toy_faults import KillsItsWorker, Spoiled, spoiled_data
from toy_jobs import assert_identical, metric, mlp, noisy, result_of, run, run_apart, toy, trained, weights

from tightfit.engine.batches.iterator import Window
from tightfit.engine.spec.errors import BudgetTooSmall


@pytest.mark.parametrize(
    ("fault", "keys", "step"),
    [
        ({"train": 17}, {}, 4),
        ({"train": 17}, {"workers": 1}, 4),
        ({"train": 19}, {"accumulate": 2, "batch_size": 2}, 4),
        ({"val": 5}, {}, 6),
    ],
)
def test_an_error_in_the_data_saves_the_finished_steps(tmp_path, monkeypatch, capsys, fault, keys, step):
    monkeypatch.setattr(Window.read_ahead, "__defaults__", (1,))  # so that a step reads between its passes
    job = partial(noisy, steps=None, epochs=2, shuffle=False, data=spoiled_data, **keys)
    result = run(job(tmp_path / "failed", data=partial(spoiled_data, **fault)))
    assert result.exit_code == 1 and "OSError: sample" in result.error and "Step " in result.error
    assert "toy_faults.py" in capsys.readouterr().err
    assert_identical(trained(job(tmp_path / "resumed", resume=tmp_path / "failed")), trained(job(tmp_path / "whole")))
    assert metric(tmp_path / "resumed", "val_loss") == metric(tmp_path / "whole", "val_loss")
    assert f"Step {step} is saved" in result.error


def test_a_killed_worker_costs_no_finished_step(tmp_path):
    assert run_apart(toy(tmp_path / "failed", data=KillsItsWorker, steps=6, workers=1)) == [1]
    result = result_of(tmp_path / "failed")
    assert result["steps"] >= 1 and f"Step {result['steps']} is saved" in result["error"]
    resumed = trained(toy(tmp_path / "resumed", steps=6, resume=tmp_path / "failed"))
    assert_identical(resumed, trained(toy(tmp_path / "whole", steps=6)))


def test_a_label_that_the_loss_cannot_take_saves_the_finished_steps(tmp_path):
    points = Spoiled()
    points.labels[17] = 99
    result = run(toy(tmp_path / "failed", data=lambda: points, steps=6))
    assert result.exit_code == 1 and "Step 4 is saved" in result.error
    resumed = trained(toy(tmp_path / "resumed", steps=6, resume=tmp_path / "failed"))
    assert_identical(resumed, trained(toy(tmp_path / "whole", steps=6)))


def test_an_error_in_one_processs_data_is_saved_by_all(tmp_path):
    job = partial(toy, steps=6, batch_size=2, data=spoiled_data)
    assert run_apart(job(tmp_path / "failed", data=partial(spoiled_data, train=19)), processes=2) == [1, 1]
    assert "sample 19" in result_of(tmp_path / "failed")["error"]
    resumed = trained(job(tmp_path / "resumed", accumulate=2, resume=tmp_path / "failed"))
    trained(job(tmp_path / "whole", accumulate=2))
    torch.testing.assert_close(resumed, weights(tmp_path / "whole"))


def test_a_refusal_halfway_through_an_update_saves_nothing_of_it(tmp_path, capsys):
    class Halfway(torch.optim.RMSprop):
        def step(self):
            weight = self.param_groups[0]["params"][0]
            if self.state[weight].get("step") == 3 and weight.shape == mlp()[0].weight.shape:
                weight.data.add_(1)
                raise BudgetTooSmall("budget is too small.", 123456789)
            super().step()

    result = run(toy(tmp_path, optimizer=Halfway, save_every=2))
    assert result.exit_code == 3 and "Step 2 is saved" in result.error
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000002"]
    assert "during its update" in capsys.readouterr().err


def test_an_error_in_the_schedule_saves_the_finished_steps(tmp_path):
    result = run(toy(tmp_path, scheduler=lambda: lambda step, total: [1.0, 0.5][step]))
    assert result.exit_code == 1 and "IndexError" in result.error and "Step 2 is saved" in result.error


def test_weights_that_cannot_be_saved_leave_a_checkpoint(tmp_path):
    def model():
        built = mlp()
        built.register_state_dict_pre_hook(lambda *_: 1 / 0)
        return built

    result = run(toy(tmp_path / "failed", model=model))
    assert result.exit_code == 1 and "Step 4 is saved" in result.error
    assert_identical(trained(toy(tmp_path / "resumed", resume=tmp_path / "failed")), trained(toy(tmp_path / "whole")))


def test_the_weights_are_written_though_the_last_checkpoint_is_refused(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise BudgetTooSmall("budget is too small.", 2**30)

    whole = trained(toy(tmp_path / "whole"))
    monkeypatch.setattr("tightfit.engine.training.recovery.save_session", refuse)
    result = run(toy(tmp_path / "run"))
    assert (result.exit_code, result.minimum_budget_bytes) == (3, 2**30) and "run/weights" in result.error
    assert_identical(weights(tmp_path / "run"), whole)
