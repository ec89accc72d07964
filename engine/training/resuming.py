"""Save a session to a checkpoint, and put one back into a session."""

import math
import zlib
from pathlib import Path
from typing import Any

import torch

from ..batches.batch import Batch
from ..batches.containers import tensors_in
from ..batches.iterator import Position
from ..runtime.randomness import generator_state, restore_generators
from ..saving.checkpoints import Checkpoint, check_room, write_checkpoint
from ..saving.plain_state import load_state, mark_state, save_state
from ..saving.snapshot import MODEL, origin_of, restore_snapshot, take_snapshot
from ..saving.tensor_file import is_dense, tensor_checksum
from ..spec.errors import ConfigError, as_fault
from .history import FILE
from .reference import reference_tensors
from .session import Session

_BATCHING = {"seed", "shuffle", "batch_size", "accumulate x nproc"}  # they choose the first batches
_LEFT_TO_DATA = ("model.task", "model.context", "data.task", "data.length", "data.pattern", "data.val_fraction")
_TRAINING_KEYS = ("model.", "adapter.", "optimizer.", "loss.", "seed", "batch_size", "precision", "clip_norm")


def note_data(session: Session, first_batches: list[Batch]) -> None:
    """Call before the model has seen them, since it may write into its input."""
    tensors = (tensor for batch in first_batches for tensor in tensors_in(batch.data))
    checksums = [tensor_checksum(t) for t in tensors if is_dense(t)]
    session.state.data_checksum = zlib.crc32(str(checksums).encode())


def note_start(session: Session) -> None:
    """Call once the model has all its weights, and before any is trained or loaded."""
    with session.ranks.together(), session.controller.managed():
        session.state.origin = origin_of(session.runner, has_adapter=session.job.adapter is not None)
        session.state.built_loss = mark_state(_holding_loss(session))


def _holding_loss(session: Session) -> torch.nn.Module:
    """In a plain attribute, so that the loss's buffers count as plain state too."""
    holder = torch.nn.Module()
    vars(holder)["loss"] = session.objective.criterion
    return holder


def save_session(session: Session, spare_the_disk: bool) -> list[str]:
    """Returns the names of the plain attributes that it could not save.

    To ``spare_the_disk``, it is not begun unless there is room for it and for the final weights.
    """
    run = {
        "model": session.job.name,
        "optimizer": type(session.runner.optimizer).__name__,
        "settings": _settings(session),
        "environment": session.job.from_environment,
        "replicas": session.runner.shard.replicas,
        "data": session.state.data_checksum,
        "state": session.state.to_json(),
    }
    assert session.state.origin, "note_start comes first"
    with session.ranks.together(), as_fault(), session.controller.managed():
        own, tensors = take_snapshot(session.runner, session.state.origin, session.ranks.rank, session.job.shard)
        tensors |= reference_tensors(session)
        own["loss"] = save_state(
            _holding_loss(session), session.state.built_loss, f"loss/{session.ranks.rank}", tensors
        )
    own["generators"] = generator_state(session.controller.device)
    if spare_the_disk:
        weights = [tensor for name, tensor in tensors.items() if name.startswith(MODEL)]
        check_room(session.folder, [*tensors.values(), *weights], session.ranks)
    write_checkpoint(session.folder, session.state.step, run, own, tensors, session.controller.managed, session.ranks)
    return own["plain"]["lost"] + _named_for_loss(own["loss"]["lost"])


def restore_session(session: Session, checkpoint: Checkpoint) -> None:
    origin, rank = session.state.origin, session.ranks.rank
    assert origin, "note_start comes first"
    with session.ranks.together():
        lost = restore_snapshot(checkpoint, session.runner, origin, rank, session.controller)
        # This process's own, or else the last one's: of a pipeline, only the last stage runs the loss.
        losses = (each.get("loss", {}) for each in (*checkpoint.processes[rank : rank + 1], checkpoint.processes[-1]))
        if saved := next((loss for loss in losses if any(loss.values())), None):
            with session.controller.managed():
                left = load_state(
                    _holding_loss(session), saved["values"], checkpoint.tensors, session.controller.device
                )
            lost += _named_for_loss(saved["lost"] + left)
    session.state.load(checkpoint.run["state"])
    session.state.position = saved_position(checkpoint, session.job.batch_size)
    if rank < len(checkpoint.processes):
        restore_generators(checkpoint.processes[rank]["generators"], session.controller.device)
    if changes := _changes(session, checkpoint.run):
        session.console.warn(f"In the run that is resumed, {', '.join(changes)}. This one will differ from it.")
    if lost:
        session.console.warn(describe_lost(lost))
    session.console.say(f"Resuming after step {session.state.step}, from {checkpoint.folder}")


