"""An 8B Llama with LoRA trains on 131,072 tokens within a 24 GiB card and 64 GiB of RAM."""

import os
from itertools import islice

import pytest
import torch
from harness import adamw
from transformers import AutoModelForCausalLM, LlamaConfig

from tightfit.engine import fit
from tightfit.engine.models import adapters
from tightfit.engine.runtime.tiling.sweep import Sweep

pytestmark = [pytest.mark.gpu, pytest.mark.long, pytest.mark.usefixtures("dry")]
GIB, TOKENS = 2**30, 131072
LAYERS = int(os.environ.get("TIGHTFIT_LAYERS", "32"))  # fewer, to try the test
# A layer's weights and its input take 1.4 GiB of it.
RAM = int((64 - 1.4 * (32 - LAYERS)) * GIB)


def build():
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(
        vocab_size=128256, num_hidden_layers=LAYERS, max_position_embeddings=TOKENS, use_cache=False, **shape
    )
    with torch.device("cuda"):
        return adapters.lora(r=32)(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))


def test_a_long_context_keeps_to_the_card_and_the_ram(card, monkeypatch):
    """Its first two passes have no plan. A sweep's tiles take the same memory, so only the first of each runs."""
    rounds = Sweep._rounds
    monkeypatch.setattr(Sweep, "_rounds", lambda sweep: islice(rounds(sweep), 1))
    card.set(tflops=160, memory_gbps=900, link_gbps=24)
    card.reset_peak()
    tokens, pinned = torch.randint(128256, (1, TOKENS)), []

    def loss(tokens):
        with torch.autocast("cuda", torch.bfloat16):
            return fitted.model(input_ids=(tokens := tokens.cuda()), labels=tokens).loss

    with fit(build, adamw, "24GiB", device="cuda", host_budget=RAM, split_products=True) as fitted:
        tier = fitted._controller.runtime.storages.tier
        for step in range(3):
            fitted.step(loss, tokens)
            pinned.append(card.counts().pinned_bytes)
            print(f"step {step}: {card.counts().peak_bytes / GIB:.2f} GiB on the card, {max(pinned) / GIB:.2f} pinned")
            assert card.counts().peak_bytes <= 24 * GIB
            assert max(*pinned, tier.ram.peak_bytes) <= RAM
            assert tier.disk.written_bytes == 0
        assert "rows of 14,336 or 128,256 values run in tiles" in fitted.describe()
        assert "1 of 3 steps followed a plan" in fitted.describe()
