"""The job files in examples/, with tiny models in place of the pretrained ones."""

import json
from pathlib import Path

import peft
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from toy_chats import T5, saved_model
from toy_jobs import metric, run

from tightfit.launcher.jobs.inputs import Inputs
from tightfit.launcher.jobs.worker import build_job

ROOT = Path(__file__).parents[2]


@pytest.fixture
def example(options, tmp_path, monkeypatch):
    def train(name, base, *keys):
        monkeypatch.chdir(ROOT)
        keys += (f"model.name={base}", "device=cpu", "threads=1", "budget=auto")
        config, folder = options(*keys, job=f"examples/{name}.yaml").config, tmp_path / "run"
        (folder / ".hydra").mkdir(parents=True)
        order = {"command": "train", "name": "hf", "config": config, "folder": folder, "continues": False}
        result = run(build_job(order | {"weights": None, "templates": {}}, Inputs(folder, ROOT)))
        assert result.status == "ok", result.error
        return folder

    return train


def test_the_chat_example_lowers_its_loss(example, tmp_path):
    folder = example("chat_lora", saved_model(tmp_path / "base"), "batch_size=38", "model.context=96")
    assert metric(folder, "loss")[2] < metric(folder, "loss")[0] and metric(folder, "lr")[0] == 5e-4
    assert peft.AutoPeftModelForCausalLM.from_pretrained(folder / "weights").peft_config["default"].r == 8


def test_the_dpo_example_prefers_its_chosen_answers(example, tmp_path):
    folder = example("dpo", saved_model(tmp_path / "base"), "batch_size=24", "epochs=2", "model.context=96")
    assert metric(folder, "reward_margin")[0] == 0 < metric(folder, "reward_margin")[1]


def test_the_summaries_example_keeps_the_best_rouge(example, tmp_path):
    base = saved_model(tmp_path / "base", "t5", transformers.AutoModelForSeq2SeqLM, **T5)
    folder = example("summaries", base, "steps=1", "batch_size=6", "model.context=32", "generation.max_new_tokens=2")
    assert json.loads((folder / "best.json").read_text())["figure"] == "val_rouge"
    assert peft.AutoPeftModelForSeq2SeqLM.from_pretrained(folder / "best").config.is_encoder_decoder


def test_the_text_example_keeps_a_best_classifier_that_names_its_labels(example, tmp_path):
    base = saved_model(tmp_path / "base", "bert", transformers.AutoModelForMaskedLM)
    folder = example("text_classifier", base, "steps=2", "eval_every=1")
    classify = transformers.pipeline("text-classification", str(folder / "best"), top_k=None, device="cpu")
    assert {score["label"] for score in classify(["My parcel is late"])[0]} == {"billing", "delivery", "login"}


def test_the_image_example_gives_a_folder_that_transformers_and_timm_load(example, tmp_path):
    model = timm.create_model("test_resnet", num_classes=5)
    config = {"architecture": "test_resnet", "num_classes": 5, "pretrained_cfg": model.pretrained_cfg}
    (tmp_path / "base").mkdir()
    (tmp_path / "base/preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3}))
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), tmp_path / "base/model.safetensors")
    for name in ("train/red/a.png", "train/red/b.png", "train/blue/a.png", "val/red/a.png"):
        (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 40), path.parent.name).save(path)
    folder = example("image_classifier", tmp_path / "base", f"data.root={tmp_path}/images", "data.size=32") / "weights"
    ours = transformers.AutoModelForImageClassification.from_pretrained(folder)
    theirs, image = timm.create_model(f"local-dir:{folder}", pretrained=True).eval(), torch.rand(1, 3, 32, 32)
    assert ours.config.id2label == {0: "blue", 1: "red"}
    torch.testing.assert_close(ours(image).logits, theirs(image))
    processor = json.loads((folder / "preprocessor_config.json").read_text())
    assert processor["image_mean"] == list(theirs.pretrained_cfg["mean"]) == [0.485, 0.456, 0.406]
    assert json.loads((folder / "labels.json").read_text()) == ["blue", "red"]
