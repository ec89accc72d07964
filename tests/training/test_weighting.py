"""However a batch is divided, the update, the loss and the validation loss are those of the whole."""

from collections import UserDict
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import default_collate
from toy_faults import read_no_batch_ahead
from toy_jobs import SGD, assert_close, memory, metric, result_of, run, run_apart, toy, trained, weights
from toy_text import VOCABULARY, Causal, MakesItsLabels, Tagger, both, causal_data, mappings, pairs

from tightfit.engine.batches.iterator import Window
from tightfit.engine.spec.job import AdaScaleOptions

CLASS_WEIGHTS = torch.linspace(0.1, 3, VOCABULARY)
GENTLE = partial(SGD, lr=0.02)


def by_hand(output, target):
    counted = target != -100
    return -(output.log_softmax(1).gather(1, target.clamp(min=0)[:, None])[:, 0] * counted).sum() / counted.sum()


class PerSample(nn.Module):
    reduction = "batchmean"

    def forward(self, output, target):
        return F.cross_entropy(output, target, reduction="none").sum(1).mean()


def hugging_face(family, task, **shape):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, pad_token_id=0, **shape)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


LAYERS = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
BERT = LAYERS | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
T5 = {"d_model": 8, "d_ff": 8, "d_kv": 8, "num_layers": 1, "num_heads": 1, "dropout_rate": 0}
CASES = {
    "ignored labels": (Tagger, pairs(), nn.CrossEntropyLoss()),
    "another ignore_index": (Tagger, pairs(255), nn.CrossEntropyLoss(ignore_index=255)),
    "class weights": (Tagger, pairs(), nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1)),
    "a sum": (Tagger, pairs(), nn.CrossEntropyLoss(reduction="sum")),
    "a function": (Tagger, pairs(0), lambda out, y: F.nll_loss(out.log_softmax(1), y, CLASS_WEIGHTS, ignore_index=0)),
    "a function's sum": (Tagger, pairs(0), lambda out, y: F.mse_loss(out[:, 0], y / 9, reduction="sum")),
    "a sum that is divided": (Tagger, pairs(), lambda o, y: F.cross_entropy(o, y, reduction="sum") / (y >= 0).sum()),
    "by hand": (Tagger, pairs(), by_hand),
    "declared per sample": (Tagger, pairs(), PerSample()),
    "shifted": (Causal, mappings(), None),
    "masked in the model": (MakesItsLabels, mappings("input_ids", "attention_mask"), None),
    "causal LM": (partial(hugging_face, "llama", "CausalLM", **LAYERS), mappings(), None),
    "masked LM": (partial(hugging_face, "bert", "MaskedLM", **BERT), mappings(), None),
    "tokens": (partial(hugging_face, "bert", "TokenClassification", num_labels=VOCABULARY, **BERT), mappings(), None),
    "seq2seq": (partial(hugging_face, "t5", "Seq2SeqLM", decoder_start_token_id=0, **T5), mappings(), None),
}


def whole_batch(build, items, criterion, steps=2):
    """The weights, each step's loss, and the loss after the last."""
    torch.manual_seed(0)
    model, batch, losses = build(), default_collate(items), []
    optimizer = GENTLE(model.parameters())
    for step in range(steps + 1):
        output = criterion(model(batch[0]), batch[1]) if criterion else model(**batch)
        loss = output if isinstance(output, torch.Tensor) else output["loss"]
        losses.append(loss.item())
        if step < steps:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict(), losses


def assert_like_the_whole(folder, case):
    expected, losses = whole_batch(*CASES[case])
    assert [*metric(folder, "loss"), result_of(folder)["val_loss"]] == pytest.approx(losses, rel=1e-4)
    if "LM" not in case and case not in ("tokens", "seq2seq"):
        assert_close(weights(folder), expected)


def job_of(folder, case, **keys):
    build, items, criterion = CASES[case]
    loss = (lambda: criterion) if criterion else nn.CrossEntropyLoss
    return toy(folder, model=build, data=lambda: both(items), loss=loss, optimizer=GENTLE, steps=2, **keys)


@pytest.mark.parametrize("case", CASES)
def test_microbatches_and_accumulation_give_the_whole_batch(tmp_path, case):
    trained(job_of(tmp_path, case, batch_size=3, accumulate=3, microbatches=3))
    assert_like_the_whole(tmp_path, case)


@pytest.mark.parametrize("case", ["class weights", "a sum", "shifted"])
@pytest.mark.parametrize("strategy", [memory(), memory("offload", slices=2)], ids=["none", "offload"])
def test_batches_too_large_to_read_ahead_are_weighted_as_well(tmp_path, monkeypatch, case, strategy):
    monkeypatch.setattr(Window.read_ahead, "__defaults__", (1,))
    trained(job_of(tmp_path, case, batch_size=2, accumulate=4, memory=strategy))
    assert_like_the_whole(tmp_path, case)


