"""Turn a job file into the settings that the command line would give."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.paths import user_path
from tightfit.engine.spec.words import fold, suggest

from .settings import GROUPS, SECTIONS, Setting
from .upgrade import upgraded_config
from .yaml_file import Document, read_yaml

# In the other two groups `name` is an argument, as in a torchvision model's name.
_PICKED_BY_NAME = ("strategy.name", "optimizer.name", "scheduler.name", "loss.name", "adapter.name")


def find_job_file(name: str, config_dirs: list[Path]) -> Path:
    """The file of that name, or else one in a user's config folder or in any ``job`` folder."""
    path = user_path(name)
    if path.exists():
        return path
    shipped = {file.name: file for folder in reversed(config_dirs) for file in folder.glob("job/*.yaml")}
    shipped |= {file.name: file for folder in reversed(config_dirs[:-1]) for file in folder.glob("*.yaml")}
    if name in shipped:
        return shipped[name]
    nearby = [str(file) for file in path.parent.glob("*.y*ml")]
    raise ConfigError(
        f"The job file {name} does not exist.{suggest(name, [*nearby, *shipped], 0.8) or ' Check the path.'}"
    )


def read_job_file(path: Path) -> list[Setting]:
    document = read_yaml(path)
    if not document.values:
        raise ConfigError(f"{path} sets no keys. Write lines such as `strategy: dtr`, and save the file.")
    values = dict(upgraded_config(document.values))
    found = [*_defaults(values.pop("defaults", []), document), *_flatten(values, "", "", document)]
    settings: dict[str, Setting] = {}
    for setting in found:
        first = settings.setdefault(fold(setting.key), setting)
        if first is not setting:
            raise setting.error(f"{setting.key} is already set ({first.origin}). Keep one.")
    return found


def _flatten(values: dict[str, Any], parent: str, prefix: str, document: Document) -> Iterator[Setting]:
    for name, value in values.items():
        written = parent + name
        key = ".".join(part.lstrip("+").strip() for part in written.split("."))
        head, dot, rest = key.partition(".")
        key = fold(head) + dot + rest
        adds = "++" if name.startswith("+") or f"{key.partition('.')[0]}._target_" in document.lines else prefix
        is_one_value = key in ("metrics", "param_groups") or key.startswith("model.config.")
        if isinstance(value, dict) and (value or key in GROUPS) and not is_one_value:
            yield from _flatten(value, f"{written}.", adds, document)
        elif fold(key) in _PICKED_BY_NAME and "_target_" not in values:
            yield Setting(fold(head), value, origin=document.where(written))
        elif value is None and key in ("model", "data", "strategy"):
            raise ConfigError(f"{document.where(written)}: {key} has no value. Name an option, or remove the line.")
        elif value is not None or key not in (*GROUPS, *SECTIONS):  # a heading with nothing under it
            yield Setting(key, value, adds, document.where(written), document.texts.get(written, ""))


def _defaults(entries: Any, document: Document) -> Iterator[Setting]:
    """Hydra's way to pick options: ``defaults: [override /model: gpt2]``."""
    origin = document.where("defaults")
    for entry in entries if isinstance(entries, list) else [entries]:
        if entry == "_self_":
            continue
        if not isinstance(entry, dict):
            raise ConfigError(f"{origin}: defaults can only pick options, as in `- model: gpt2`.")
        for group, option in entry.items():
            yield Setting(group.removeprefix("override ").strip(" /"), option, origin=origin)