def _named_for_loss(names: list[str]) -> list[str]:
    return [name.removeprefix("model.") for name in names]


def describe_lost(names: list[str]) -> str:
    shown = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
    return (
        f"A checkpoint cannot hold {shown}. A resume starts from what the model is built with, and so may give another "
        "result. Keep such state in numbers, lists or tensors, or save it with the module's get_extra_state()."
    )


def _changed_keys(session: Session, run: dict[str, Any]) -> list[str]:
    """A key that is now left to the data may mean what it did. If it does not, the samples show that."""
    settings = {key: now for key, now in _settings(session).items() if now is not None or key not in _LEFT_TO_DATA}
    return [key for key, now in settings.items() if run["settings"].get(key, now) != now]


def _changes(session: Session, run: dict[str, Any]) -> list[str]:
    changes = [f"{key} was {run['settings'][key]}" for key in _changed_keys(session, run)]
    digests = session.job.from_environment.items()
    changed_in_environment = [key for key, now in digests if run.get("environment", {}).get(key, now) != now]
    changes += [f"the environment gave {key} another value" for key in changed_in_environment]
    return changes + ["the data gave other samples"] * _has_other_samples(session, run)


def _has_other_samples(session: Session, run: dict[str, Any]) -> bool:
    before, now = run["settings"], _settings(session)
    is_batched_alike = all(before.get(key, now[key]) == now[key] for key in _BATCHING & now.keys())
    is_read_alike = is_batched_alike and run.get("replicas") == session.runner.shard.replicas
    return is_read_alike and run["data"] != session.state.data_checksum


def refuse_unused_changes(session: Session, checkpoint: Checkpoint) -> None:
    """For a resume with no step left, whose weights would pass for having been trained with the new data or keys."""
    changed = _changed_keys(session, checkpoint.run)
    unused = [f"the new {key} would not be used" for key in changed if key.startswith(_TRAINING_KEYS)]
    if session.ranks.max([_has_other_samples(session, checkpoint.run)])[0]:
        unused = ["the new data would not be trained on"]
    if unused:
        refusal = ConfigError(
            f"The run that is resumed has no step left, so {unused[0]}. Raise steps or epochs, name another folder to "
            "start afresh, or start a new job from its weights: for a Hugging Face model, model.name=RUN/weights."
        )
        session.ranks.raise_together(refusal)


def saved_logger_run(session: Session, checkpoint: Checkpoint) -> str | None:
    """A job that resumes with another model, data or optimizer is another experiment, and gets a run of its own.

    Only keys that both jobs set are compared, since a release may add one, or leave one to its default.
    """
    job, before = session.job, checkpoint.run["settings"]
    keys = job.arguments | {"batch_size": job.batch_size, "seed": job.seed}
    pairs = [(before[key], now) for key, now in keys.items() if key in before and now is not None]
    # A rate that an optimizer keeps in a tensor was saved rounded.
    is_same = all(a == b or (type(a) is type(b) is float and math.isclose(a, b, rel_tol=1e-6)) for a, b in pairs)
    return checkpoint.run["state"].get("logger_run") if is_same else None


def saved_position(checkpoint: Checkpoint, batch_size: int) -> Position:
    """With another batch size, the batch that holds the next sample."""
    epoch, batch = checkpoint.run["state"]["position"]
    return Position(epoch, batch * checkpoint.run["settings"]["batch_size"] // batch_size)


def saved_metrics(checkpoint: Checkpoint) -> Path:
    return checkpoint.folder.absolute().parent.parent / FILE


def _settings(session: Session) -> dict[str, Any]:
    """Keys that change the result and are easily left out of the resuming command."""
    job, dataset = session.job, session.train.dataset
    keys = ("seed", "shuffle", "batch_size", "microbatches", "precision", "compile", "clip_norm")
    settings = {
        **job.arguments,
        **{key: getattr(job, key) for key in keys},
        "the thread count": torch.get_num_threads(),
        "accumulate x nproc": session.runner.shard.width,
        "optimizer.lr": float(session.runner.optimizer.defaults.get("lr", 0)),
        "AdaScale": job.adascale is not None,
        "the sample count": len(dataset) if hasattr(dataset, "__len__") else None,
    }
    # The position in the data is counted in batches, so it means nothing without their size.
    return {key: value for key, value in settings.items() if key not in job.from_environment or key == "batch_size"}
