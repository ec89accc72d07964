"""From ``data.path`` and ``data.val_path`` to the files to train and to validate on."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ..spec.errors import ConfigError
from ..spec.paths import user_path
from . import hub
from .checks import require_choice, require_path
from .files import TABLE_KINDS, kind_of, visible_files
from .records import shown

_WANTED = "a JSON Lines, JSON, CSV or Parquet file, a folder of them, or a data set on the Hugging Face hub"
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "val": {"val", "valid", "validation", "dev"},
    "test": {"test", "testing", "eval"},
}
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")  # of save_to_disk
_MAPPED = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")  # copies of the rows, which Dataset.map leaves in such a folder
_OTHER_FILES = (".xlsx", ".xls", ".ods", ".txt", ".md", ".zip")


@dataclass(frozen=True)
class Selection:
    """Which files are data."""

    choose: Callable[[str, Path, list[Path]], list[Path]]  # given the key, its path, and the files found there
    wanted: str = _WANTED  # for messages
    has_splits: bool = True  # whether the names in a folder tell training from validation


@dataclass
class Sources:
    train: list[Path]
    val: list[Path]
    unused: list[str] = field(default_factory=list)  # what a folder or a data set holds besides


def _tables(key: str, root: Path, found: list[Path]) -> list[Path]:
    chosen, kinds = [file for file in found if kind_of(file) in TABLE_KINDS], ", ".join(TABLE_KINDS)
    if root.is_dir() and not chosen:
        raise ConfigError(f"{key}: {root} holds no file that ends in {kinds}. Set {key} to {_WANTED}.")
    if not chosen:
        raise ConfigError(
            f"{key}: {root} does not end in {kinds}. Rename it for its format, or save a spreadsheet as CSV."
        )
    if not (root.is_dir() or root.is_file()):
        raise ConfigError(f"{key}: {root} is a pipe or a device, which can be read only once. Save it as a file.")
    return chosen


TABLES = Selection(_tables)


def find_sources(
    path: object, val_path: object, subset: object, split: object, wants_own_val: bool, selection: Selection = TABLES
) -> Sources:
    """With ``wants_own_val`` and no ``val_path``, a validation split that comes with the data is used."""
    if not (_is_on_hub(path) or _is_on_hub(val_path)) and subset is not None:
        raise ConfigError(f"data.subset={subset} is for a data set on the hub, and data.path is not one. Remove it.")
    splits, unused = _splits("data.path", path, subset, selection)
    chosen = _named("train", splits) or next(iter(splits)) if split is None else str(split)
    require_choice("data.split", chosen, splits)
    if split is None and len(splits) > 1 and not _named("train", splits):
        raise ConfigError(f"data.path={path} has the splits {', '.join(splits)}. Choose one with data.split=NAME.")
    train, val = splits.pop(chosen), []
    if val_path is not None:
        theirs, _ = _splits("data.val_path", val_path, subset, selection)
        val = theirs[_named("val", theirs) or _named("test", theirs) or next(iter(theirs))]
        held = {file.resolve() for file in val}
        train = [file for file in train if file.resolve() not in held] or train
    elif wants_own_val and (name := _named("val", splits)):
        val = splits[name]
    return Sources(train, val, [f"the split {name}" for name, files in splits.items() if files != val] + unused)


def _is_on_hub(name: object) -> bool:
    if name is None or not hub.is_hub_name(str(name)):
        return False
    path = user_path(name)
    return not (Path(path.parts[0]).exists() or kind_of(path) in (*TABLE_KINDS, *_OTHER_FILES))


def _splits(key: str, name: object, subset: object, selection: Selection) -> tuple[dict[str, list[Path]], list[str]]:
    """Files by the name of their split, and the names of files that are not data."""
    if _is_on_hub(name):
        return hub.dataset_files(key, str(name), None if subset is None else str(subset)), []
    root = require_path(key, name, selection.wanted)
    if not root.is_dir():
        return {"train": selection.choose(key, root, [root])}, []
    found = [file for file in visible_files(root) if not (file.name in _DESCRIPTIONS or _MAPPED.fullmatch(file.name))]
    splits: dict[str, list[Path]] = {}
    roles = {
        file: _roles(str(file.relative_to(root))) if selection.has_splits else []
        for file in selection.choose(key, root, found)
    }
    has_train = any(own[:1] == ["train"] for own in roles.values())
    for file, own in roles.items():
        role = "train" if "train" in own and not has_train else next(iter(own), "")  # as train_val.csv beside test.csv
        splits.setdefault(role, []).append(file)
    # A file called dev.jsonl or test_cases.csv is a split only beside one that is called train.
    if "train" in splits:
        splits["train"] = sorted(splits["train"] + splits.pop("", []))
    else:
        splits = {"train": sorted(file for files in splits.values() for file in files)}
    return splits, [shown(file.relative_to(root)) for file in found if file not in roles]


def _roles(name: str) -> list[str]:
    """The likeliest first: a folder that is called just that, then the last word, as in training_data_valid.jsonl."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    stems = (re.sub(r"(set|data)$", "", word) for word in [*Path(name.lower()).parts[:-1], *reversed(words)])
    return [role for stem in stems for role, names in _SPLIT_WORDS.items() if stem in names]


def _named(role: str, splits: dict[str, list[Path]]) -> str | None:
    """The one split that has the role."""
    names = [name for name in splits if _roles(name)[:1] == [role]]
    return role if role in names else names[0] if len(names) == 1 else None
