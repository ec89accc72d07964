import math
import sys
from functools import partial

import pytest
import torch
from torch import nn
from toy_jobs import Points, memory, metric, mlp, result_of, run, toy, trained, weights, with_validation
from toy_text import Causal, causal_data, mappings

from tightfit.engine.spec.metric_names import BUILT_IN
from tightfit.engine.training import metrics

torchmetrics = pytest.importorskip("torchmetrics")


def scored(folder, names, **keys):
    result = run(toy(folder, metrics=dict.fromkeys(names) if isinstance(names, list) else names, **keys))
    assert result.status == "ok", result.error
    return result_of(folder)


def outputs(folder, model, inputs):
    model.load_state_dict(weights(folder))
    return model(inputs).detach()


@pytest.mark.parametrize("strategy", [memory(), memory("offload", slices=2)], ids=["none", "offload"])
def test_metrics_are_those_of_the_whole_validation_set(tmp_path, strategy):
    names = ["accuracy", "f1", "precision", "recall", "matthews", "auroc", "average_precision"]
    result = scored(tmp_path, names, data=with_validation, microbatches=3, memory=strategy)
    val = Points(9)
    logits = outputs(tmp_path, mlp(), val.inputs)
    guess, truth = logits.argmax(1), val.labels
    f1 = [2 * ((guess == k) & (truth == k)).sum() / ((guess == k).sum() + (truth == k).sum()) for k in range(3)]
    assert result["val_f1"] == pytest.approx(torch.stack(f1).nanmean().item())
    assert result["val_accuracy"] == (guess == truth).sum().item() / 9
    auroc = torchmetrics.functional.auroc(logits, truth, "multiclass", num_classes=3)
    assert result["val_auroc"] == pytest.approx(auroc.item())
    assert metric(tmp_path, "val_recall") == [None] * 3 + [result["val_recall"]]


@pytest.mark.parametrize("name", metrics._MADE_BY)
def test_each_name_is_a_metric_with_the_direction_that_torchmetrics_gives_it(name):
    known = metrics._MADE_BY[name]
    kind = getattr(torchmetrics.text if name == "perplexity" else torchmetrics, known.class_name)
    task = {"task": "multiclass", "num_classes": 9} if known.takes in ("classes", "probabilities") else {}
    assert kind(**known.options, **task).higher_is_better in (BUILT_IN[name], None)


def test_a_language_models_metrics_follow_its_shift(tmp_path):
    result = scored(tmp_path, ["accuracy", "perplexity"], model=Causal, data=causal_data)
    batch = torch.utils.data.default_collate(mappings())
    (model := Causal()).load_state_dict(weights(tmp_path))
    hits = model(**batch)["logits"][:, :-1].argmax(-1) == batch["labels"][:, 1:]
    assert result["val_accuracy"] == pytest.approx(hits.sum().item() / (batch["labels"][:, 1:] >= 0).sum().item())
    assert result["val_perplexity"] == pytest.approx(math.exp(result["val_loss"]), rel=1e-5)
    assert result["lower_is_better"] == ["val_perplexity"]


def numbers(targets):
    rows = list(zip(Points().inputs, targets(Points().inputs), strict=True))
    return {"train": rows, "val": rows}


def test_regression_metrics(tmp_path):
    data = partial(numbers, lambda x: x[:, :1])
    keys = {"model": partial(nn.Linear, 6, 1), "data": data, "loss": nn.MSELoss}
    result = scored(tmp_path, ["mse", "rmse", "mae", "r2", "pearson", "spearman"], **keys)
    assert result["val_mse"] == pytest.approx(result["val_loss"]) == pytest.approx(result["val_rmse"] ** 2)
    variance = Points().inputs[:, 0].var(correction=0).item()
    assert result["val_r2"] == pytest.approx(1 - result["val_mse"] / variance, rel=1e-4)


@pytest.mark.parametrize("labels", [1, 3])
def test_logits_for_labels_of_0_and_1_are_cut_at_0(tmp_path, labels):
    data, model = partial(numbers, lambda x: (x[:, :labels] > 0).float()), partial(nn.Linear, 6, labels)
    result = scored(
        tmp_path, ["accuracy", "f1", "auroc"], model=model, data=data, loss=nn.BCEWithLogitsLoss, batch_size=1
    )
    inputs = Points().inputs
    hits = (outputs(tmp_path, model(), inputs) > 0) == (inputs[:, :labels] > 0)
    assert result["val_accuracy"] == pytest.approx(hits.float().mean().item())


