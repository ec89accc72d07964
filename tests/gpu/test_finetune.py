"""On a GPU, a fine-tune is the same under offload, and its adapter loads on the CPU."""

from functools import partial

import pytest
import torch
from toy_jobs import run, toy, weights

from tightfit.engine.data import chat
from tightfit.engine.models import adapters, hf
from tightfit.engine.spec.options import MemoryOptions, Strategy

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
