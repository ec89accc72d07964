"""On a GPU, a fine-tune is the same under offload, and its adapter loads on the CPU."""

from functools import partial

import pytest
import torch
from toy_jobs import run, toy, weights

from tightfit.engine.data import chat, preference
from tightfit.engine.models import adapters, hf
from tightfit.engine.spec.job import Generation
from tightfit.engine.spec.options import MemoryOptions, Strategy
from tightfit.engine.tasks.preference import DPOLoss

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("adapter", "dtype"), [(adapters.lora, "float32"), (adapters.qlora, "bfloat16")])
def test_an_adapter_trains_alike_under_offload(tmp_path, adapter, dtype):
    peft, *_ = map(pytest.importorskip, ("peft", "chardet", "torchao" if adapter is adapters.qlora else "torch"))
    from toy_chats import saved_model, write_chats

    base = saved_model(
        tmp_path / "base", dtype=torch.bfloat16, hidden_size=512, intermediate_size=1024, initializer_range=0.02
    )
    data = partial(chat.load, write_chats(tmp_path / "chats.jsonl"), base, pack=True)
    for name in ("none", "offload"):
        keys = {"adapter": adapter, "memory": MemoryOptions(Strategy(name), device="cuda")}
        result = run(toy(tmp_path / name, model=partial(hf.load, base, dtype=dtype), data=data, steps=3, **keys))
        assert result.status == "ok", result.error
    torch.testing.assert_close(weights(tmp_path / "offload"), weights(tmp_path / "none"), rtol=1e-2, atol=1e-4)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "offload/weights")
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


@pytest.mark.slow
def test_dpo_trains_as_on_the_cpu_and_its_model_answers(tmp_path, capsys):
    from toy_chats import PAIRS, saved_model, write_lines

    base = saved_model(tmp_path / "base")
    path = write_lines(tmp_path / "a.jsonl", [{"prompt": q, "chosen": a, "rejected": "No."} for q, a in PAIRS])
    keys = {"model": partial(hf.load, base), "data": partial(preference.load, path, base, val_path=path), "steps": 2}
    keys |= {
        "loss": DPOLoss,
        "optimizer": partial(torch.optim.SGD, lr=1e-3),
        "generation": Generation(max_new_tokens=3),
    }
    on_gpu = MemoryOptions(Strategy("offload"), device="cuda")
    ours, theirs = run(toy(tmp_path / "gpu", memory=on_gpu, **keys)), run(toy(tmp_path / "cpu", **keys))
    assert ours.metrics == pytest.approx(theirs.metrics, rel=1e-2), ours.error
    assert capsys.readouterr().out.count("Before:") == 2
    used = run(toy(tmp_path, command="predict", weights=tmp_path / "gpu/weights", memory=on_gpu, **keys))
    assert used.status == "ok" and len((tmp_path / "predictions.csv").read_text().splitlines()) > len(PAIRS), used.error
