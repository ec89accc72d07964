"""A run's folder: claiming it, and the files in it that the launcher writes and reads.

Invariant: two runs never write to one folder, and no run deletes what an earlier one left.
"""

import contextlib
import dataclasses
import fcntl
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.paths import replace_text
from tightfit.engine.spec.result import FORMAT, Result

from .console import LOG, say
from .order import Order

_RUN_FILES = (
    *("result.json", "metrics.jsonl", "weights", "checkpoints", "plan.json", "plan.png", "bench.csv"),
    *("tensorboard", "baseline", ".hydra", LOG),
)
_UNFINISHED = "The run has not finished: it is still going, or its launcher was killed."


def is_first_rank() -> bool:
    """Under torchrun each rank has a launcher, and the first one alone keeps the folder."""
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


@contextlib.contextmanager
def claimed(folder: Path, named: bool) -> Iterator[Path]:
    """Create the folder and hold it. One that the user did not name gets a suffix where its name is taken."""
    try:
        folder = _create(folder, named)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise _unwritable(folder, error) from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another launch is using {folder}. Wait for it, or name another folder.") from None
        except OSError:
            pass  # some network file systems have no locks
        yield folder
    finally:
        os.close(descriptor)


def _create(folder: Path, named: bool) -> Path:
    folder.parent.mkdir(parents=True, exist_ok=True)
    if named:
        folder.mkdir(exist_ok=True)
        return folder
    for count in itertools.count(1):
        candidate = folder.with_name(folder.name if count == 1 else f"{folder.name}-{count}")
        with contextlib.suppress(FileExistsError):
            candidate.mkdir()
            return candidate
    raise AssertionError


def _unwritable(folder: Path, error: OSError) -> ConfigError:
    return ConfigError(
        f"Cannot write to the folder {folder}: {error.strerror}. Name another with hydra.run.dir or hydra.sweep.dir."
    )


def begin(order: Order) -> None:
    """Record the order, and a result that stands if the launcher is killed."""
    try:
        resume = order.folder if order.continues else order.config["resume"]
        if not (resume and Path(resume).resolve().is_relative_to(order.folder.resolve())):
            _set_aside(order.folder)
        elif not order.continues:
            _keep_record(order.folder, Path(resume).resolve())
        record(order)
        Result(status="interrupted", error=_UNFINISHED, strategy=order.strategy).write(order.folder)
    except OSError as error:
        raise _unwritable(order.folder, error) from None


def record(order: Order) -> None:
    """.hydra/config.yaml is itself a job file that repeats the run."""
    hydra = order.folder / ".hydra"
    hydra.mkdir(parents=True, exist_ok=True)
    overrides = [f"{key}={value}" for key, value in order.overrides.items()]
    job = {"identity": order.identity(), "workload": order.workload(), "overrides": order.overrides}
    (hydra / "config.yaml").write_text(to_yaml(order.config), encoding="utf-8")
    (hydra / "overrides.yaml").write_text(to_yaml(overrides), encoding="utf-8")
    write_json(hydra / "job.json", job | {"strategy": order.strategy, "budget": order.config["budget"]})


def _set_aside(folder: Path) -> None:
    if not ((folder / "result.json").exists() and (folder / ".hydra").exists()):
        return
    earlier = _create(folder / "earlier", named=False)
    for name in _RUN_FILES:
        if (folder / name).exists():
            (folder / name).rename(earlier / name)
    say(f"{folder} held an earlier run, which is now in {earlier.name}/.")


def _keep_record(folder: Path, resume: Path) -> None:
    """Before a run resumes in its own folder. Checkpoints past the one that it names would pass for its own."""
    earlier = _create(folder / "earlier", named=False)
    for name in ("result.json", "metrics.jsonl", ".hydra"):
        if (folder / name).exists():
            (shutil.copytree if (folder / name).is_dir() else shutil.copy)(folder / name, earlier / name)
    if resume.parent == (folder / "checkpoints").resolve():
        for later in [path for path in resume.parent.glob("step-*") if path.name > resume.name]:
            (earlier / "checkpoints").mkdir(exist_ok=True)
            later.rename(earlier / "checkpoints" / later.name)


def to_yaml(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)


def write_json(path: Path, value: Any) -> None:
    replace_text(path, json.dumps(value, indent=2) + "\n")


def save_result(folder: Path, result: Result) -> None:
    try:
        if is_first_rank():
            result.write(folder)
    except OSError as error:
        say(f"error: {folder / 'result.json'} cannot be written: {error.strerror}.", error=True)


def read_result(path: Path) -> Result | None:
    """None where there is no file. One that is torn, or of a newer format, reads as a failure that says so."""
    try:
        fields = json.loads(path.read_text(encoding="utf-8-sig"))
        if fields["format"] > FORMAT:
            return Result(error=f"{path} has format {fields['format']}, from a newer Tightfit. Upgrade to read it.")
        fields.setdefault("exit_code", int(fields["status"] != "ok"))
        return Result(**{each.name: fields[each.name] for each in dataclasses.fields(Result) if each.name in fields})
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError):
        return Result(error=f"{path} cannot be read as a result. Run that job again.")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The whole lines of metrics.jsonl that record a step; a killed run may leave half of one."""
    rows = []
    with contextlib.suppress(OSError), (folder / "metrics.jsonl").open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and "loss" in row and "step" in row]


def count_steps(folder: Path) -> int:
    return max((row["step"] for row in read_metrics(folder)), default=0)
