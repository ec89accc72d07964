"""The options on offer, from the user's config folders and then ours, and Hydra's composition of them."""

import re
from datetime import datetime
from importlib import resources
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tightfit.engine.spec.errors import ConfigError

from .interpolation import limited
from .settings import GROUPS, Setting, match, show, suggest
from .text import read_text
from .yaml_file import read_yaml

BUILT_IN = Path(str(resources.files("tightfit.conf")))
ROOT = "config"
_SUFFIXES = (".yaml", ".yml")
_EXTRAS = {"submitit": "slurm", "optuna": "optuna"}
# The plugins assume that a job cannot resume, that it returns a loss, and that one crash should end a search.
_PLUGIN_DEFAULTS: dict[tuple[str, str], dict[str, Any]] = {
    ("hydra/launcher", "submitit_slurm"): {"max_num_timeout": 20},
    ("hydra/sweeper", "optuna"): {"direction": None, "max_failure_rate": 1.0},
}


class Catalog:
    def __init__(self, user_dirs: list[Path]) -> None:
        for folder in user_dirs:
            if not folder.is_dir():
                raise ConfigError(f"--config-dir {folder} is not a folder. Give the one that holds model/ or data/.")
        self.dirs = [*(folder.resolve() for folder in user_dirs), BUILT_IN]
        version.setbase("1.3")
        setup_globals()
        started = datetime.now()  # one moment for every job of the command
        OmegaConf.register_new_resolver("now", lambda pattern: started.strftime(pattern), replace=True)
        JobRuntime().set("name", "launch")
        Plugins.instance().register(SavedFiles)
        _change_plugin_defaults()
        search_path = create_config_search_path(None)
        for folder in self.dirs:
            provider = "main" if folder == BUILT_IN else "command-line"
            search_path.prepend(provider, f"saved://{folder}", SearchPathQuery(provider="schema"))
        self.loader = ConfigLoaderImpl(search_path)
        self._composed: dict[tuple[str | None, ...], DictConfig] = {}

    def is_group(self, name: str) -> bool:
        return "." not in name and self.loader.repository.group_exists(name)

    def pick(self, setting: Setting) -> str:
        """The option that a setting such as ``strategy=DTR`` names."""
        options = self.loader.get_group_options(setting.key)
        # YAML and Hydra read a bare `null` or `off` as no text at all.
        name = (
            "none" if setting.key in ("strategy", "adapter") and setting.value in (None, False) else show(setting.value)
        )
        for suffix in _SUFFIXES:
            name = name.removesuffix(suffix)
        own = [option for folder in self.dirs[:-1] for option in _options(folder / setting.key)]
        found = match(name, own) or match(name, options)
        if found is None and self.loader.repository.config_exists(f"{setting.key}/{name}"):
            return name
        if found is None:
            extras = [extra for plugin, extra in _EXTRAS.items() if plugin in name]
            extra = f" Install it: pip install 'tightfit[{extras[0]}]'." if extras else ""
            if setting.key in GROUPS and setting.key != "strategy":
                extra = f" For one of your own, add --config-dir DIR, where DIR holds {setting.key}/{name}.yaml."
            hint = suggest(name, options) + extra
            raise setting.error(f"{setting} is not an option.{hint} The options are {', '.join(options)}.")
        return found

    def describe(self, group: str) -> dict[str, str]:
        """Each option's first comment line."""
        files = {name: file for folder in reversed(self.dirs) for name, file in _options(folder / group).items()}
        comments = {name: re.search(r"^#+ *([^@\s#].*)", read_text(file), re.M) for name, file in files.items()}
        return {name: found[1].strip() if found else "" for name, found in sorted(comments.items())}

    def option(self, group: str, name: str) -> dict[str, Any]:
        """One option's keys, as its own file gives them."""
        composed: Any = OmegaConf.to_container(self.compose([], root=f"{group}/{name}"))
        return composed.get(group) or {}

    def compose(self, overrides: list[str], root: str | None = ROOT) -> DictConfig:
        """Hydra's composition, shared between callers: copy it before changing it."""
        key = (root, *overrides)
        if key not in self._composed:
            try:
                with limited():
                    self._composed[key] = self.loader.load_configuration(root, overrides, RunMode.RUN)
            except KeyError as error:
                raise ConfigError(f"hydra.job.env_copy names {error}, which is not set. Export it.") from None
            except (HydraException, OmegaConfBaseException) as error:
                reason = str(error) or str(error.__cause__)
                raise ConfigError(reason.partition("Config search path")[0].strip()) from None
        return self._composed[key]


def _change_plugin_defaults() -> None:
    store = ConfigStore.instance()
    for (group, name), changes in _PLUGIN_DEFAULTS.items():
        if store.get_type(f"{group}/{name}.yaml") == ObjectType.CONFIG:
            stored = store.load(f"{group}/{name}.yaml")
            stored.node.update({key: value for key, value in changes.items() if key in stored.node})
            store.store(name, stored.node, group, stored.package, stored.provider)


def quote(value: Any) -> str:
    """A value in the form that Hydra's grammar reads back unchanged."""
    if isinstance(value, list):
        return f"[{','.join(map(quote, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{quote(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str) or re.fullmatch(r"(?!(null|true|false|inf|nan)$)[a-z_][\w/]*", value, re.A | re.I):
        return show(value)
    return "'" + re.sub(r"(\\*)('|$)", lambda end: end[1] * 2 + ("\\'" if end[2] else ""), value) + "'"


def _options(folder: Path) -> dict[str, Path]:
    files = sorted(folder.iterdir(), reverse=True) if folder.is_dir() else []
    return {file.stem: file for file in files if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".")}


class SavedFiles(FileConfigSource):
    """A config folder read by our YAML reader, since Hydra's misreads a byte order mark and refuses UTF-16."""

    @staticmethod
    def scheme() -> str:
        return "saved"

    def is_config(self, config_path: str) -> bool:
        return self._find(config_path) is not None

    def list(self, config_path: str, results_filter: Any) -> Any:
        return [name for name in super().list(config_path, results_filter) if name and not name.startswith(".")]

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._find(config_path)
        assert path is not None
        document = read_yaml(path)
        try:
            header = self._get_header_dict("\n".join(re.findall(r"^\s*#\s*@package .*", document.text, re.M)))
            config = OmegaConf.create(document.values)
        except (ValueError, RecursionError, OmegaConfBaseException) as error:
            raise ConfigError(f"{path}: {str(error).splitlines()[0]}") from None
        return ConfigResult(self.provider, self.full_path(), config, header)

    def _find(self, config_path: str) -> Path | None:
        path = Path(self.path, config_path)
        if config_path == ROOT and self.provider != "main":
            return None  # the config.yaml of a user's own Hydra app, which must not replace ours
        return _options(path.parent).get(path.stem if path.suffix.lower() in _SUFFIXES else path.name)
