import copy
import re

import pytest
import torch
from torch import nn
from torchao.quantization import to_nf4
from toy_chats import saved_model

from tightfit.engine.models import adapters, hf, vision
from tightfit.engine.models.nf4 import NF4Linear
from tightfit.engine.spec.errors import ConfigError


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("base"), "gpt2", dtype=torch.bfloat16)


def trained_layers(model):
    return {
        re.sub(r"\.(lora_|modules_to_save).*", "", name).rpartition(".")[2]
        for name, w in model.named_parameters()
        if w.requires_grad
    }


def test_a_4_bit_layer_computes_with_torchaos_weights_and_saves_only_its_parts():
    layer, x = nn.Linear(128, 256), torch.randn(3, 5, 128, requires_grad=True)
    quantized, saved = NF4Linear(layer.weight, layer.bias), []
    assert torch.equal(quantized.weight, to_nf4(layer.weight.detach()).get_original_weight())
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        ours = quantized(x)
    assert sum(tensor.nbytes for tensor in saved) < layer.weight.nbytes / 6
    theirs = nn.functional.linear(x, quantized.weight, layer.bias)
    torch.testing.assert_close(*((y, torch.autograd.grad(y.square().sum(), x)) for y in (ours, theirs)))


@pytest.mark.parametrize(
    ("dtype", "kind"), [("auto", torch.bfloat16), ("float16", torch.float16), ("float32", torch.float32)]
)
def test_qlora_stays_near_the_model_in_each_dtype(base, dtype, kind):
    model, tokens = hf.load(base, dtype=dtype).eval(), torch.arange(16)[None]
    assert (
        {weight.dtype for weight in model.parameters()}
        == {kind}
        == {hf.load(base, dtype=dtype, pretrained=False).dtype}
    )
    quantized = adapters.qlora()(copy.deepcopy(model))
    assert sum(isinstance(layer, NF4Linear) for layer in quantized.modules()) == 8
    output, exact = quantized(tokens, labels=tokens), model(tokens).logits
    assert 0 < (output.logits - exact).float().norm() < 0.4 * exact.float().norm()
    output.loss.backward()
    assert all(
        w.grad.any() and w.dtype == torch.float32 for name, w in quantized.named_parameters() if "lora_B" in name
    )


@pytest.mark.parametrize(
    ("targets", "layers"),
    [(None, {"c_attn", "c_proj", "c_fc"}), ("c_fc", {"c_fc"}), (["c_attn"], {"c_attn"}), (r".*mlp\.c_p.*", {"c_proj"})],
)
def test_targets_choose_the_layers(base, targets, layers):
    assert trained_layers(adapters.lora(targets=targets)(hf.load(base))) == layers


def test_a_new_head_is_trained_with_the_adapter():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1000))
    vision._fit_head(model, 3)
    assert "base_model.model.1.modules_to_save.default.weight" in adapters.lora()(model).state_dict()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"targets": ["c_attn", "q_proj"]}, "no layer q_proj. Its layers are named wte, wpe, c_attn"),
        ({"targets": ".*nothing"}, "Set adapter.targets"),
        ({"targets": "("}, "a regular expression"),
        ({"alpha": 0}, "adapter.alpha=0"),
    ],
)
def test_a_bad_key_is_named(base, keys, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        adapters.lora(**keys)(hf.load(base))
