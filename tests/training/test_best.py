"""eval_every, keep_best and patience, in one run and across a resume."""

import json
import shutil
from functools import partial

import pytest
from safetensors.torch import load_file
from toy_jobs import Points, assert_identical, memory, metric, noisy, result_of, run, toy, trained, with_validation


def contrary():
    """Validation has other labels, so that training soon makes it worse."""
    val = Points(9)
    val.labels = (val.labels + 1) % 3
    return {"train": Points(), "val": val}


stopping = partial(noisy, data=contrary, steps=40, eval_every=2, keep_best="val_loss", patience=3)


def best(folder):
    return load_file(folder / "best" / "model.safetensors")


def outcome(folder):
    fields = ("steps", "best_step", "best_value", "stopped_early", "val_loss")
    return [result_of(folder)[name] for name in fields], metric(folder, "val_loss"), metric(folder, "loss")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    trained(stopping(folder))
    return folder


def test_validation_is_in_its_steps_line_and_changes_no_weight(tmp_path):
    watched = trained(noisy(tmp_path, data=with_validation, steps=5, eval_every=2))
    assert [value is not None for value in metric(tmp_path, "val_loss")] == [False, True, False, True, True]
    assert metric(tmp_path, "step") == [1, 2, 3, 4, 5] and None not in metric(tmp_path, "loss")
    assert_identical(watched, trained(noisy(tmp_path / "unwatched", data=Points, steps=5)))


def test_the_run_stops_when_patience_ends_and_keeps_the_best_steps_weights(tmp_path, whole):
    result = result_of(whole)
    value, step = min((value, step) for step, value in enumerate(metric(whole, "val_loss"), 1) if value is not None)
    assert (result["best_step"], result["best_value"], result["steps"]) == (step, value, step + 6)
    assert result["stopped_early"]
    assert json.loads((whole / "best.json").read_text()) == {"figure": "val_loss", "step": step, "value": value}
    assert_identical(best(whole), trained(noisy(tmp_path, data=contrary, steps=step)))


def test_a_strategy_keeps_the_same_best_weights(tmp_path, whole):
    trained(stopping(tmp_path, memory=memory("offload", slices=2)))
    assert outcome(tmp_path) == outcome(whole)
    assert_identical(best(tmp_path), best(whole))


def test_a_higher_accuracy_is_better_and_epochs_are_validated_by_default(tmp_path):
    result = run(toy(tmp_path, data=with_validation, steps=18, keep_best="val_accuracy"))
    accuracies = metric(tmp_path, "val_accuracy")[5::6]
    assert result.best_value == max(accuracies) > min(accuracies) and not result.stopped_early


def test_patience_alone_follows_the_loss_and_keeps_no_weights(tmp_path, whole):
    trained(stopping(tmp_path, keep_best=None))
    assert outcome(tmp_path) == outcome(whole) and not (tmp_path / "best").exists()


@pytest.mark.parametrize("in_place", [False, True])
def test_a_resumed_run_stops_where_the_whole_one_does(tmp_path, whole, in_place):
    first = tmp_path / "first"
    trained(stopping(first, steps=result_of(whole)["steps"] - 2, save_every=100))
    second = first if in_place else tmp_path / "second"
    trained(stopping(second, resume=first))
    assert outcome(second) == outcome(whole)
    assert_identical(best(second), best(whole))


def test_a_run_that_has_stopped_early_does_not_go_on(tmp_path, whole):
    trained(stopping(tmp_path / "first", save_every=100))
    trained(stopping(tmp_path / "second", resume=tmp_path / "first"))
    assert outcome(tmp_path / "second") == outcome(whole)


def test_best_weights_newer_than_the_checkpoint_are_not_replaced_by_worse(tmp_path):
    improving = {"data": lambda: {"train": Points(), "val": Points()}, "batch_size": 22}
    job = partial(toy, tmp_path / "run", eval_every=2, keep_best="val_loss", save_every=4, **improving)
    result = run(job(steps=8))
    kept = best(tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000008")
    resumed = run(job(steps=6, resume=tmp_path / "run"))
    assert (resumed.best_step, resumed.best_value) == (8, result.best_value)
    assert_identical(best(tmp_path / "run"), kept)
