"""What the launcher makes of a finished run that is exported, used from another folder, or trained further."""

import json
import os
from pathlib import Path

import pytest


@pytest.fixture
def run(stubbed):
    """It was trained under a share, on a model in a folder that it named relatively."""
    Path("base").mkdir()
    assert stubbed("model=hf", "model.name=base", "adapter=lora", "budget=50%", "hydra.run.dir=run").code == 0
    for name in ("weights", "best"):
        Path("run", name).mkdir(exist_ok=True)
        Path("run", name, "adapter_model.safetensors").touch()
        Path("run", name, "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 4, "lora_dropout": 0.1}))
    return Path("run").absolute()


def test_an_export_takes_a_size_and_a_type_and_no_key_of_training(run, configs, refusal):
    [config] = configs("export", "run", "model.dtype=bfloat16")
    assert (config["budget"], config["device"], config["model"]["dtype"]) == ("auto", "cpu", "bfloat16")
    assert "a size" in refusal("export", "run", "budget=50%")
    assert "ignores adapter.r" in refusal("export", "run", "adapter.r=2")


def test_a_runs_relative_paths_hold_from_another_folder(run, configs):
    assert configs("eval", "run")[0]["model"]["name"] == "base"
    os.chdir("base")
    assert configs("eval", str(run))[0]["model"]["tokenizer"] == str(run.with_name("base"))


def test_an_adapter_that_goes_on_keeps_the_settings_that_are_not_given(run, configs):
    [config] = configs("model=hf", "model.name=run/weights", "adapter=qlora", "adapter.dropout=0")
    assert [config["adapter"][key] for key in ("r", "alpha", "dropout")] == [4, 4, 0]
