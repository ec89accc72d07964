"""The options on offer, from the user's config folders and then ours, and Hydra's composition of them."""

import re
from datetime import datetime
from importlib import resources
from pathlib import Path
from typing import Any, ClassVar

from hydra import initialize
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.text import read_text
from tightfit.engine.spec.words import match, show, suggest

from .interpolation import limited
from .other_tools import meant_option
from .schema import defaults
from .settings import GROUPS, Setting
from .yaml_file import read_yaml

BUILT_IN = Path(str(resources.files("tightfit.conf")))
ROOT = "config"
_BARE_ROOT = "tightfit_bare"  # with no option of any group, in the order in which one may choose another's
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
        _Folders.current = self.dirs
        Plugins.instance().register(_Folders)
        Plugins.instance().register(SavedFiles)
        ConfigStore.instance().store("tightfit_keys", defaults())
        ConfigStore.instance().store(_BARE_ROOT, {"defaults": [{group: None} for group in reversed(GROUPS)]})
        _change_plugin_defaults()
        with initialize(config_path=None, job_name="launch", version_base="1.3"):
            self.hydra: Any = GlobalHydra.instance().hydra
            self.loader = GlobalHydra.instance().config_loader()
        started = datetime.now()  # one moment for every job of the command
        OmegaConf.register_new_resolver("now", lambda pattern: started.strftime(pattern), replace=True)
        self._composed: dict[tuple[str | None, ...], DictConfig] = {}

    def is_group(self, name: str) -> bool:
        return "." not in name and any(source.is_group(name) for source in self.loader.get_sources())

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
        if found is None and any(s.is_config(f"{setting.key}/{name}") for s in self.loader.get_sources()):
            return name
        if found is None:
            extras = [extra for plugin, extra in _EXTRAS.items() if plugin in name]
            extra = f" Install it: pip install 'tightfit[{extras[0]}]'." if extras else ""
            if setting.key in GROUPS and setting.key != "strategy":
                extra = f" For one of your own, add --config-dir DIR, where DIR holds {setting.key}/{name}.yaml."
            if meant := meant_option(setting.key, name):
                raise setting.error(f"{setting} is not an option. Write {meant}.")
            if setting.key == "model":
                extra = f" For one on the Hugging Face hub, write model=hf model.name={name}.{extra}"
            hint = suggest(name, options) + extra
            raise setting.error(f"{setting} is not an option.{hint} The options are {', '.join(options)}.")
        return found

    def describe(self, group: str) -> dict[str, str]:
        """Each option's first comment line."""
        files = {name: file for folder in reversed(self.dirs) for name, file in _options(folder / group).items()}
        comments = {name: re.search(r"^#+ *([^@\s#].*)", read_text(file), re.M) for name, file in files.items()}
        return {name: found[1].strip() if found else "" for name, found in sorted(comments.items())}

    def option(self, group: str, name: str) -> dict[str, Any]:
        """One option's keys, as its own file gives them. That may also choose an option of another group."""
        composed: Any = OmegaConf.to_container(self.compose([f"{group}={quote(name)}"], root=_BARE_ROOT))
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


class _Folders(SearchPathPlugin):
    """Puts the user's folders before ours. Hydra's own ``--config-dir`` puts them after."""

    current: ClassVar[list[Path]] = []

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in self.current:
            provider = "main" if folder == BUILT_IN else "command-line"
            search_path.append(provider, f"saved://{folder}")


class SavedFiles(ConfigSource):
    """A config folder read by our YAML reader, since Hydra's misreads a byte order mark and refuses UTF-16."""

    @staticmethod
    def scheme() -> str:
        return "saved"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._find(config_path) is not None

    def list(self, config_path: str, results_filter: Any) -> Any:
        folder = Path(self.path, config_path)
        groups = [path.name for path in sorted(folder.glob("[!._]*")) if path.is_dir()]
        kinds = {ObjectType.GROUP: groups, ObjectType.CONFIG: sorted(_options(folder))}
        return [name for kind, names in kinds.items() if results_filter in (None, kind) for name in names]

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
