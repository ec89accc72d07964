import os

import torch
import transformers
from toy_chats import saved_model

from tightfit.engine.compat.dispatch import DispatchMode
from tightfit.engine.compat.pretrained import as_saved, attention_kind, config_attribute, loading_on_this_thread


class Conversions(DispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten._to_copy.default and args[0].dtype == torch.bfloat16
        return func(*args, **(kwargs or {}))


def test_a_mode_sees_every_weight_converted(tmp_path):
    folder, before = saved_model(tmp_path, dtype=torch.bfloat16), dict(os.environ)
    with loading_on_this_thread(), Conversions() as seen:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert seen.count >= len(list(model.parameters())), "transformers converts weights where no budget holds"
    assert os.environ == before


def test_names_are_those_of_the_files(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved_model(tmp_path, "gpt_neox"))
    assert "embed_out.weight" in as_saved(model, model.state_dict()), "transformers renames weights another way"


def test_the_kind_of_attention_is_set_and_read():
    config = transformers.LlamaConfig()
    setattr(config, config_attribute(config, "attn_implementation"), "eager")
    assert attention_kind(config) == "eager", "transformers keeps the kind of attention elsewhere"
