"""DPO: the paper's loss, against the model as it began, however the run is divided or interrupted."""

import math
import re
from dataclasses import replace
from functools import partial

import pytest
import torch
import toy_chats
from peft import AutoPeftModelForCausalLM
from toy_chats import PAIRS, saved_model, turns, write_lines
from toy_jobs import assert_close, assert_identical, memory, metric, result_of, run, run_apart, toy, trained, weights
from transformers import AutoModelForCausalLM

from tightfit.engine.data import preference
from tightfit.engine.models import adapters, hf
from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.tasks.preference import DPOLoss

BAD = "No idea."
ROWS = [{"prompt": question, "chosen": answer, "rejected": BAD} for question, answer in PAIRS]
TOKENIZER = toy_chats.tokenizer()
SGD = partial(torch.optim.SGD, lr=0.002)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """GPT-2 has dropout, which must not set the model apart from its reference."""
    return saved_model(tmp_path_factory.mktemp("base"), "gpt2")


@pytest.fixture
def job(base, tmp_path):
    path = write_lines(tmp_path / "pairs.jsonl", ROWS)

    def make(name, **keys):
        own = {"model": partial(hf.load, base), "data": partial(preference.load, path, base, val_path=path)}
        own |= {"loss": partial(DPOLoss, 0.2), "optimizer": SGD, "steps": 2}
        return toy(tmp_path / name, **own | keys)

    return make


def texts_of(question, answer):
    prompt = TOKENIZER.apply_chat_template(turns(question, answer)[:1], add_generation_prompt=True, tokenize=False)
    return prompt, f"{answer}<end>\n"


def log_odds(model):
    def log_probability(prompt, answer):
        start, tokens = len(TOKENIZER.encode(prompt)), torch.tensor(TOKENIZER.encode(prompt + answer))
        scores = model.eval()(tokens[None]).logits[0, start - 1 : -1].log_softmax(-1)
        return scores.gather(1, tokens[start:, None]).sum().detach()

    return torch.stack([log_probability(*texts_of(q, a)) - log_probability(*texts_of(q, BAD)) for q, a in PAIRS])


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_the_loss_and_the_rewards_are_the_papers(train, launch, base, adapter):
    ran = train(
        base, "preference", ROWS, f"adapter={adapter}", "loss.beta=0.2", "optimizer=sgd", "optimizer.lr=1e-3"
    ).ok()
    loader = AutoModelForCausalLM if adapter == "none" else AutoPeftModelForCausalLM
    start = log_odds(AutoModelForCausalLM.from_pretrained(base))
    rewards = 0.2 * (log_odds(loader.from_pretrained(ran.folder / "weights")) - start)
    assert ran.metric("loss") == pytest.approx([math.log(2)]) and ran.metric("reward_margin") == [0]
    expected = {"val_reward_accuracy": int((rewards > 0).sum()) / 4, "val_reward_margin": float(rewards.mean())}
    assert ran.result.metrics == pytest.approx(expected, abs=1e-4) and rewards.mean() > 0.01
    assert ran.result.val_loss == pytest.approx(-torch.nn.functional.logsigmoid(rewards).mean().item(), abs=1e-4)
    assert launch("eval", ran.folder).ok().result.val_loss == ran.result.val_loss


def test_the_reference_has_the_adapter_that_the_job_goes_on_from(train, launch, base):
    first = train(base, "chat", ROWS, "adapter=lora", "optimizer.lr=1e-2", "data.val_path=null").ok().folder / "weights"
    ran = train(first, "preference", ROWS, "adapter=lora", "generation.max_new_tokens=2").ok()
    start, end = (log_odds(AutoPeftModelForCausalLM.from_pretrained(own)) for own in (first, ran.folder / "weights"))
    assert ran.result.metrics["val_reward_margin"] == pytest.approx(0.1 * float((end - start).mean()), abs=1e-4)
    assert launch("eval", ran.folder).ok().result.metrics == ran.result.metrics and "Before:" in ran.output


def test_the_loss_of_a_large_vocabulary_runs_in_tiles_to_the_same_bits(job, tmp_path):
    model = partial(hf.load, saved_model(tmp_path / "wide", vocab_size=20_000))
    plain, ours = job("plain", model=model), job("ours", model=model, memory=memory("auto", "55%"))
    assert_identical(trained(ours), trained(plain))
    assert result_of(ours.folder)["tensor_peak_bytes"] < 0.55 * result_of(plain.folder)["tensor_peak_bytes"]


