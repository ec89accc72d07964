"""``hardware.gpu``: how a card is named, and what a job on it assumes."""

import pytest

from tightfit.engine.spec.cards import CARDS, card_name

HF = ("model=hf", "model.name=some/model")


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        *((name, name) for name in CARDS),
        ("RTX 4090", "rtx4090"),
        (4090, "rtx4090"),
        ("NVIDIA GeForce RTX 4060 Ti", "rtx4060ti"),
        ("rtx_4060_ti_16GB", "rtx4060ti-16gb"),
        ("RTX3060-12GB", "rtx3060"),
        ("Tesla T4", "t4"),
        ("A100-80GB", "a100-80gb"),
        ("NVIDIA A100-SXM4-40GB", "a100"),
        ("NVIDIA A100 80GB PCIe", "a100-80gb"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("H100 PCIe", "h100-pcie"),
    ],
)
def test_a_card_is_found_as_people_and_nvidia_smi_spell_it(typed, name):
    assert card_name("hardware.gpu", typed) == name


@pytest.mark.parametrize(("typed", "near"), [("rtx409", "rtx4090"), ("RTX 5090 D", "rtx5090"), ("a10g", "a10")])
def test_another_card_is_refused_with_the_nearest(refusal, typed, near):
    assert f"Did you mean {near}?" in refusal("plan", f"hardware.gpu={typed}")


@pytest.mark.parametrize(
    ("keys", "dtype", "precision"),
    [
        ("hardware.gpu=rtx3060 adapter=qlora", "bfloat16", "bf16"),
        ("hardware.gpu=t4 adapter=lora", "float16", "fp16"),
        ("hardware.gpu=rtx3060", "float32", "bf16"),
        ("hardware.gpu=rtx3060 adapter=lora precision=fp32", "float32", "fp32"),
        ("hardware.gpu=rtx3060 adapter=lora model.dtype=float16", "float16", "fp16"),
        ("adapter=lora", "float32", "fp32"),
    ],
)
def test_plan_and_train_assume_the_same_types_for_a_card(configs, keys, dtype, precision):
    for command in ("plan", "train"):
        [config] = configs(command, *HF, *keys.split())
        assert (config["model"]["dtype"], config["precision"]) == (dtype, precision)


def test_only_a_plan_with_no_data_takes_random_tokens(configs):
    def data(*arguments):
        return configs(*arguments, *HF, "hardware.gpu=l4")[0]["data"]["_target_"].rpartition(".")[2]

    assert (data("plan"), data("train"), data("plan", "data=pydoc")) == ("tokens", "pydoc", "pydoc")


def test_a_job_names_what_was_assumed_and_not_what_was_typed(stubbed):
    output = stubbed("plan", *HF, "hardware.gpu=rtx3060", "adapter=lora", "batch_size=3").output
    assert "model.dtype=bfloat16" in output and "precision=bf16" in output and "batch_size" not in output
