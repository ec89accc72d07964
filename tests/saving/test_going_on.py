"""A finished run is exported as one folder, and can be the model of the next job."""

import json
import math
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from toy_chats import PAIRS, saved_model, tokenizer, write_chats, write_lines
from toy_jobs import assert_identical, memory, metric, run, toy, trained, weights
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tightfit.engine.data import chat, preference, table
from tightfit.engine.models import adapters, hf
from tightfit.engine.tasks.preference import DPOLoss

TOKENS = torch.arange(250, 259)[None]
WITH_TOOL = [("Use <tool>.", "<tool> it is."), *PAIRS[:1]]


def chat_job(folder, model, pairs=PAIRS, add_tokens=None, **keys):
    path, model = write_chats(folder.with_suffix(".jsonl"), pairs), str(model)
    data = partial(chat.load, path, model, val_path=path, add_tokens=add_tokens)
    return toy(folder, **{"model": partial(hf.load, model), "data": data, "steps": 2, "save_every": None} | keys)


def table_job(folder, model, labels="bcab", order=None, task=None, **keys):
    rows = [{"text": question, "label": label} for (question, _), label in zip(PAIRS, labels, strict=True)]
    path, model = write_lines(folder.with_suffix(".jsonl"), rows), str(model)
    data = partial(table.load, path, model, val_path=path, labels=order, task=task)
    return toy(folder, model=partial(hf.load, model), data=data, steps=2, **{"save_every": None} | keys)


def finished(job):
    result = run(job)
    assert result.status == "ok", result.error
    return result


def exported(job, **keys):
    folder = job.folder.with_name(f"{job.folder.name}-export")
    finished(toy(folder, command="export", weights=job.folder / "weights", memory=memory("auto"), **keys))
    assert not (folder / "weights/adapter_config.json").exists()
    return folder / "weights"


def assert_same_logits(ours, theirs, tokens=TOKENS, **more):
    with torch.no_grad():
        first, second = (model.eval()(input_ids=tokens, **more).logits for model in (ours, theirs))
    torch.testing.assert_close(first, second, atol=1e-4, rtol=1e-4)


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("family", "config", "adapter"),
    [
        ("llama", {"eos_token_id": 3}, adapters.qlora),
        ("llama", {"tie_word_embeddings": True}, partial(adapters.lora, targets=["embed_tokens", "q_proj"])),
        ("gpt2", {}, adapters.lora),
        ("qwen3_moe", EXPERTS, adapters.lora),
    ],
)
def test_an_export_computes_what_peft_does(tmp_path, monkeypatch, family, config, adapter):
    base = saved_model(tmp_path / "base", family, **config)
    AutoModelForCausalLM.from_pretrained(base).save_pretrained(tmp_path / "shards", max_shard_size=20_000)
    tokenizer().save_pretrained(tmp_path / "shards")
    finished(job := chat_job(tmp_path / "run", tmp_path / "shards", adapter=adapter))
    monkeypatch.setattr("tightfit.engine.saving.weights.SHARD_BYTES", 50_000)
    ours = AutoModelForCausalLM.from_pretrained(folder := exported(job))
    assert_same_logits(ours, peft.AutoPeftModelForCausalLM.from_pretrained(job.folder / "weights"))
    assert not ours(TOKENS).logits.allclose(AutoModelForCausalLM.from_pretrained(base)(TOKENS).logits, atol=1e-2)
    assert ours.config.use_cache and 258 in torch.tensor(ours.generation_config.eos_token_id)
    assert AutoTokenizer.from_pretrained(folder).chat_template and not any(map(Path.is_symlink, folder.iterdir()))


def test_a_run_without_an_adapter_is_copied_or_cast(tmp_path):
    saved = trained(job := chat_job(tmp_path / "run", saved_model(tmp_path / "base")))
    assert_identical(weights(exported(job).parent), saved)
    halved = weights(exported(job, arguments={"model.dtype": "bfloat16"}).parent)
    assert_identical(halved, {name: tensor.bfloat16() for name, tensor in saved.items()})


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(("adapter", "rows"), [(None, 259), (adapters.lora, 259), (adapters.lora, 270)])
def test_added_tokens_are_trained_saved_and_exported(tmp_path, adapter, rows, is_tied):
    base = saved_model(tmp_path / "base", vocab_size=rows, tie_word_embeddings=is_tied)
    job = chat_job(tmp_path / "run", base, WITH_TOOL, ["<tool>", "</tool>"], adapter=adapter, memory=memory("offload"))
    result = finished(job)
    model = AutoModelForCausalLM.from_pretrained(folder := exported(job))
    assert AutoTokenizer.from_pretrained(folder).encode("<tool>") == [259] and model.config.vocab_size == max(rows, 261)
    before = AutoModelForCausalLM.from_pretrained(base)
    for layer in ("model.embed_tokens", "lm_head"):
        old, new = (each.get_submodule(layer).weight for each in (before, model))
        assert not new[259].allclose(old[259] if rows > 259 else old.mean(0), atol=1e-4)
        assert adapter is None or new[:259].equal(old[:259])
    if adapter:
        assert max(len(tensor) for tensor in weights(job.folder).values()) < 259
        assert_same_logits(model, peft.AutoPeftModelForCausalLM.from_pretrained(job.folder / "weights"), TOKENS + 2)
    # Other data, which lacks the token, is scored with the same model.
    other = chat_job(tmp_path / "eval", base, adapter=adapter, command="eval", weights=job.folder / "weights")
    assert finished(other).val_loss != result.val_loss


