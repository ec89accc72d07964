"""Loss weights, metrics, the best weights and eval on a GPU, against the same job on the CPU."""

from dataclasses import replace
from functools import partial

import pytest
from toy_jobs import SGD, memory, metric, run, toy
from toy_text import Causal, MakesItsLabels, both, causal_data, mappings

pytestmark = pytest.mark.gpu
gentle = partial(toy, optimizer=partial(SGD, lr=0.02), batch_size=8, steps=5)


def on_gpu(strategy):
    return replace(memory(strategy), device="cuda")


def succeeded(job):
    result = run(job)
    assert result.status == "ok", result.error
    return result


@pytest.mark.parametrize("strategy", ["none", "offload"])
def test_labels_made_on_the_gpu_are_counted_on_the_host(tmp_path, strategy):
    job = partial(gentle, model=MakesItsLabels, data=lambda: both(mappings("input_ids", "attention_mask")))
    whole = succeeded(job(tmp_path / "cpu"))
    pieces = succeeded(job(tmp_path / "gpu", microbatches=8, memory=on_gpu(strategy)))
    assert metric(tmp_path / "gpu", "loss") == pytest.approx(metric(tmp_path / "cpu", "loss"), rel=1e-3)
    assert pieces.val_loss == pytest.approx(whole.val_loss, rel=1e-3)


@pytest.mark.parametrize("strategy", ["none", "offload"])
def test_the_best_weights_score_their_metrics_again(tmp_path, strategy):
    pytest.importorskip("torchmetrics")
    metrics = dict.fromkeys(["f1", "perplexity"])
    job = partial(gentle, model=Causal, data=causal_data, metrics=metrics, memory=on_gpu(strategy))
    trained = succeeded(job(tmp_path / "run", eval_every=2, keep_best="val_perplexity"))
    scored = succeeded(job(tmp_path / "eval", command="eval", weights=tmp_path / "run/best"))
    assert scored.metrics["val_perplexity"] == pytest.approx(trained.best_value, rel=1e-4)
