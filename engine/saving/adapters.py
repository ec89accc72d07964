"""An adapter's folder, as peft writes and reads it."""

import copy
import fnmatch
import json
import shutil
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..data.hub import local_folder
from ..data.info import DataInfo
from ..models.kinds import base_of, is_peft_model, is_transformers_model, task_of
from ..models.origin import origin_of
from ..models.vocabulary import vocabulary_of
from ..spec.adapter_folder import BASE_FOLDER, CONFIG_FILE, PEFT_PREFIX
from ..spec.paths import replace_text
from ..tasks.classification import Classifying
from .pretrained import GENERATION_FILE, saved_config, stopping_config

WEIGHTS_FILE = "adapter_model.safetensors"
_BASE_FILES = ("model*.safetensors*", "pytorch_model*.bin*")
# A base model that differs from its source only in these computes the same, or peft sees to it when it loads.
_HARMLESS = (
    *("dtype", "use_cache", "architectures", "transformers_version", "vocab_size", "_*", "[be]os_token_id"),
    *("quantization_config", "*dropout*", "*pdrop", "problem_type"),
)


def adapter_folder(name: str) -> Path:
    return Path("" if name == "default" else name)


def adapter_state(model: Any, name: str, base_config: Any) -> dict[str, Tensor]:
    """What peft saves, and whatever else training changes, which peft would leave out but does load."""
    from peft import get_peft_model_state_dict

    state = model.state_dict(keep_vars=True)
    is_resized = base_config is not None and _lacks_rows(model, name, base_config)
    chosen = get_peft_model_state_dict(model, dict(state), name, save_embedding_layers=is_resized)
    # peft would write a resized table that it trains whole three times.
    chosen = {key: t for key, t in chosen.items() if not {"original_module", "modules_to_save"} & {*key.split(".")}}
    if len(model.peft_config) == 1 and not model.peft_config[name].is_prompt_learning:
        changed = {key: weight for key, weight in model.named_parameters() if weight.requires_grad}
        for path, module in model.named_modules():
            if getattr(module, "track_running_stats", False):
                changed |= dict(nn.Module.named_buffers(module, path))
        taken = set(map(id, chosen.values()))
        chosen |= {key: tensor for key, tensor in changed.items() if id(tensor) not in taken and key in state}
    return chosen if is_peft_model(model) else {PEFT_PREFIX + key: tensor for key, tensor in chosen.items()}


def _lacks_rows(model: Any, name: str, base_config: Any) -> bool:
    """Whether the embeddings were resized, other than by rows that the adapter holds."""
    base, rows = base_of(model), getattr(model.peft_config[name], "trainable_token_indices", None)
    known, size = vocabulary_of(base_config) or 0, vocabulary_of(base.config) or 0
    if size <= known or not isinstance(rows, dict):
        return size != known
    has_own_head = base.get_output_embeddings() is not None and not getattr(base.config, "tie_word_embeddings", False)
    return sum({*range(known, size)} <= {*tokens} for tokens in rows.values()) < 1 + has_own_head


def source_config(model: Any) -> Any:
    """The configuration that the base model has when it is loaded by its name, or None if it cannot be."""
    base = base_of(model)
    if not (is_transformers_model(base) and origin_of(base).is_pretrained and base.name_or_path):
        return None
    source = local_folder(base.name_or_path)
    return type(base.config).from_pretrained(source) if source and (source / "config.json").exists() else None


def write_adapter_configs(partial: Path, folder: Path, model: Any, base_config: Any, info: DataInfo) -> None:
    """``partial`` is being filled, and will be ``folder``."""
    base, base_name = base_of(model), None
    if base_config is not None:
        config = saved_config(base, info)
        base_name = str(Path(base.name_or_path).absolute()) if Path(base.name_or_path).is_dir() else base.name_or_path
        # Only a classifier looks for the padding token.
        harmless = _HARMLESS + ("pad_token_id",) * (not issubclass(task_of(base), Classifying))
        generation = stopping_config(base, info)
        is_changed = _essentials(config.to_dict(), harmless) != _essentials(base_config.to_dict(), harmless)
        is_in_a_run = Path(base_name).name == BASE_FOLDER and Path(base_name).with_name(CONFIG_FILE).exists()
        if generation or is_changed or is_in_a_run:  # An earlier adapter's folder may be removed.
            _link_base(partial / BASE_FOLDER, base_name, config, base_config, generation)
            base_name = str((folder / BASE_FOLDER).absolute())
    for name, own in model.peft_config.items():
        settings = copy.deepcopy(own)
        settings.inference_mode = True
        if base_name or not origin_of(base).is_pretrained:
            settings.base_model_name_or_path = base_name
        mapping = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        settings.save_pretrained(partial / adapter_folder(name), auto_mapping_dict=None if own.task_type else mapping)


def point_to_own_base(partial: Path, folder: Path) -> None:
    """``partial`` is a copy of a saved folder, and will be ``folder``. It must not need the one that it came from."""
    if (partial / BASE_FOLDER).is_dir():
        for file in partial.rglob(CONFIG_FILE):
            settings = json.loads(file.read_bytes())
            settings["base_model_name_or_path"] = str((folder / BASE_FOLDER).absolute())
            replace_text(file, json.dumps(settings, indent=2, sort_keys=True))


def _link_base(folder: Path, name: str, config: Any, source_config: Any, generation: Any) -> None:
    """AutoPeftModel loads the base by name alone, so one with other classes or settings needs a folder to name."""
    folder.mkdir()
    # The linked files are as the source has them.
    if (vocabulary := vocabulary_of(source_config)) is not None:
        config.get_text_config().vocab_size = vocabulary
    if not hasattr(source_config, "quantization_config"):
        vars(config).pop("quantization_config", None)
    config.to_json_file(folder / "config.json")
    source = local_folder(name)
    assert source, "its configuration was read from there"
    if generation:
        generation.to_json_file(folder / GENERATION_FILE)
    elif (source / GENERATION_FILE).exists():
        shutil.copyfile(source / GENERATION_FILE, folder / GENERATION_FILE)
    for file in (file for pattern in _BASE_FILES for file in source.glob(pattern)):
        (folder / file.name).symlink_to(file.resolve())


def _essentials(values: dict[Any, Any], harmless: tuple[str, ...]) -> dict[str, Any]:
    return {
        str(key): _essentials(value, harmless) if isinstance(value, dict) else value
        for key, value in values.items()
        if not any(fnmatch.fnmatch(str(key), pattern) for pattern in harmless)
    }
