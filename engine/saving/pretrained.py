"""What ``save_pretrained`` writes beside a Hugging Face model's weights: its configuration and its tokenizer."""

import copy
import functools
import json
import shutil
from pathlib import Path
from typing import Any

from ..compat.tensors import is_wrapper
from ..data.hub import is_hub_name, local_folder
from ..data.info import DataInfo
from ..models.origin import origin_of
from ..spec.paths import replace_text

GENERATION_FILE = "generation_config.json"
# Of tokenizers, and of the processors that prepare images and sound.
_TOKENIZER_FILES = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*",
    "*vocab*.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "*.model",
    "*.spm",
    "*.tokenizer",
    "bpe.codes",
    "dict.txt",
    "emoji.json",
    "byte_maps.json",
    "normalizer.json",
    "word_shape.json",
    "word_pronunciation.json",
    "*processor_config.json",
)


def saved_config(model: Any, info: DataInfo) -> Any:
    """A copy, since training may go on."""
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    if (use_cache := origin_of(model).use_cache) is not None:
        config.use_cache = use_cache
    if info.labels and len(info.labels) == config.num_labels:
        config.id2label = dict(enumerate(info.labels))
        config.label2id = {name: number for number, name in enumerate(info.labels)}
    if info.pixels and getattr(config, "pretrained_cfg", None):  # timm's
        config.pretrained_cfg |= {"mean": list(info.pixels[0]), "std": list(info.pixels[1])}
    return config


def write_config(folder: Path, model: Any, info: DataInfo) -> None:
    config = saved_config(model, info)
    if any(map(is_wrapper, model.parameters())):  # They are saved unpacked.
        vars(config).pop("quantization_config", None)
    config.to_json_file(folder / "config.json")
    if model.can_generate() and model.generation_config is not None:
        (stopping_config(model, info) or model.generation_config).to_json_file(folder / GENERATION_FILE)


def stopping_config(model: Any, info: DataInfo) -> Any:
    """A generation config that also stops at the token that ends the data's answers; None if the model's own does."""
    if info.end_token is None or not model.can_generate() or model.generation_config is None:
        return None
    own = model.generation_config.eos_token_id
    ends = [own] if isinstance(own, int) else list(own or ())
    if info.end_token in ends:
        return None
    config = copy.deepcopy(model.generation_config)
    config.eos_token_id = [*ends, info.end_token]
    return config


def write_tokenizer(folder: Path, model: Any, info: DataInfo) -> None:
    """The data's tokenizer or else the model's. Its files are copied: loading it would count against the budget."""
    names = (info.tokenizer, origin_of(model).tokenizer, getattr(model, "name_or_path", None))
    for source in filter(None, (_tokenizer_folder(name) for name in names if name)):
        files = {file for pattern in _TOKENIZER_FILES for file in source.glob(pattern) if file.is_file()}
        for file in files:
            target = folder / file.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
        if files:
            break
    # The next tool must normalize images as training did, whatever the model's first training used.
    if info.pixels and (file := folder / "preprocessor_config.json").exists():
        ours = {"do_normalize": True, "image_mean": info.pixels[0], "image_std": info.pixels[1]}
        replace_text(file, json.dumps(json.loads(file.read_bytes()) | ours, indent=2) + "\n")


def _tokenizer_folder(name: str) -> Path | None:
    """For a model on the hub whose tokenizer this job has not used, its files are fetched."""
    return local_folder(name, "tokenizer_config.json") or _fetched(name)


@functools.cache
def _fetched(name: str) -> Path | None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    patterns = ["config.json", *_TOKENIZER_FILES]  # it warns if none matches
    try:
        return Path(snapshot_download(name, allow_patterns=patterns)) if is_hub_name(name) else None
    except Exception:  # Trained weights must be saved whatever the network does.
        return local_folder(name)
