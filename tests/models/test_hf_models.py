"""Hugging Face models and tokenizers, from tiny folders that the tests save."""

import re
import string
import sys

import pytest
import torch
import transformers

from tightfit.engine.models import hf
from tightfit.engine.spec.errors import ConfigError

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [*SPECIAL, *string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("hf")
    shape = {"vocab_size": len(WORDS), "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
    bert = transformers.BertForMaskedLM(transformers.BertConfig(**shape, intermediate_size=8))
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)})
    for name, model in {"gpt2": gpt.half(), "bert": bert}.items():
        model.save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    bert.save_pretrained(root / "no_tokenizer")
    (root / "empty").mkdir()
    (root / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 100)
    return root


def text_job(options, saved, option, folder, *keys):
    return options(f"model={option}", f"model.name={saved / folder}", "data=text", f"data.path={saved}/text.txt", *keys)


@pytest.mark.parametrize(
    ("option", "folder", "length"), [("gpt2", "gpt2", 256), ("bert", "bert", 128), ("hf", "gpt2", 128)]
)
def test_a_saved_model_trains_on_text_in_its_own_tokens(options, saved, option, folder, length):
    job = text_job(options, saved, option, folder)
    model, batch = job.build("model"), job.batch()
    assert model.training and not model.config.use_cache and model.dtype == torch.float32
    assert batch["input_ids"].shape == (2, length)
    job.loss(model, batch).backward()
    assert model.get_input_embeddings().weight.grad.abs().sum() > 0


def test_pretrained_decides_whether_the_saved_weights_are_used(saved):
    stored = transformers.BertForMaskedLM.from_pretrained(saved / "bert").get_input_embeddings().weight
    for pretrained in (True, False):
        model = hf.load(saved / "bert", "masked_lm", pretrained)
        assert torch.equal(model.get_input_embeddings().weight, stored) == pretrained


def test_config_is_laid_over_the_models_own(saved):
    model = hf.load(saved / "bert", "sequence_classification", config={"num_labels": 5})
    assert model(torch.ones(1, 4, dtype=torch.int64)).logits.shape == (1, 5)


def test_masks_change_in_training_and_stay_in_validation(options, saved):
    data = text_job(options, saved, "bert", "bert").build("data")
    assert not torch.equal(data["train"][0]["labels"], data["train"][0]["labels"])
    torch.testing.assert_close(data["val"][0], data["val"][0])
    row = data["train"][0]
    labelled = row["labels"] != -100
    assert labelled.sum() == round(0.15 * 126)
    assert [WORDS[row["input_ids"][end]] for end in (0, -1)] == ["[CLS]", "[SEP]"]
    assert (row["input_ids"][labelled] == WORDS.index("[MASK]")).any()
    restored = torch.where(labelled, row["labels"], row["input_ids"])
    assert [WORDS[token] for token in restored[1:5]] == ["t", "##h", "##e", "q"]


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gpt2_wide", ["model.config.n_embd=32"]),
        ("bert_wide", ["model.config.hidden_size=32", "model.config.intermediate_size=8"]),
    ],
)
def test_a_wide_model_made_narrow_trains_on_its_default_data(options, name, keys):
    job = options(f"model={name}", *keys)
    assert job.loss(job.build("model"), job.batch(2)).item() == pytest.approx(6.93, abs=0.3)


@pytest.mark.parametrize(
    ("folder", "settings", "message"),
    [
        ("missing", {}, "missing is not a folder"),
        ("empty", {}, "empty could not be loaded"),
        ("bert", {}, "Set model.task to masked_lm"),
        ("gpt2", {"task": "masked_lm"}, "Set model.task to causal_lm"),
        ("gpt2", {"config": {"n_layre": 2}}, "Did you mean n_layer"),
        ("gpt2", {"config": {"n_positions": 2000}}, "model.config"),
        ("gpt2", {"context": 2000}, "model.context=2000"),
    ],
)
def test_a_bad_setting_is_named(saved, folder, settings, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        hf.load(saved / folder, **settings)


def test_a_folder_without_a_tokenizer_is_named(options, saved):
    with pytest.raises(ConfigError, match=r"data\.tokenizer=.*no_tokenizer"):
        text_job(options, saved, "bert", "no_tokenizer").build("data")


def test_a_tokenizer_larger_than_the_model_is_named(options, saved):
    with pytest.raises(ConfigError, match=f"model.vocabulary={len(WORDS)}"):
        options(f"data.tokenizer={saved}/bert", "model.vocabulary=9").build("data")


def test_hf_without_a_name_asks_for_one(options):
    with pytest.raises(ConfigError, match=r"model\.name is not set"):
        options("model=hf").build("model")


def test_an_unreachable_hub_is_one_message(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=r"model\.name=nobody/nothing could not be loaded.*hub is reachable"):
        hf.load("nobody/nothing")


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ConfigError, match=re.escape("pip install 'tightfit[hf]'")):
        hf.load("openai-community/gpt2")


def test_a_model_that_needs_its_own_code_is_told_why_it_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}')
    with pytest.raises(ConfigError, match=r"needs Python code that comes with it.*_target_ of your own"):
        hf.load(str(tmp_path))


def test_a_gated_model_is_met_with_advice_to_log_in(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def gate(*_, **__):
        raise OSError("You are trying to access a gated repo.\nMake sure to have access to it")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", gate)
    with pytest.raises(ConfigError, match=r"someone/locked is gated.*HF_TOKEN"):
        hf.load("someone/locked")


def test_no_kernel_is_swapped_in_from_the_hub(saved):
    assert not hf.load(saved / "bert", "masked_lm").use_kernels