def test_a_torchmetrics_class_is_reported_under_its_name_with_each_of_its_values(tmp_path):
    each = partial(torchmetrics.classification.MulticlassF1Score, 3, average=None)
    result = scored(tmp_path, {"each": each, "f1": None}, data=with_validation)
    assert sum(result[f"val_each_{k}"] for k in range(3)) / 3 == pytest.approx(result["val_f1"])


def test_auroc_leaves_out_a_class_that_validation_lacks(tmp_path):
    (val := Points(9)).labels = torch.arange(9) % 2
    result = scored(tmp_path, ["auroc"], data=lambda: {"train": Points(), "val": val}, steps=1)
    scores = outputs(tmp_path, mlp(), val.inputs).softmax(1)
    each = [torchmetrics.functional.auroc(scores[:, k], (val.labels == k).long(), "binary") for k in (0, 1)]
    assert result["val_auroc"] == pytest.approx(sum(each).item() / 2)


def fixed(weight):
    model = nn.Linear(6, len(weight), bias=False)
    model.weight.data.copy_(weight)
    return {"model": lambda: model, "optimizer": partial(torch.optim.SGD, lr=0), "steps": 1}


def test_a_perfect_model_scores_1_though_validation_lacks_a_label(tmp_path):
    inputs, names = torch.eye(6)[:2].repeat(4, 1) * 2 - 1, ["average_precision", "auroc", "f1", "precision", "recall"]
    rows = list(zip(inputs, (inputs[:, :3] > 0).float(), strict=True))
    keys = {"data": lambda: {"train": rows, "val": rows}, "loss": nn.BCEWithLogitsLoss, **fixed(torch.eye(6)[:3])}
    result = scored(tmp_path, [*names, "matthews"], **keys)
    assert [result[f"val_{name}"] for name in (*names, "matthews")] == pytest.approx([1] * 6)


def test_a_model_that_always_gives_one_class_has_a_matthews_of_0(tmp_path):
    rows = [(torch.ones(6), int(number == 0)) for number in range(20)]
    result = scored(tmp_path, ["matthews"], data=lambda: {"train": rows, "val": rows}, **fixed(torch.zeros(2, 6)))
    assert result["val_matthews"] == 0


def test_one_of_a_metrics_values_can_choose_the_best_weights(tmp_path):
    each = partial(torchmetrics.classification.MulticlassHammingDistance, 3, average=None)
    result = scored(tmp_path, {"each": each}, data=with_validation, keep_best="val_each_1", eval_every=1)
    assert result["best_value"] == min(metric(tmp_path, "val_each_1")) and "val_each_1" in result["lower_is_better"]


def test_a_class_that_is_named_accuracy_gives_that_metric(tmp_path):
    any_of_three = partial(torchmetrics.Accuracy, "multiclass", num_classes=3, top_k=3)
    assert scored(tmp_path, {"accuracy": any_of_three}, data=with_validation, steps=1)["val_accuracy"] == 1


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"metrics": {"f11": None}}, "Did you mean f1?"),
        ({"metrics": {"mse": None}}, "the labels are classes"),
        ({"metrics": {"top5": None}}, "top5 does not suit"),
        ({"metrics": {"own": dict}}, "must be a torchmetrics class"),
        ({"metrics": {"own": partial(torchmetrics.classification.MulticlassAUROC, 7)}}, "own does not suit"),
        ({"metrics": {"f1": None}, "data": Points}, "metrics needs a validation set"),
        ({"keep_best": "val_f1"}, "Add it to metrics"),
        ({"patience": 2, "data": Points}, "patience needs a validation set"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_training(tmp_path, keys, words):
    result = run(toy(tmp_path, **{"data": with_validation} | keys))
    assert (result.exit_code, result.steps) == (2, 0) and words in result.error


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchmetrics.text", None)
    assert "tightfit[finetune]" in run(toy(tmp_path, data=with_validation, metrics={"f1": None})).error
    trained(toy(tmp_path, data=with_validation))
