"""Save a session to a checkpoint, and put one back into a session."""

from pathlib import Path
from typing import Any

import torch

from ..batches.iterator import Position
from ..runtime.randomness import generator_state, restore_generators
from ..saving.checkpoints import Checkpoint, write_checkpoint
from ..saving.snapshot import origin_of, restore_snapshot, take_snapshot
from .history import FILE
from .session import Session


def note_start(session: Session) -> None:
    """Call once the model has all its weights, and before any is trained or loaded."""
    with session.ranks.together(), session.controller.managed():
        session.state.origin = origin_of(session.runner, has_adapter=session.job.adapter is not None)


def save_session(session: Session) -> Path:
    run = {
        "model": session.job.name,
        "optimizer": type(session.runner.optimizer).__name__,
        "settings": _settings(session),
        "state": session.state.to_json(),
    }
    assert session.state.origin, "note_start comes first"
    with session.ranks.together(), session.controller.managed():
        own, tensors = take_snapshot(session.runner, session.state.origin, session.ranks.rank, session.job.shard)
    own["generators"] = generator_state(session.controller.device)
    return write_checkpoint(
        session.folder, session.state.step, run, own, tensors, session.controller.managed, session.ranks
    )


def restore_session(session: Session, checkpoint: Checkpoint) -> None:
    assert session.state.origin, "note_start comes first"
    with session.ranks.together():
        restore_snapshot(checkpoint, session.runner, session.state.origin, session.ranks.rank, session.controller)
    session.state.load(checkpoint.run["state"])
    session.state.position = saved_position(checkpoint, session.job.batch_size)
    if session.ranks.rank < len(checkpoint.processes):
        restore_generators(checkpoint.processes[session.ranks.rank]["generators"], session.controller.device)
    before = checkpoint.run["settings"]
    changes = [f"{key} was {before[key]}" for key, now in _settings(session).items() if before.get(key, now) != now]
    if changes:
        session.console.warn(f"In the run that is resumed, {', '.join(changes)}. This one will differ from it.")
    session.console.say(f"Resuming after step {session.state.step}, from {checkpoint.folder}")


def saved_position(checkpoint: Checkpoint, batch_size: int) -> Position:
    """With another batch size, the batch that holds the next sample."""
    epoch, batch = checkpoint.run["state"]["position"]
    return Position(epoch, batch * checkpoint.run["settings"]["batch_size"] // batch_size)


def saved_metrics(checkpoint: Checkpoint) -> Path:
    return checkpoint.folder.absolute().parent.parent / FILE


def _settings(session: Session) -> dict[str, Any]:
    """Keys that change the result and are easily left out of the resuming command."""
    job, dataset = session.job, session.train.dataset
    keys = ("seed", "shuffle", "batch_size", "microbatches", "precision", "clip_norm")
    return {
        **job.arguments,
        **{key: getattr(job, key) for key in keys},
        "the thread count": torch.get_num_threads(),
        "accumulate x nproc": session.runner.shard.width,
        "optimizer.lr": float(session.runner.optimizer.defaults.get("lr", 0)),
        "AdaScale": job.adascale is not None,
        "the sample count": len(dataset) if hasattr(dataset, "__len__") else None,
    }