def test_adascale_measures_the_same_gain_whether_or_not_it_reads_ahead(tmp_path, monkeypatch):
    keys = {"batch_size": 1, "accumulate": 8, "adascale": AdaScaleOptions()}
    expected = trained(job_of(tmp_path / "ahead", "shifted", **keys))
    monkeypatch.setattr(Window.read_ahead, "__defaults__", (1,))
    assert_close(trained(job_of(tmp_path / "late", "shifted", **keys)), expected)
    assert metric(tmp_path / "late", "gain") == pytest.approx(metric(tmp_path / "ahead", "gain"), rel=1e-4)


DIVIDED = {
    "nproc": {"batch_size": 1, "accumulate": 4},
    "shard": {"batch_size": 2, "accumulate": 2, "microbatches": 2, "shard": True, "nproc": 2},
    "gpipe": {"batch_size": 8, "microbatches": 8, "memory": memory("gpipe", stages=2)},
}
causal = partial(toy, model=Causal, data=causal_data, optimizer=GENTLE, steps=2)


@pytest.mark.parametrize("way", DIVIDED)
def test_processes_give_the_whole_batch(tmp_path, way):
    job = causal(tmp_path, eval_every=1, keep_best="val_loss", **DIVIDED[way])
    assert run_apart(job, processes=2, prepare=read_no_batch_ahead) == [0, 0]
    assert_like_the_whole(tmp_path, "shifted")
    assert result_of(tmp_path)["best_step"] == 2 and list((tmp_path / "best").glob("*.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["nproc", "gpipe"])
def test_processes_give_the_metrics_of_one(tmp_path, way):
    job = partial(causal, metrics=dict.fromkeys(["accuracy", "f1", "auroc", "perplexity"]))
    assert run_apart(job(tmp_path / "two", keep_best="val_f1", **DIVIDED[way]), processes=2) == [0, 0]
    assert result_of(tmp_path / "two")["metrics"] == pytest.approx(run(job(tmp_path, batch_size=8)).metrics, rel=1e-4)


def test_a_step_without_labels_updates_nothing_and_is_counted(tmp_path, capsys):
    items = pairs()
    expected = trained(toy(tmp_path / "without", model=Tagger, data=lambda: items[:2], batch_size=1, steps=2))
    assert_close(trained(toy(tmp_path, model=Tagger, data=lambda: items, batch_size=1, steps=3)), expected)
    *losses, last = metric(tmp_path, "loss")
    assert last is None and result_of(tmp_path)["loss"] == losses[-1]
    assert "1 of 3 steps had no label" in capsys.readouterr().err


def test_targets_that_cannot_be_followed_get_a_warning_where_the_batch_is_divided(tmp_path, capsys):
    keys = {"model": Tagger, "data": pairs, "loss": lambda: lambda out, y: F.cross_entropy(out, y.clamp(min=0))}
    trained(toy(tmp_path, steps=1, **keys))
    trained(job_of(tmp_path, "masked in the model", microbatches=2))
    assert "cannot be followed" not in capsys.readouterr().err
    trained(toy(tmp_path, steps=1, microbatches=2, **keys))
    assert "cannot be followed" in capsys.readouterr().err


def test_a_run_without_any_label_fails(tmp_path):
    result = run(toy(tmp_path, model=Tagger, data=lambda: [pairs()[2]] * 4))
    assert result.exit_code == 2 and "no batch of the 4 steps had a label" in result.error
    assert not (tmp_path / "weights").exists()


@dataclass(frozen=True)
class Named:
    input_ids: torch.Tensor
    labels: torch.Tensor


class Collated(list):
    def __init__(self, items, collate_fn):
        super().__init__(items)
        self.collate_fn = collate_fn


@pytest.mark.parametrize(
    ("case", "wrap"),
    [("shifted", UserDict), ("shifted", lambda batch: Named(**batch)), ("ignored labels", lambda pair: Named(*pair))],
    ids=["UserDict", "dataclass of keywords", "dataclass of input and target"],
)
def test_a_batch_may_come_in_any_container(tmp_path, case, wrap):
    build, items, _ = CASES[case]
    data = both(Collated(items, lambda rows: wrap(default_collate(rows))))
    trained(toy(tmp_path, model=build, data=lambda: data, optimizer=GENTLE, steps=2, batch_size=8, microbatches=3))
    assert_like_the_whole(tmp_path, case)
