"""Someone who comes from the Trainer or axolotl is told our word for theirs."""

from pathlib import Path

import pytest

from tightfit.launcher.config.other_tools import _KEYS
from tightfit.launcher.config.schema import defaults

HF = ("model=hf", "model.name=any")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (["learning_rate=1e-4"], "optimizer.lr=0.0001"),
        (["+gradient_accumulation_steps=2"], "accumulate=2"),
        (["--num_train_epochs", "3"], "epochs="),
        (["optim=paged_adamw_8bit"], "optimizer=adamw_8bit"),
        (["optimizer=adamw_torch"], "Write optimizer=adamw."),
        (["adapter=lora", "adapter.lora_alpha=32"], "adapter.alpha=32"),
        (["model=someone/Some-7B"], "model=hf model.name=someone/Some-7B"),
        (["model=distilgpt2"], "model=hf model.name=distilgpt2"),
        (["model.name=someone/Some-7B"], "add model=hf"),
        (["data=chats.jsonl"], "data.path=chats.jsonl"),
    ],
)
def test_their_words_are_met_with_ours(refusal, typed, meant):
    assert meant in refusal(*typed)


def test_a_job_file_is_told_of_all_its_keys_at_once(refusal):
    Path("job.yaml").write_text(
        "base_model: a/b\nadapter: lora\nlora_r: 16\ndatasets:\n  - path: x\nwarmup_ratio: 0.1\n"
    )
    lines = refusal("job.yaml").splitlines()
    assert len(lines) == 4 and "line 3" in lines[1] and "adapter.r=16" in lines[1]


def test_none_of_their_keys_is_one_of_ours():
    assert not _KEYS.keys() & defaults().keys()


def test_warm_up_is_a_count_or_a_share(configs, refusal):
    jobs = configs("-m", "scheduler=linear", "scheduler.warmup_steps=10,0.1,5%")
    assert [job["scheduler"]["warmup_steps"] for job in jobs] == [10, 0.1, 0.05]
    assert all("share" in refusal("scheduler=cosine", f"scheduler.warmup_steps={bad}") for bad in ("1.5", "100%"))


def test_a_job_file_gives_the_models_config_as_a_mapping(configs):
    Path("job.yaml").write_text("model.config:\n  n_layer: 2\n  n_head: 4\n  label2id: {v1.0: 0, A: 1, a: 2}\n")
    [config] = configs("job.yaml", *HF, "model.config.n_embd=8")
    assert config["model"]["config"] == {
        "n_layer": 2,
        "n_head": 4,
        "label2id": {"v1.0": 0, "A": 1, "a": 2},
        "n_embd": 8,
    }


def test_a_mapping_of_groups_or_metrics_may_interpolate(configs, monkeypatch):
    monkeypatch.setenv("CLASSES", "3")
    groups = "param_groups: {match: '*bias', lr: '${optimizer.lr}'}\n"
    Path("job.yaml").write_text(groups + "metrics:\n  mine: {_target_: a.B, classes: '${oc.env:CLASSES}'}\n")
    [config] = configs("job.yaml", "optimizer.lr=0.5")
    assert config["param_groups"] == [{"match": "*bias", "lr": 0.5}]
    assert config["metrics"] == [{"name": "mine", "_target_": "a.B", "classes": "${oc.env:CLASSES}"}]


def test_augmentation_takes_a_flag_or_names(configs):
    jobs = configs("-m", "data=cifar10", "data.augment=off,[crop],flip")
    assert [job["data"]["augment"] for job in jobs] == [False, ["crop"], "flip"]


def test_the_list_leads_with_fine_tuning(launch):
    assert launch("list").output.startswith("model=hf") and launch("list", "data").output.startswith("data=chat")