@pytest.mark.parametrize("tokens", [["<tool>"], ["</tool>", "<tool>"]])
def test_tokens_that_were_added_in_the_models_own_folder_are_trained(tmp_path, tokens):
    base = saved_model(tmp_path / "base")
    model, words = AutoModelForCausalLM.from_pretrained(base), tokenizer()
    words.add_tokens(tokens)
    model.resize_token_embeddings(len(words))
    for each in (model, words):
        each.save_pretrained(base)
    finished(job := chat_job(tmp_path / "run", base, WITH_TOOL, adapter=adapters.lora))
    rows = json.loads((job.folder / "weights/adapter_config.json").read_text())["trainable_token_indices"]
    assert rows == {key: list(range(259, len(words))) for key in ["model.embed_tokens", "lm_head"]}


def saved_by_peft(tmp_path, **options):
    """An adapter's folder with no tokenizer, and the model that it makes."""
    model = AutoModelForCausalLM.from_pretrained(saved_model(tmp_path / "base"))
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=16, **options))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(tmp_path / "adapter")
    return str(tmp_path / "adapter"), model


@pytest.mark.parametrize("adapter", [None, adapters.lora])
def test_embeddings_that_an_adapter_trained_outlast_an_added_token(tmp_path, adapter):
    folder, theirs = saved_by_peft(tmp_path, modules_to_save=["embed_tokens", "lm_head"])
    still = partial(torch.optim.SGD, lr=0)
    finished(job := chat_job(tmp_path / "run", folder, WITH_TOOL, "<tool>", adapter=adapter, optimizer=still))
    ours = AutoModelForCausalLM.from_pretrained(exported(job))
    torch.testing.assert_close(ours(TOKENS).logits[..., :259], theirs(TOKENS).logits, atol=1e-4, rtol=1e-4)


def test_an_adapter_on_the_hub_goes_on(tmp_path, monkeypatch):
    folder, theirs = saved_by_peft(tmp_path)
    monkeypatch.setattr("huggingface_hub.file_exists", lambda name, file: Path(folder, file).exists())
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **patterns: folder)
    still = partial(torch.optim.SGD, lr=0)
    finished(job := chat_job(tmp_path / "run", "someone/adapter", adapter=adapters.lora, optimizer=still))
    assert_same_logits(AutoModelForCausalLM.from_pretrained(exported(job)), theirs)


def test_a_tokenizer_of_another_model_is_refused(tmp_path):
    result = run(chat_job(tmp_path / "run", saved_model(tmp_path / "base", vocab_size=200)))
    assert result.exit_code == 2 and "the model knows 200 tokens" in result.error


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """An adapter with a row for an added token, whose base has another end token."""
    root = tmp_path_factory.mktemp("first")
    base = saved_model(root / "base", eos_token_id=3)
    job = chat_job(root / "run", base, WITH_TOOL, ["<tool>"], adapter=adapters.lora)
    return job.folder / "weights", finished(job).val_loss


@pytest.mark.parametrize("adapter", [None, adapters.lora])
def test_a_job_goes_on_from_an_adapter_and_then_needs_its_folder_no_more(tmp_path, monkeypatch, first, adapter):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(first[0], "moved", symlinks=True)
    result = finished(job := chat_job(tmp_path / "run", "moved", WITH_TOOL, adapter=adapter))
    assert metric(job.folder, "loss")[0] == pytest.approx(first[1], rel=1e-5) and result.val_loss < first[1]
    shutil.rmtree("moved")
    monkeypatch.chdir("/")
    finished(again := chat_job(tmp_path / "again", job.folder / "weights", WITH_TOOL, adapter=adapter))
    assert metric(again.folder, "loss")[0] == pytest.approx(result.val_loss, rel=1e-5)
    assert (again.folder / "weights/adapter_config.json").exists() == bool(adapter)
    assert AutoModelForCausalLM.from_pretrained(exported(again)).generation_config.eos_token_id == [3, 258]


def test_an_adapter_goes_on_in_4_bits_with_one_more_token_and_resumes(tmp_path, first):
    adapter = partial(adapters.qlora, dropout=0.1)
    job = chat_job(tmp_path / "run", first[0], [("<more>", "<tool>")], "<more>", adapter=adapter, save_every=1)
    whole = trained(replace(job, folder=tmp_path / "whole", steps=3))
    finished(job)
    assert_identical(trained(replace(job, folder=tmp_path / "resumed", steps=3, resume=job.folder)), whole)
    saved = json.loads((job.folder / "weights/adapter_config.json").read_text())
    assert saved["lora_dropout"] == 0.1 and saved["trainable_token_indices"]["lm_head"] == [259, 260]


