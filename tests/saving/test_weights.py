import contextlib
import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from toy_jobs import assert_identical, toy, trained

from tightfit.engine.memory.slicing import PIECE_BYTES, byte_size, pieces
from tightfit.engine.saving import weights
from tightfit.engine.saving.tensor_file import stored_tensors, write_tensors


def awkward_tensors():
    return {
        "flags": torch.rand(3) > 0.5,
        "count": torch.tensor(7),
        "empty": torch.empty(0, 4),
        "half": torch.randn(5, 3).bfloat16(),
        "transposed": torch.randn(700, 900).t(),
        "long_rows": torch.randn(2, 300_000),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    }


def test_the_safetensors_package_reads_what_is_written_and_so_do_we(tmp_path):
    tensors = awkward_tensors()
    write_tensors(tmp_path / "file", tensors, contextlib.nullcontext)
    assert_identical(load_file(tmp_path / "file"), tensors)
    read = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    for name, stored in stored_tensors(tmp_path / "file").items():
        stored.read_into(read[name])
    assert_identical(read, tensors)


def test_no_piece_is_large_or_a_copy():
    for tensor in awkward_tensors().values():
        for piece in pieces(tensor):
            assert byte_size(piece) <= PIECE_BYTES
            assert piece.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr()


def test_a_tied_tensor_is_saved_under_its_first_name(tmp_path):
    def model():
        layers = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3))
        layers[1].weight = layers[0].weight
        return layers

    assert trained(toy(tmp_path, model=model)).keys() == {"0.weight", "0.bias", "1.bias", "2.weight", "2.bias"}


@pytest.mark.parametrize("shard_bytes", [weights.SHARD_BYTES, 2000])
def test_from_pretrained_loads_a_hugging_face_model_back(tmp_path, monkeypatch, shard_bytes):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(weights, "SHARD_BYTES", shard_bytes)
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, bos_token_id=0, eos_token_id=0)
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(32).view(4, 8) % 16]
    saved = trained(toy(tmp_path, model=lambda: transformers.GPT2LMHeadModel(config), data=lambda: rows, steps=1))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "weights").state_dict()
    assert_identical(loaded, saved | {"lm_head.weight": saved["transformer.wte.weight"]})
    if shard_bytes == 2000:
        index = json.loads((tmp_path / "weights" / "model.safetensors.index.json").read_text())["weight_map"]
        assert index.keys() == saved.keys() and len(set(index.values())) > 2
