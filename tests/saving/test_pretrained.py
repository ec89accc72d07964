"""A fine-tune's folder is what transformers and peft expect, and loads back."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from toy_chats import PAIRS, saved_model, write_chats, write_lines
from toy_jobs import assert_close, assert_identical, memory, metric, mlp, run, run_apart, toy, trained, weights
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tightfit.engine.data import chat, table
from tightfit.engine.data.info import DataInfo, data_info
from tightfit.engine.data.tokenizer import keep_files
from tightfit.engine.models import adapters, hf
from tightfit.engine.models.assembly import assemble
from tightfit.engine.runtime.storages import Storages
from tightfit.engine.saving.pretrained import write_tokenizer
from tightfit.engine.saving.weights import load_weights
from tightfit.engine.spec.errors import ConfigError


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("base"), dtype=torch.bfloat16, tie_word_embeddings=True)


def chat_job(folder, base, pack=False, **keys):
    path = write_chats(folder.with_suffix(".jsonl"))
    data = partial(chat.load, path, base, val_path=path, pack=pack)
    return toy(folder, **{"model": partial(hf.load, base), "data": data, "steps": 2} | keys)


def table_job(folder, base, **keys):
    rows = [{"text": question, "label": label} for (question, _), label in zip(PAIRS, "bcab", strict=True)]
    path = write_lines(folder.with_suffix(".jsonl"), rows)
    model, data = partial(hf.load, base, "sequence_classification"), partial(table.load, path, base, val_path=path)
    return toy(
        folder, **{"model": model, "data": data, "steps": 2, "optimizer": partial(torch.optim.SGD, lr=0.01)} | keys
    )


def assert_scores_as_the_run(job, *loaders):
    """Our own loader too."""
    result, rows = run(job), job.data()["train"]
    assert result.status == "ok", result.error
    load_weights(job.folder / "weights", ours := assemble(job, data_info(rows)))
    models = [ours, *(loader.from_pretrained(job.folder / "weights", dtype=torch.float32) for loader in loaders)]
    for model in models:
        assert model.eval()(**rows.collate_fn(list(rows))).loss.item() == pytest.approx(result.val_loss, rel=1e-5)
    assert result.val_loss != pytest.approx(metric(job.folder, "loss")[0], rel=1e-3)
    return models[-1]


@pytest.mark.parametrize("adapter", [None, adapters.lora])
def test_the_saved_model_stops_at_the_templates_end_token(tmp_path, adapter):
    base = saved_model(tmp_path / "base", eos_token_id=3)
    loader = peft.AutoPeftModelForCausalLM if adapter else AutoModelForCausalLM
    model = assert_scores_as_the_run(chat_job(tmp_path / "run", base, adapter=adapter), loader)
    assert model.generation_config.eos_token_id == [3, 258]
    assert transformers.GenerationConfig.from_pretrained(base).eos_token_id == 3


def never_saw_the_end_token(folder, is_tied):
    model = AutoModelForCausalLM.from_pretrained(saved_model(folder, vocab_size=270, tie_word_embeddings=is_tied))
    model.lm_head.weight.data[258:] = model.lm_head.weight.data.mean(0)
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("is_tied", [False, True])
def test_lora_trains_the_row_of_an_end_token_that_the_base_never_saw(tmp_path, is_tied):
    base = never_saw_the_end_token(tmp_path / "base", is_tied)
    job = chat_job(tmp_path / "run", base, adapter=adapters.lora, memory=memory("offload"), save_every=1)
    logits = assert_scores_as_the_run(job, peft.AutoPeftModelForCausalLM)(torch.arange(8)[None]).logits
    assert not torch.allclose(logits[..., 258], logits[..., 259]) and logits[..., 259].equal(logits[..., 260])
    whole = trained(replace(job, folder=tmp_path / "whole", steps=3, memory=memory()))
    assert_identical(trained(replace(job, folder=tmp_path / "resumed", steps=3, resume=job.folder)), whole)


def test_an_adapter_that_was_saved_without_that_row_still_resumes(tmp_path, monkeypatch):
    job = chat_job(tmp_path / "run", never_saw_the_end_token(tmp_path / "base", False), adapter=adapters.lora)
    with monkeypatch.context() as patch:
        patch.setattr(adapters, "_untrained_rows", lambda *_: {})
        before = trained(replace(job, save_every=1))
    assert trained(replace(job, folder=tmp_path / "resumed", steps=3, resume=job.folder)).keys() == before.keys()


@pytest.mark.parametrize("targets", [None, ["q_proj"]])
def test_qlora_keeps_experts_in_4_bits_and_trains_alike_under_a_strategy(tmp_path, targets):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "num_key_value_heads": 2}
    base, adapter = saved_model(tmp_path / "base", "qwen3_moe", **sizes), partial(adapters.qlora, targets=targets)
    dense, model = hf.load(base), adapter()(hf.load(base))
    frozen = [
        [w for name, w in m.named_parameters() if "experts" in name and "lora" not in name] for m in (dense, model)
    ]
    assert sum(weight.nbytes for weight in frozen[1]) < sum(weight.nbytes for weight in frozen[0]) / 5
    tokens, saved = torch.arange(16)[None], []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda t: t):
        output = model(tokens, labels=tokens)
    assert not {weight.shape for weight in frozen[0]} & {*saved}
    assert (output.logits - dense(tokens).logits).norm() < 0.6 * output.logits.norm()
    output.loss.backward()
    learnt = {name: weight.grad.any() for name, weight in model.named_parameters() if "lora_B" in name}
    assert all(learnt.values()) and any("experts" in name for name in learnt) == (targets is None)
    jobs = (chat_job(tmp_path / name, base, adapter=adapter, memory=memory(name)) for name in ("none", "offload"))
    assert_identical(*map(trained, jobs))


@pytest.mark.parametrize("labels", [("c", "a", "b"), ("b", "C", "new")])
def test_a_trained_head_follows_its_classes(tmp_path, labels):
    base = saved_model(tmp_path, "bert", AutoModelForSequenceClassification, id2label=dict(enumerate("abc")))
    model = hf.load(base, "sequence_classification", data_info=DataInfo(labels=labels)).eval()
    tokens = torch.arange(8)[None]
    before = hf.load(base, "sequence_classification").eval()(tokens).logits[0]
    order = ["abc".find(name.lower()) if name != "new" else 0 for name in labels]
    torch.testing.assert_close(model(tokens).logits[0], before[order])


def test_a_full_fine_tune_has_its_tokenizer_dtype_and_cache(tmp_path, base):
    assert_scores_as_the_run(chat_job(tmp_path / "run", base), AutoModelForCausalLM)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run/weights")
    assert model.dtype == torch.float32 and model.config.use_cache and model.generation_config.use_cache
    assert AutoTokenizer.from_pretrained(tmp_path / "run/weights").chat_template


@pytest.mark.parametrize(
    ("family", "config"), [("gpt_neox", {}), ("mixtral", {"num_local_experts": 2, "num_key_value_heads": 2})]
)
def test_weights_have_the_names_that_save_pretrained_gives(tmp_path, family, config):
    base = saved_model(tmp_path / "base", family, **config)
    assert_scores_as_the_run(chat_job(tmp_path / "run", base, memory=memory("offload")), AutoModelForCausalLM)
    assert weights(tmp_path / "run").keys() == load_file(tmp_path / "base/model.safetensors").keys()


def own_lora(base, **config):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(**config))
    model.get_base_model().model.norm.requires_grad_()
    return model


def added_lora(base):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model.add_adapter(peft.LoraConfig(task_type="CAUSAL_LM"))
    return model


@pytest.mark.parametrize("maker", ["ours", "peft", "transformers"])
def test_an_adapter_is_saved_alone_and_peft_loads_it(tmp_path, base, maker):
    keys = (
        {"adapter": adapters.lora}
        if maker == "ours"
        else {"model": partial(own_lora if maker == "peft" else added_lora, base)}
    )
    loaders = (
        (peft.AutoPeftModelForCausalLM,) if maker == "peft" else (AutoModelForCausalLM, peft.AutoPeftModelForCausalLM)
    )
    model = assert_scores_as_the_run(chat_job(tmp_path / "run", base, **keys), *loaders)
    assert model.config.use_cache and model.peft_config["default"].base_model_name_or_path == base
    assert all("lora_" in name or "model.norm" in name for name in weights(tmp_path / "run"))
    assert AutoTokenizer.from_pretrained(tmp_path / "run/weights").chat_template


@pytest.mark.parametrize("adapter", [None, adapters.lora])
def test_a_classifier_loads_with_its_label_names(tmp_path, base, adapter):
    loader = peft.AutoPeftModelForSequenceClassification if adapter else AutoModelForSequenceClassification
    model = assert_scores_as_the_run(table_job(tmp_path / "run", base, adapter=adapter), loader)
    assert model.config.id2label == {0: "a", 1: "b", 2: "c"} and model.config.label2id["c"] == 2
    assert AutoTokenizer.from_pretrained(tmp_path / "run/weights").pad_token_id == model.config.pad_token_id


def test_a_new_head_on_a_16_bit_model_trains_in_float32(tmp_path, base):
    model = partial(hf.load, base, "sequence_classification", dtype="float16")
    job = table_job(tmp_path / "run", base, model=model, adapter=adapters.lora, optimizer=torch.optim.AdamW)
    assert_scores_as_the_run(job)
    assert {weight.dtype for weight in weights(job.folder).values()} == {torch.float32}


def test_the_best_adapter_of_a_resumed_run_needs_no_earlier_folder(tmp_path, base):
    first = table_job(tmp_path / "first", base, adapter=adapters.lora, steps=1, save_every=1, keep_best="val_loss")
    trained(first)
    trained(replace(first, folder=tmp_path / "second", resume=first.folder))
    shutil.rmtree(first.folder)
    assert peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "second/best").config.num_labels == 3


@pytest.mark.parametrize("config", [{"problem_type": "regression"}, {"pad_token_id": 3}, {"dtype": "float16"}])
def test_a_setting_that_the_data_or_another_key_would_replace_is_refused(base, config):
    with pytest.raises(ConfigError, match=next(iter(config))):
        hf.load(base, "sequence_classification", config=config, data_info=DataInfo(labels=("a", "b"), padding=0))


def test_a_tokenizer_with_unusual_files_is_saved_whole(tmp_path):
    (tmp_path / "words").write_text("a 1\nb 1\n")
    (tmp_path / "merges").write_text("a b</w> 1\n")
    files = keep_files(transformers.BertweetTokenizer(str(tmp_path / "words"), str(tmp_path / "merges")))
    (saved := tmp_path / "saved").mkdir()
    write_tokenizer(saved, mlp(), DataInfo(tokenizer=str(files)))
    assert {file.name for file in saved.iterdir()} == {file.name for file in files.iterdir()}


def test_a_layer_that_the_checkpoint_lacks_is_saved_with_the_adapter(tmp_path):
    base = saved_model(tmp_path / "base", "bert", transformers.AutoModelForMaskedLM)
    job = table_job(tmp_path / "run", base, adapter=adapters.lora)
    assert_scores_as_the_run(job, peft.AutoPeftModelForSequenceClassification)
    assert "base_model.model.bert.pooler.dense.weight" in weights(job.folder)


def test_qlora_is_exact_under_offload_and_saves_an_ordinary_adapter(tmp_path, base):
    job = chat_job(tmp_path / "run", base, adapter=adapters.qlora)
    assert_scores_as_the_run(job)
    assert_identical(trained(replace(job, folder=tmp_path / "other", memory=memory("offload"))), weights(job.folder))
    assert peft.AutoPeftModelForCausalLM.from_pretrained(job.folder / "weights").peft_config["default"].r == 8


@pytest.mark.slow
def test_a_pipeline_writes_one_adapter_file(tmp_path, base):
    job = chat_job(tmp_path / "run", base, adapter=adapters.qlora)
    assert run_apart(replace(job, folder=tmp_path / "stages", memory=memory("gpipe", stages=2)), 2) == [0, 0]
    assert_close(load_file(tmp_path / "stages/weights/adapter_model.safetensors"), trained(job))


def test_packing_gives_the_losses_of_separate_rows(tmp_path, base):
    loose, packed = (trained(chat_job(tmp_path / str(pack), base, pack)) for pack in (False, True))
    torch.testing.assert_close(loose, packed, rtol=1e-3, atol=1e-5)


def test_a_model_that_sees_across_packed_conversations_is_refused(tmp_path):
    result = run(chat_job(tmp_path / "run", saved_model(tmp_path / "base", "bloom"), pack=True))
    assert result.exit_code == 2 and "data.pack=false" in result.error


def test_a_plain_model_loads_back_or_is_told_not_to_fit(tmp_path):
    saved = trained(toy(tmp_path))
    load_weights(tmp_path / "weights", model := nn.Sequential(nn.LazyLinear(16), *mlp()[1:]))
    assert_identical(model.state_dict(), saved)
    with pytest.raises(Exception, match=re.escape("differ in 0.weight")):
        load_weights(tmp_path / "weights", mlp(8))


def test_a_users_files_are_never_removed_or_overwritten(tmp_path):
    theirs = {"notes/a.txt": "mine", "model.safetensors": "the only copy", "config.json": json.dumps({})}
    for name, text in theirs.items():
        (tmp_path / "weights" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "weights" / name).write_text(text)
    trained(toy(tmp_path, steps=1))
    trained(toy(tmp_path, steps=2))
    assert sorted(path.name for path in tmp_path.glob("*weights*")) == ["weights", "weights-earlier"]
    assert (tmp_path / "weights/notes/a.txt").read_text() == theirs.pop("notes/a.txt")
    assert {file.name: file.read_text() for file in (tmp_path / "weights-earlier").iterdir()} == theirs
    shutil.copyfile(tmp_path / "weights-earlier/model.safetensors", tmp_path / "weights/model.safetensors")
    trained(toy(tmp_path, steps=1))
    assert (tmp_path / "weights-earlier-2/model.safetensors").read_text() == "the only copy"


def test_frozen_weights_go_to_the_slow_tier_once(tmp_path, monkeypatch):
    """The odd width makes them the only tensors of their size."""
    base, written = saved_model(tmp_path / "base", hidden_size=128, intermediate_size=1031), []
    real = Storages.spill

    def spill(self, value):
        written.extend([value.nbytes] * (not value.saved))
        real(self, value)

    monkeypatch.setattr(Storages, "spill", spill)
    trained(chat_job(tmp_path / "run", base, adapter=adapters.lora, memory=memory("offload"), steps=4))
    assert 0 < written.count(128 * 1031 * 4) <= 6
