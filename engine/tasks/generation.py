"""What the tasks that write text share."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch

from ..compat.patching import shadowed
from ..spec.errors import ConfigError
from .task import Encoded, Task, device_of

USUAL_NEW_TOKENS = 256
# Of the model's own generation config. The rest, such as sampling, is for ``generation.*`` to say.
_TOKEN_SETTINGS = ("_token_id", "suppress_tokens")


class Generating(Task):
    generates = True
    unfinished = 0  # how many texts were stopped before the model ended them

    def predict(self, model: Any, inputs: Sequence[Encoded]) -> list[tuple[Any, ...]]:
        return [(text,) for text in self.write(model, [own.tokens for own in inputs])]

    def write(self, model: Any, prompts: Sequence[list[int]], **limits: Any) -> list[str]:
        return [self.decode(tokens) for tokens in self.generate(model, prompts, **limits)]

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()

    def generate(self, model: Any, prompts: Sequence[list[int]], **limits: Any) -> list[list[int]]:
        """The tokens that follow each prompt, up to its end token. ``limits`` win over the job's settings."""
        if not hasattr(model, "generation_config"):
            raise ConfigError(f"A {type(model).__name__} cannot generate text. That takes a Hugging Face model.")
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        width, is_decoder = max(map(len, prompts)), not base.config.is_encoder_decoder
        config = self._config(base, width if is_decoder else 1, limits)
        # A decoder goes on from the last position, so its prompts are padded on the left.
        mask = torch.arange(width) < torch.tensor([len(prompt) for prompt in prompts])[:, None]
        mask = mask.flip(1) if is_decoder else mask
        tokens = torch.full(mask.shape, config.pad_token_id).masked_scatter(
            mask, torch.tensor([*itertools.chain(*prompts)])
        )
        device = device_of(model)
        with shadowed(base, "generation_config", config):
            output = model.generate(input_ids=tokens.to(device), attention_mask=mask.long().to(device))
        rows = output[:, width if is_decoder else 1 :].tolist()
        texts = [list(itertools.takewhile(lambda token: token not in (config.eos_token_id or ()), row)) for row in rows]
        self.unfinished += sum(len(text) == len(row) for text, row in zip(texts, rows, strict=True))
        return texts

    def exchanges(self, batch: Mapping[str, Any]) -> list[tuple[list[int], str]]:
        """The prompts in a batch, each with the text that should follow it."""
        raise ConfigError("metrics: rouge needs answers to compare with, as data=chat has them. Remove it.")

    def _config(self, model: Any, taken: int, limits: Mapping[str, Any]) -> Any:
        """``taken`` is how many of the model's positions the prompts take."""
        own = model.generation_config
        settings = {key: value for key, value in own.to_diff_dict().items() if key.endswith(_TOKEN_SETTINGS)}
        settings.pop("forced_eos_token_id", None)  # It would pass a text that was cut for one that has ended.
        listed = own.eos_token_id if isinstance(own.eos_token_id, list) else [own.eos_token_id]
        ends = [token for token in dict.fromkeys([*listed, self.info.end_token]) if token is not None]
        settings |= {"eos_token_id": ends or None, "pad_token_id": ends[0] if ends else 0}
        settings |= {"use_cache": True, "max_new_tokens": USUAL_NEW_TOKENS}
        settings |= {key: value for key, value in {**asdict(self.generation), **limits}.items() if value is not None}
        settings["do_sample"] = self.generation.samples
        if self.generation.samples:
            settings.setdefault("top_k", 0)  # or transformers keeps the best 50
        else:
            settings.pop("temperature", None)
        if positions := getattr(model.config.get_text_config(), "max_position_embeddings", None):
            if taken >= positions:
                raise ConfigError(f"A prompt has {taken:,} tokens, and the model takes {positions:,}. Shorten it.")
            settings["max_new_tokens"] = min(settings["max_new_tokens"], positions - taken)
        return type(own)(**settings)
