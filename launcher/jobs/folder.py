"""A run's folder: claiming it, and the files in it that the launcher writes and reads.

Invariant: two runs never write to one folder, and no run deletes what an earlier one or a user left.
"""

import contextlib
import fcntl
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from tightfit.engine.saving.replacing import MANIFEST as WRITTEN
from tightfit.engine.spec.environment import conceal, reveal
from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.paths import AUTO, MANIFEST, RUN_FOLDER, SWEEP_FOLDER, checkpoints_of, replace_text
from tightfit.engine.spec.result import FORMAT, Result

from ..config.interpolation import escaped
from ..config.settings import map_text, overlaid
from ..config.upgrade import upgraded_config
from ..config.yaml_file import read_yaml
from .console import LOG, say
from .spec import JobSpec

_LOCK = ".lock"
# What a run writes whole, and so would overwrite, besides its weights.
_RUN_FILES = (
    *("result.json", "metrics.jsonl", "best.json", "plan.json", "plan.png", "bench.csv", ".hydra"),
    *("checkpoints/step-*", "predictions.csv", "predictions.partial.csv"),
)
_SAVED_MODEL = ("*.safetensors", "*config.json", "*.index.json")  # in a folder of weights with no list of its files
_ADDED_TO = ("tensorboard", "baseline", LOG)
_COMMAND_OF = {"bench.csv": "bench", "baseline": "verify", "metrics.jsonl": "train", "plan.json": "plan"}  # by its mark
_UNFINISHED = "The run has not finished: it is still going, or its launcher was killed."


def is_first_rank() -> bool:
    """Under torchrun each rank has a launcher, and the first one alone keeps the folder."""
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


@contextlib.contextmanager
def claimed(folder: Path, named: bool) -> Iterator[Path]:
    """Create the folder and hold it. One that the user did not name gets a suffix where its name is taken."""
    try:
        folder = _create(folder, named)
        descriptor = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)  # NFS cannot lock a folder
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


def begin(spec: JobSpec) -> None:
    """Record the spec, and a result that stands if the launcher is killed."""
    try:
        refuse_foreign_files(spec.folder)
        _refuse_to_displace_training(spec)
        resume = spec.config["resume"]
        if spec.continues:
            if not is_recorded(spec):
                _keep_record(spec.folder, spec.folder)
        elif resume in (None, AUTO) or not Path(resume).resolve().is_relative_to(spec.folder.resolve()):
            set_aside(spec.folder)
        else:
            _keep_record(spec.folder, Path(resume).resolve())
        spec.folder.mkdir(parents=True, exist_ok=True)
        # The result first: beside an earlier run's, the new record would pass for a finished job.
        Result(status="interrupted", error=_UNFINISHED, strategy=spec.strategy).write(spec.folder)
        record(spec)
    except OSError as error:
        raise _unwritable(spec.folder, error) from None


def _refuse_to_displace_training(spec: JobSpec) -> None:
    """Set aside, it would start from step 1 when its scheduler next runs it."""
    if spec.command != "train" and _read_json(spec.folder / ".hydra" / "job.json").get("resumes_itself"):
        raise ConfigError(
            f"{spec.folder} holds a job that resume=auto continues, and launch {spec.command} would take its "
            "place. Name another folder with hydra.run.dir."
        )


def record(spec: JobSpec) -> None:
    """.hydra/config.yaml is itself a job file that repeats the run, in whichever folder."""

    def written(text: str) -> str:
        return RUN_FOLDER.join(escaped(text.replace(SWEEP_FOLDER, str(spec.sweep_folder)).split(RUN_FOLDER)))

    hydra = spec.folder / ".hydra"
    hydra.mkdir(parents=True, exist_ok=True)
    overrides = [f"{key}={value}" for key, value in spec.overrides.items()]
    job: dict[str, object] = {"command": spec.command, "identity": spec.identity(), "workload": spec.workload()}
    of_hydra = {key: value for key in ("env_set", "chdir") if (value := spec.hydra.get("job", {}).get(key))}
    config = spec.own_config | ({"hydra": {"job": of_hydra}} if of_hydra else {})
    replace_text(hydra / "config.yaml", to_yaml(overlaid(map_text(config, written), spec.templates)))
    replace_text(hydra / "overrides.yaml", to_yaml(overrides))
    job |= {"cwd": conceal(spec.cwd, by_line=False)}
    job |= {"strategy": spec.strategy, "budget": spec.public_config["budget"], "sharded": spec.is_sharded}
    write_json(hydra / "job.json", job | {"overrides": spec.overrides, "resumes_itself": spec.config["resume"] == AUTO})