def test_the_losses_are_trls(job, base, tmp_path):
    import datasets
    import trl

    ours = job("ours", steps=3)
    trained(ours)
    rows = [{"prompt": turns(q, a)[:1], "chosen": turns(q, a)[1:], "rejected": turns(q, BAD)[1:]} for q, a in PAIRS]
    options = trl.DPOConfig(
        str(tmp_path / "trl"),
        beta=0.2,
        max_steps=3,
        per_device_train_batch_size=4,
        learning_rate=0.002,
        optim="sgd",
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    trainer = trl.DPOTrainer(
        base,
        args=options,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=toy_chats.tokenizer(pad_token="<end>"),
    )
    trainer.train()
    for name, theirs in (("loss", "loss"), ("reward_margin", "rewards/margins")):
        expected = [line[theirs] for line in trainer.state.log_history[:3]]
        assert metric(ours.folder, name) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("adapter", [None, partial(adapters.lora, dropout=0.3)], ids=["full", "lora"])
def test_a_resumed_run_keeps_its_reference(job, adapter):
    keys = {"adapter": adapter, "batch_size": 1, "shuffle": True}
    whole = trained(job("whole", steps=6, **keys))
    for done in (1, 5):
        trained(first := job(f"first{done}", steps=done, **keys))
        assert_identical(trained(job(f"rest{done}", steps=6, resume=first.folder, **keys)), whole)


def test_a_resume_does_not_take_another_model_for_its_reference(job, tmp_path):
    other = partial(hf.load, saved_model(tmp_path / "other", "gpt2", initializer_range=0.5))
    whole = job("whole", steps=3, batch_size=2, save_every=1)
    expected = trained(whole)
    resumed = job("resumed", steps=3, batch_size=2, model=other, resume=whole.folder / "checkpoints/step-00000002")
    assert_identical(trained(resumed), expected)
    trained(short := job("short", steps=1, batch_size=2))
    assert "is not the one that the run began" in run(job("on", batch_size=2, model=other, resume=short.folder)).error


def test_the_rate_is_lower_than_for_supervised_training(train, base):
    assert train(base, "preference", ROWS, "data.val_path=null").ok().metric("lr") == [1e-5]


@pytest.mark.parametrize(
    "strategy",
    [memory("offload", slices=2), memory("checkpoint"), memory("auto", "80%"), memory("dtr", "80%"), memory("region")],
)
def test_a_strategy_changes_no_bit(job, strategy):
    plain, ours = job("plain", steps=3), job("ours", steps=3, memory=strategy)
    assert_identical(trained(ours), trained(plain))
    assert metric(ours.folder, "reward_margin") == metric(plain.folder, "reward_margin")


def test_a_step_in_parts_is_the_whole_step(job):
    whole, parts = job("whole"), job("parts", batch_size=3, microbatches=2, accumulate=2)
    assert_close(trained(parts), trained(whole))
    assert metric(parts.folder, "reward_margin") == pytest.approx(metric(whole.folder, "reward_margin"), abs=1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        {"batch_size": 3, "nproc": 2},
        {"batch_size": 3, "nproc": 2, "shard": True},
        {"memory": memory("gpipe", stages=2), "microbatches": 3},
    ],
    ids=["nproc", "shard", "gpipe"],
)
def test_two_processes_train_as_one(job, keys):
    whole, ours = job("whole"), job("ours", **keys)
    expected = trained(whole)
    assert run_apart(ours, 2) == [0, 0], result_of(ours.folder)["error"]
    assert_close(weights(ours.folder), expected)
    for name in ("loss", "reward_margin", "val_loss", "val_reward_margin"):
        assert metric(ours.folder, name) == pytest.approx(metric(whole.folder, name), abs=1e-4)


def sharegpt(text, speaker="gpt"):
    return {"from": speaker, "value": text}


LAYOUTS = {
    "text": lambda q, a: {"prompt": q, "chosen": a, "rejected": BAD},
    "messages": lambda q, a: {"prompt": turns(q, a)[:1], "chosen": turns(q, a)[1:], "rejected": turns(q, BAD)[1:]},
    "whole conversations": lambda q, a: {"prompt": q, "chosen": turns(q, a), "rejected": turns(q, BAD)},
    "sharegpt": lambda q, a: {
        "conversations": [sharegpt(q, "human")],
        "chosen": sharegpt(a),
        "rejected": sharegpt(BAD),
    },
    "alpaca": lambda q, a: {"instruction": q, "input": "", "chosen": a, "rejected": BAD},
    "input": lambda q, a: {"input": q, "chosen": a, "rejected": BAD},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_both_answers_after_the_prompt(base, tmp_path, layout):
    rows = [LAYOUTS[layout](*pair) for pair in [*PAIRS, ("Same?", BAD), ("Empty?", "")]]
    pairs = preference.load(write_lines(tmp_path / "a.jsonl", rows), base)["train"]
    assert "2 dropped (1 without a question and both answers" in pairs.info.summary
    for pair, (question, chosen) in zip(pairs, PAIRS, strict=True):
        for row, answer in zip(pair["answers"], (chosen, BAD), strict=True):
            parts = (row["input_ids"][row["labels"] == -100], row["labels"][row["labels"] != -100])
            assert tuple(map(TOKENIZER.decode, parts)) == texts_of(question, answer)


def test_a_loss_or_a_dropout_that_would_be_ignored_is_refused(job, base):
    assert "Set loss=dpo" in run(job("a", loss=torch.nn.CrossEntropyLoss)).error
    assert "Set data=preference" in run(replace(toy(job("b").folder), loss=DPOLoss)).error
    assert "model.config.attn_pdrop" in run(job("c", model=partial(hf.load, base, config={"attn_pdrop": 0.2}))).error
    with pytest.raises(ConfigError, match=re.escape("loss.beta=0 must be")):
        DPOLoss(0)
