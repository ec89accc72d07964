"""The defaults that naming a card gives a Hugging Face model.

They hold under every command, so that the keys that were planned train what was planned.
"""

from tightfit.engine.spec.cards import CARDS

from .compose import Composed
from .settings import Setting

ASSUMED = "assumed for hardware.gpu"  # the origin of these settings
_TEXT_CONTEXT = 128
_WEIGHTS = {"bf16": "bfloat16", "fp16": "float16"}


def assumed_settings(job: Composed, command: str) -> list[Setting]:
    """For the keys that the user has left open."""
    config, model = job.config, job.config["model"]
    if config["hardware"]["gpu"] is None or job.choices["model"] != "hf":
        return []
    given = {setting.key for setting in job.applied}
    usual = "bf16" if CARDS[config["hardware"]["gpu"]].is_ampere_or_later else "fp16"
    of_weights = next((name for name, dtype in _WEIGHTS.items() if dtype == model["dtype"]), usual)
    precision = config["precision"] if "precision" in given else of_weights
    # Weights that are trained stay in float32, since 16 bits lose small updates.
    dtype = _WEIGHTS.get(precision, "float32") if config["adapter"]["_target_"] else "float32"
    values = {"precision": precision, "model.dtype": dtype}
    if command == "plan":
        values["batch_size"] = config["batch_size"]
        # Random tokens make rows of the same shape as the default text does, and need no tokenizer.
        has_data = any(setting.group == "data" for setting in job.applied)
        if not has_data and model["task"] in (None, "causal_lm", "masked_lm"):
            values |= {"data": "synthetic_tokens", "model.context": _TEXT_CONTEXT}
    return [Setting(key, value, origin=ASSUMED) for key, value in values.items() if key not in given]
