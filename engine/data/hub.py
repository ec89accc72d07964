"""Reach the optional transformers package and the model hub, turning their failures into one clear message."""

import errno
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ..compat.pretrained import hide_torchao_warnings
from ..memory.process import shed_library_pages
from ..spec.adapter_folder import CONFIG_FILE, adapter_settings, base_name
from ..spec.budget import format_bytes
from ..spec.errors import ConfigError, TightfitError
from ..spec.paths import user_path
from ..spec.progress import stage
from .cache import kept
from .checks import import_extra

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN."
_ADAPTER_FILES = ["adapter_*", "*.json", "*.jinja", "*.model", "*.txt"]  # with its tokenizer


def import_transformers() -> ModuleType:
    hide_torchao_warnings()
    transformers = import_extra("transformers", "hf", "A Hugging Face model or tokenizer")
    transformers.utils.logging.disable_progress_bar()
    shed_library_pages()
    return transformers


def is_hub_name(text: str) -> bool:
    """Whether it has the form of one."""
    return bool(re.fullmatch(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", text)) and not re.search(r"--|\.\.|[.-]$", text)


def source(key: str, name: object) -> str:
    """A hub name or a folder, as ``from_pretrained`` takes it. An adapter on the hub is downloaded to a folder."""
    if not name:
        raise ConfigError(f"{key} is not set. Add {key}=NAME, a name on the Hugging Face hub or a saved folder.")
    text = str(name)
    path = user_path(text)
    if path.is_dir():
        return str(path)
    if path.exists() or text.startswith((".", "/", "~")) or text.count("/") > 1:
        raise ConfigError(f"{key}: {path.absolute()} is not a folder. Give the folder that save_pretrained wrote.")
    if not _is_adapter(text):
        return text
    with loading(key, text):
        hub = import_extra("huggingface_hub", "finetune", "An adapter")
        folder = str(hub.snapshot_download(text, allow_patterns=_ADAPTER_FILES, ignore_patterns="*/*"))
    return folder if adapter_settings(folder) else text


def _is_adapter(name: str) -> bool:
    """The hub is asked only about a name that is not in its cache. Loading reports a hub that cannot be reached."""
    import_transformers()
    from huggingface_hub import file_exists

    with suppress(Exception):
        return not local_folder(name) and bool(local_folder(name, CONFIG_FILE) or file_exists(name, CONFIG_FILE))
    return False


def local_folder(name: str, file: str = "config.json") -> Path | None:
    """A model's own folder, or the one that this file of it was downloaded to."""
    from huggingface_hub import try_to_load_from_cache

    if Path(name).is_dir():
        return Path(name).absolute()
    found = try_to_load_from_cache(name, file) if is_hub_name(name) else None
    return Path(found).parent if isinstance(found, str) else None


@contextmanager
def loading(key: str, name: str) -> Iterator[None]:
    """Wrap ``from_pretrained``, which reports unknown names, dead networks and bad folders in many ways."""
    try:
        with stage(f"Loading {name}", partial(_downloaded, name), only_if_slow=True):
            yield
    except TightfitError:
        raise
    except Exception as error:
        if not _is_about_the_source(error):
            raise
        if "trust_remote_code" in str(error):
            raise ConfigError(
                f"{key}={name} needs Python code that comes with it, which Tightfit never runs: it could do anything "
                "on this machine. A newer transformers may have the model built in. If you trust the code, "
                "load it with trust_remote_code=True in a _target_ of your own."
            ) from None
        _refuse_gated(key, name, error)
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        fix = (
            "Check that the folder holds what save_pretrained writes."
            if Path(name).is_dir()
            else f"Check the name and that the hub is reachable, or set {key} to a saved folder. "
            f"For a private one, {_LOG_IN}"
        )
        raise ConfigError(f"{key}={name} could not be loaded: {cause} {fix}") from None


def dataset_files(key: str, name: str, subset: str | None) -> dict[str, list[Path]]:
    """Each split's Arrow files, which the datasets library downloads, converts and keeps."""
    datasets = import_extra("datasets", "finetune", f"{key}={name} is no file or folder here, and reading the hub")
    datasets.disable_progress_bars()
    try:
        with stage(f"Loading the data set {name}", partial(_downloaded, name)):
            splits = datasets.load_dataset(name, subset)
    except Exception as error:
        if not (_is_about_the_source(error) or type(error).__module__.startswith("datasets") or "script" in str(error)):
            raise
        _refuse_gated(key, name, error)
        cause = " ".join(str(error.__cause__ or error).split())[:400].rstrip(".")
        raise ConfigError(
            f"{key}={name} is no file or folder in {Path.cwd()}, and could not be loaded from the hub: {cause}. "
            "Check the name and that the hub is reachable; data.subset chooses among a data set's configurations."
        ) from None
    return {str(split): _files_of(rows) for split, rows in splits.items()}


def _files_of(rows: Any) -> list[Path]:
    """Rows that the library holds in memory, as it does under HF_DATASETS_IN_MEMORY_MAX_SIZE, have no files yet."""
    files = [Path(file["filename"]) for file in rows.cache_files]
    return files or [kept(lambda folder: rows.to_parquet(folder / "rows.parquet")) / "rows.parquet"]


def model_settings(name: str) -> dict[str, Any]:
    """The configuration of a model on the hub or in a folder, or of an adapter's base, if there is one."""
    try:
        return import_transformers().PretrainedConfig.get_config_dict(base_name(name))[0]
    except OSError:
        return {}


def _downloaded(name: str) -> str:
    """How far the files are that the hub's client is fetching into its cache."""
    constants = sys.modules.get("huggingface_hub.constants")
    if constants is None or not is_hub_name(name):
        return ""
    blobs = list(Path(constants.HF_HUB_CACHE).glob(f"*--{name.replace('/', '--')}/blobs/*"))
    if not any(blob.suffix == ".incomplete" for blob in blobs):
        return ""
    return f"downloading, {format_bytes(sum(blob.stat().st_size for blob in blobs))} so far"


def _refuse_gated(key: str, name: str, error: Exception) -> None:
    if re.search(r"\bgated (repo|dataset)", str(error)):
        raise ConfigError(f"{key}={name} is gated. Accept its terms on its page on the hub, then {_LOG_IN}") from None


def _is_about_the_source(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno not in (errno.ENOMEM, errno.ENOSPC)
    library = type(error).__module__.partition(".")[0]
    return isinstance(error, ValueError | ImportError) or library.startswith(("http", "huggingface", "safetensors"))