def recorded_cwd(folder: Path) -> Path:
    """Where the folder's job was launched, if it says."""
    return Path(reveal(_read_json(folder / ".hydra" / "job.json").get("cwd", "")))


def is_export(folder: Path) -> bool:
    return _read_json(folder / ".hydra" / "job.json").get("command") == "export"


def is_recorded(spec: JobSpec) -> bool:
    """Whether the spec's folder is that of this very job."""
    return recorded_identity(spec.folder, spec.command) == spec.identity()


def recorded_identity(folder: Path, command: str) -> str | None:
    """Release 0.1.0 made its digests in another way, so the identity of one of its runs is made anew."""
    job = _read_json(folder / ".hydra" / "job.json")
    if "command" in job or "identity" not in job:
        return job.get("identity")
    try:
        config = upgraded_config(read_yaml(folder / ".hydra" / "config.yaml").values)
    except ConfigError:
        return None
    if _read_json(folder / "result.json").get("status") == "ok":
        command = next((name for file, name in _COMMAND_OF.items() if (folder / file).exists()), "eval")
    return JobSpec(command, "", config).identity()


def refuse_foreign_files(folder: Path) -> None:
    """In a folder that holds no run of ours, a file with one of a run's names is someone else's."""
    is_ours = (
        "identity" in _read_json(folder / ".hydra" / "job.json")
        or "minimum_budget_bytes" in _read_json(folder / "result.json")
        or any((checkpoint / MANIFEST).exists() for checkpoint in checkpoints_of(folder))
    )
    if not is_ours and (taken := _run_files(folder)):
        raise ConfigError(
            f"{taken[0]} is not from an earlier launch, and this run could overwrite it. "
            "Name another folder with hydra.run.dir."
        )


def _run_files(folder: Path) -> list[Path]:
    found = _matching(folder, _RUN_FILES)
    for weights in (folder / "weights", folder / "best"):
        written = _read_json(weights / WRITTEN)
        if written:
            found += [path for path in sorted(weights.rglob("*")) if str(path.relative_to(weights)) in written]
        found += _matching(weights, (WRITTEN,) if written else _SAVED_MODEL)
    return found


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def set_aside(folder: Path) -> None:
    """Files that a user has put beside a run's own stay where they are."""
    files = _run_files(folder)
    names = {path.name for path in files}
    if names <= {"result.json"} or names == {".hydra"}:  # a refused config, or a sweep's job that has not started
        return
    earlier = _create(folder / "earlier", named=False)
    for path in files + _matching(folder, _ADDED_TO):
        moved = earlier / path.relative_to(folder)
        moved.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, moved)  # `checkpoints` may be a link to another disk
        with contextlib.suppress(OSError):  # up to the first that is not empty, at the latest the run's own
            os.removedirs(path.parent)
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


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def write_json(path: Path, value: Any) -> None:
    replace_text(path, json.dumps(value, indent=2) + "\n")


def save_result(folder: Path, result: Result) -> None:
    try:
        if is_first_rank():
            result.write(folder)
    except OSError as error:
        say(f"error: {folder / 'result.json'} cannot be written: {error.strerror}.", error=True)


def result_of(spec: JobSpec) -> Result | None:
    return read_result(spec.folder / "result.json")


def read_result(path: Path) -> Result | None:
    """None where there is no file. One that is torn, or of a newer format, reads as a failure that says so."""
    try:
        fields = json.loads(path.read_text(encoding="utf-8-sig"))
        if fields["format"] > FORMAT:
            return Result(error=f"{path} has format {fields['format']}, from a newer Tightfit. Upgrade to read it.")
        fields.setdefault("exit_code", int(fields["status"] != "ok"))
        return Result.from_json(fields)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError):
        return Result(error=f"{path} cannot be read as a result. Run that job again.")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The whole lines of metrics.jsonl that record a step; a killed run may leave half of one.

    A step without labels has the loss None.
    """
    rows = []
    with contextlib.suppress(OSError), (folder / "metrics.jsonl").open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
    return [{"loss": None} | row for row in rows if isinstance(row, dict) and "step" in row]


def count_steps(folder: Path) -> int:
    return max((row["step"] for row in read_metrics(folder)), default=0)
