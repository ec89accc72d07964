from functools import partial

import pytest
from torch import nn
from toy_jobs import Points, memory, mlp, noisy, result_of, run, run_apart, toy, trained, with_validation
from toy_text import Causal, causal_data, mappings

evaluation = partial(toy, command="eval")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    trained(toy(folder, model=Causal, data=causal_data))
    return {"model": Causal, "data": causal_data, "weights": folder / "weights"}, result_of(folder)["val_loss"]


@pytest.mark.parametrize(
    "keys",
    [
        {"microbatches": 4},
        {"data": mappings},
        {"memory": memory("offload", slices=2)},
        {"memory": memory("auto", "100%")},
        {"memory": memory("gpipe", stages=1)},
    ],
    ids=["in pieces", "without a validation set", "offload", "a share", "gpipe"],
)
def test_saved_weights_score_as_they_did_in_their_run(tmp_path, tuned, capsys, keys):
    result = run(evaluation(tmp_path, **tuned[0] | keys))
    assert (result.status, result.steps) == ("ok", 0), result.error
    assert result.val_loss == pytest.approx(tuned[1], rel=1e-5)
    assert f"valid loss {result.val_loss:.4f}" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["result.json"]


@pytest.mark.parametrize("strategy", [memory(), memory("gpipe", stages=2)], ids=["nproc", "gpipe"])
def test_several_processes_score_as_one(tmp_path, tuned, strategy):
    assert run_apart(evaluation(tmp_path, batch_size=3, memory=strategy, **tuned[0]), processes=2) == [0, 0]
    assert result_of(tmp_path)["val_loss"] == pytest.approx(tuned[1], rel=1e-5)


def test_the_best_weights_score_the_best_metric(tmp_path):
    best = run(noisy(tmp_path / "run", data=with_validation, eval_every=2, keep_best="val_loss")).best_value
    assert run(noisy(tmp_path, command="eval", data=with_validation, weights=tmp_path / "run/best")).val_loss == best


def test_weights_of_another_model_are_refused(tmp_path):
    trained(toy(tmp_path / "run"))
    assert run(evaluation(tmp_path, model=partial(mlp, 8), weights=tmp_path / "run/weights")).exit_code == 2


def test_data_without_a_label_is_named(tmp_path):
    trained(toy(tmp_path / "run"))
    unlabelled = {"data": lambda: [(Points().inputs[0], 1)] * 4, "loss": partial(nn.CrossEntropyLoss, ignore_index=1)}
    assert "nothing to score" in run(evaluation(tmp_path, weights=tmp_path / "run/weights", **unlabelled)).error