@pytest.mark.parametrize(
    ("options", "words"),
    [({"r": 4}, "adapter.r=4"), ({"alpha": 8}, "adapter.alpha=16"), ({"targets": "q_proj"}, "other layers")],
)
def test_a_setting_that_the_adapter_cannot_take_is_refused(tmp_path, first, options, words):
    result = run(chat_job(tmp_path / "run", first[0], adapter=partial(adapters.lora, **options)))
    assert result.exit_code == 2 and words in result.error and "launch export" in result.error


def test_an_adapter_is_never_left_out(tmp_path, first):
    for job in (table_job(tmp_path / "a", first[0]), chat_job(tmp_path / "b", first[0], adapter=lambda: lambda m: m)):
        assert (result := run(job)).exit_code == 2 and "launch export" in result.error


def test_a_classifiers_adapter_goes_on_with_its_head_or_a_new_one(tmp_path):
    config = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    base = saved_model(tmp_path / "base", "bert", AutoModelForSequenceClassification, **config)
    keys = {"adapter": adapters.lora, "optimizer": partial(torch.optim.SGD, lr=0.01)}
    loss = finished(job := table_job(tmp_path / "run", base, order=list("cab"), **keys)).val_loss
    saved = job.folder / "weights"
    model = AutoModelForSequenceClassification.from_pretrained(exported(job))
    assert_same_logits(
        model, peft.AutoPeftModelForSequenceClassification.from_pretrained(saved, ignore_mismatched_sizes=True)
    )
    assert model.config.id2label == dict(enumerate("cab"))
    for name, changes in {"same": {}, "reordered": {"order": list("abc")}, "whole": {"adapter": None}}.items():
        finished(table_job(tmp_path / name, saved, **keys | changes))
        assert metric(tmp_path / name, "loss")[0] == pytest.approx(loss, rel=1e-5)
    assert len(trained(table_job(tmp_path / "more", saved, "abcd", **keys))["base_model.model.classifier.bias"]) == 4


def test_a_seq2seq_adapter_with_an_added_token_is_exported(tmp_path):
    shape = {"d_ff": 64, "d_kv": 16, "decoder_start_token_id": 0, "pad_token_id": 0}
    base = saved_model(tmp_path / "base", "t5", transformers.AutoModelForSeq2SeqLM, **shape)
    job = table_job(tmp_path / "run", base, ["<tool>", "b", "c", "d"], task="seq2seq_lm", adapter=adapters.lora)
    finished(job := replace(job, data=partial(job.data, add_tokens="<tool>")))
    ours = transformers.AutoModelForSeq2SeqLM.from_pretrained(exported(job))
    theirs = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(job.folder / "weights")
    assert_same_logits(ours, theirs, TOKENS + 1, decoder_input_ids=TOKENS + 1)


def test_dpo_goes_on_with_an_adapter_as_its_reference(tmp_path, first):
    rows = [{"prompt": question, "chosen": answer, "rejected": "No."} for question, answer in PAIRS]
    data = partial(preference.load, write_lines(tmp_path / "pairs.jsonl", rows), str(first[0]))
    finished(chat_job(tmp_path / "run", first[0], data=data, loss=DPOLoss, adapter=adapters.lora))
    before, after = metric(tmp_path / "run", "loss")
    assert before == pytest.approx(math.log(2)) and after < before


@pytest.mark.parametrize(
    ("targets", "is_tied"), [(["embed_tokens"], False), (["lm_head"], False), (["embed_tokens", "lm_head"], True)]
)
def test_added_tokens_are_trained_by_an_adapter_of_their_table(tmp_path, targets, is_tied):
    base = saved_model(tmp_path / "base", tie_word_embeddings=is_tied)
    job = chat_job(tmp_path / "run", base, WITH_TOOL, "<tool>", adapter=partial(adapters.lora, targets=targets))
    loss = finished(job).val_loss
    ours = AutoModelForCausalLM.from_pretrained(folder := exported(job))
    assert_same_logits(ours, peft.AutoPeftModelForCausalLM.from_pretrained(job.folder / "weights"), TOKENS + 1)
    assert not any(
        table.weight[259].allclose(table.weight[:259].mean(0)) for table in (ours.lm_head, ours.model.embed_tokens)
    )
    finished(chat_job(tmp_path / "again", folder, WITH_TOOL))
    assert metric(tmp_path / "again", "loss")[0] == pytest.approx(loss, rel=1e-5)
    if is_tied:
        result = run(replace(job, folder=tmp_path / "one", adapter=partial(adapters.lora, targets="lm_head")))
        assert result.exit_code == 2 and "both in adapter.targets" in result.error
