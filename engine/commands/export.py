"""``launch export``: write a run's model as one folder that needs no other, with its adapter merged in.

The model is built as for training, so the weights that the budget has no room for wait on the slow tier.
"""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from ..batches.iterator import Shard
from ..control.controller import Controller
from ..control.limits import FIRST_CALLS
from ..data import hub
from ..data.checks import require_choice
from ..data.info import DataInfo, saved_labels
from ..distributed.ranks import Ranks
from ..memory.process import shed_library_pages
from ..models.hf import DTYPES, hide_load_report
from ..models.saved_adapter import merged
from ..saving.replacing import MANIFEST, replace_folder
from ..saving.staging import staged, writing
from ..saving.weights import save_weights
from ..spec.adapter_folder import adapter_settings, base_name
from ..spec.errors import BudgetTooSmall, ConfigError, as_fault
from ..spec.job import Job
from ..spec.progress import stage
from ..tasks.catalog import MODEL_TASKS
from ..training.console import Console


@dataclass
class _Whole:
    """A model that this process has all of, and does not train."""

    model: nn.Module
    shard: Shard
    optimizer: Any = None

    def holds(self, name: str) -> bool:
        return True

    owns = holds


def export(job: Job, controller: Controller, console: Console) -> None:
    assert job.weights
    source, target, dtype = job.weights, job.folder / "weights", job.arguments.get("model.dtype", "auto")
    has_adapter, config = adapter_settings(source) is not None, _config_in(source)
    if has_adapter or (config and dtype not in ("auto", config.get("dtype"))):
        require_choice("model.dtype", dtype, DTYPES)
        with stage("Merging the adapter" if has_adapter else "Loading the model"), as_fault():
            model = controller.build(partial(_whole_model, source, dtype))
        with stage("Saving the weights"):
            _save(target, model, controller, DataInfo(labels=saved_labels(source), tokenizer=str(source)))
    else:
        with stage("Copying the weights"):
            _copy(source, target)
    console.say(f"Wrote {source}{', merged into its base,' * has_adapter} to {target}")


def _whole_model(folder: Path, dtype: str) -> nn.Module:
    base, adapter = base_name(str(folder)), adapter_settings(folder)
    kind = getattr(hub.import_transformers(), _class_name(folder, adapter), None)
    if kind is None:
        raise ConfigError(f"The model of {folder} is not one of transformers'. Merge it with its own code.")
    hide_load_report()
    with hub.loading("The base model", base):
        # A head of another size is the adapter's to give.
        model = kind.from_pretrained(base, dtype=dtype, ignore_mismatched_sizes=True, use_kernels=False)
    shed_library_pages()
    return model if adapter is None else merged(model, str(folder))


def _class_name(folder: Path, adapter: dict[str, Any] | None) -> str:
    if adapter is None:
        return str((_config_in(folder).get("architectures") or [""])[0])
    heads = {task.peft_type: f"AutoModel{task.head}" for task in MODEL_TASKS.values() if task.peft_type}
    return heads.get(adapter.get("task_type") or "") or (adapter.get("auto_mapping") or {}).get("base_model_class", "")


def _config_in(folder: Path) -> dict[str, Any]:
    file = folder / "config.json"
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _save(folder: Path, model: nn.Module, controller: Controller, info: DataInfo) -> None:
    limits = controller.limits
    with suppress(BudgetTooSmall):
        limits.go_without_plan()  # It refuses a model that did not fit while it was built, and so has no values.
        with as_fault():
            save_weights(folder, _Whole(model, Shard(1)), controller, Ranks(), info)
        if not limits.is_passed():
            return
    # A weight and its update, or the new weight, are there at once.
    largest = max(weight.nbytes for weight in model.parameters())
    raise limits.refusal(" to export", 2 * largest + FIRST_CALLS, of_batch=False)


def _copy(source: Path, target: Path) -> None:
    new = target.with_name(f".{target.name}.new")
    with staged(new, Ranks()) as folder, writing(target):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns(MANIFEST), dirs_exist_ok=True)
    with writing(target):
        replace_folder(new, target)
