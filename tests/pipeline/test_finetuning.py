"""A Hugging Face model fine-tuned on two stages ends in the folders that one process writes.

Each stage has to import transformers, hence the mark. test_processes.py has the same keys on a plain model.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch
from toy_jobs import memory, metric, result_of, run, run_apart, toy

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_two_stages_fine_tune_as_one_process_does(tmp_path, adapter):
    from peft import AutoPeftModelForCausalLM
    from toy_chats import saved_model, write_chats
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tightfit.engine.data import chat
    from tightfit.engine.models import adapters, hf

    base, chats = saved_model(tmp_path / "base", tie_word_embeddings=True), write_chats(tmp_path / "chats.jsonl")
    whole = toy(
        tmp_path / "whole",
        model=partial(hf.load, base),
        data=partial(chat.load, chats, base, val_path=chats),
        adapter=adapters.lora if adapter == "lora" else None,
        param_groups=({"match": "*layers.1.*", "lr": 0.01},),
        metrics={"perplexity": None},
        eval_every=1,
        keep_best="val_perplexity",
        save_every=1,
        steps=2,
    )
    cut = replace(whole, folder=tmp_path / "cut", memory=memory("gpipe", stages=2), microbatches=3)
    assert run(whole).status == "ok"
    assert run_apart(cut, 2) == [0, 0], result_of(cut.folder)["error"]
    for name in ("loss", "val_loss", "val_perplexity"):
        assert metric(cut.folder, name) == pytest.approx(metric(whole.folder, name), rel=1e-3)
    loader = AutoModelForCausalLM if adapter == "none" else AutoPeftModelForCausalLM
    for kind in ("weights", "best"):
        ours, theirs = (loader.from_pretrained(job.folder / kind).state_dict() for job in (cut, whole))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)
        assert AutoTokenizer.from_pretrained(cut.folder / kind).chat_template
