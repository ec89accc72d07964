"""A tiny tokenizer with a chat template, tiny models for it, and files of rows. Nothing is downloaded."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHATML = (
    "{% for m in messages %}{{ '<start>' + m.role + '\\n' + m.content + '<end>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start>assistant\\n' }}{% endif %}"
)
PAIRS = [
    ("Name a colour.", "Teal."),
    ('Translate "café" for me; thanks.', "Coffee,\nor a place that serves it."),
    ("Add 2 and 40.", "42"),
    ("Größe?", "Fünf € für crème brûlée."),
]
T5 = {"d_ff": 64, "d_kv": 16, "dropout_rate": 0.0, "decoder_start_token_id": 257, "num_decoder_layers": 2}


def tokenizer(template=CHATML, **special):
    """A token for each byte, and one that joins a space to an H."""
    letters = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠH"]
    core = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, [("Ġ", "H")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<start>", "<end>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=template, **special
    )


def saved_model(folder, family="llama", auto=transformers.AutoModelForCausalLM, dtype=torch.float32, **config):
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": 259, "bos_token_id": 257, "eos_token_id": 258, "initializer_range": 0.2}
    torch.manual_seed(0)
    auto.from_config(transformers.AutoConfig.for_model(family, **shape | tokens | config)).to(dtype).save_pretrained(
        folder
    )
    tokenizer().save_pretrained(folder)
    return str(folder)


def turns(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_chats(path, pairs=PAIRS):
    return write_lines(path, [{"messages": turns(*pair)} for pair in pairs])
