"""Measure what DPO needs of its reference model, on the model itself, before it is trained or a checkpoint is loaded.

A pair is measured once, and checkpoints keep the result. It is measured in the batch that the first epoch has it in,
so it gets the same bits in a run that is resumed with more steps, under any strategy, and on any number of processes.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy
import torch

from ..batches.batch import Microbatch
from ..batches.iterator import BatchIterator, Position, batch_count
from ..batches.loading import Reader
from ..runtime.randomness import generators_kept
from ..saving.checkpoints import Checkpoint
from ..spec.errors import ConfigError, as_fault
from ..spec.progress import stage
from ..tasks.preference import Preference
from .scoring import evaluating
from .session import Session
from .weighting import take_weighed

_ROUNDING = 2.0  # how far 16 bits or another device may move a pair's log-odds


def reference_tensors(session: Session) -> dict[str, torch.Tensor]:
    """What a checkpoint keeps."""
    if not (session.task.has_reference and session.ranks.first):
        return {}
    return {_name(session): torch.tensor(cast(Preference, session.task).log_odds)}


def measure_reference(session: Session, start: Position, steps: int | None, resumed: Checkpoint | None = None) -> None:
    """For the validation set, and for the pairs that so many steps from ``start`` will train on."""
    task, count = cast(Preference, session.task), batch_count(session.train)
    stop = count + 1 if steps is None else start.batch + steps * session.runner.shard.width
    is_part = steps == 0 or (start.epoch == 0 and stop <= count)
    spans = [(session.train, range(start.batch, stop) if is_part else range(count))]
    spans += [] if session.val is None else [(session.val, range(batch_count(session.val)))]
    done, total = 0, sum(len(batches) for _, batches in spans)
    with (
        stage("Scoring the answers before training, as DPO's reference", lambda: f"{done:,} of {total:,} batches"),
        evaluating(session.runner.model),
        generators_kept(session.controller.device),
    ):
        is_same_model = _restore(session, resumed)
        for pieces in itertools.chain(*(_batches(session, *span) for span in spans)):
            if session.ranks.max([any(_is_new(task, piece.data["pair"].tolist()).any() for piece, _ in pieces)])[0]:
                if not is_same_model:
                    session.ranks.raise_together(_other_reference())
                pairs, gains = _gains(session, pieces)
                new = _is_new(task, pairs)
                with session.controller.managed():
                    task.set_reference(pairs[new], gains[new])
            done = min(done + session.runner.shard.replicas, total)


def _restore(session: Session, resumed: Checkpoint | None) -> bool:
    """Returns whether the model still scores the first batch as the checkpoint's reference did."""
    task, stored = cast(Preference, session.task), resumed.tensors.get(_name(session)) if resumed else None
    if stored is None:
        return True
    log_odds = numpy.fromfile(stored.path, numpy.float32, stored.elements, offset=stored.offset)
    known = numpy.flatnonzero(~numpy.isnan(log_odds))
    with session.controller.managed():
        task.set_reference(known, log_odds[known])
    [(pairs, gains)] = [_gains(session, pieces) for pieces in _batches(session, session.train, range(1))]
    return not (abs(gains[~_is_new(task, pairs)]) > _ROUNDING).any()


def _name(session: Session) -> str:
    """Other data has other pairs under the same numbers, and is measured anew."""
    return f"reference/{session.info.checksum}"


def _is_new(task: Preference, pairs: list[int] | numpy.ndarray) -> numpy.ndarray:
    return numpy.isnan(task.log_odds[pairs])


def _batches(session: Session, reader: Reader, batches: range) -> Iterator[list[Microbatch]]:
    """This process's, in turn with the others."""
    shard = replace(session.runner.shard, accumulate=1)
    with contextlib.closing(BatchIterator(reader, shard, 0, Position(0, batches.start), epochs=1)) as iterator:
        for window in itertools.islice(iterator, -(-len(batches) // shard.replicas)):
            session.stop_if_signalled()
            yield take_weighed(session, window if window.own else None)


def _gains(session: Session, pieces: list[Microbatch]) -> tuple[numpy.ndarray, numpy.ndarray]:
    """The pairs that any process has, and their gains."""
    with cast(Preference, session.task).recording() as found, session.ranks.together(), as_fault():
        if pieces:
            session.runner.evaluate(pieces)
    gains = dict(itertools.chain(*session.ranks.gather(list(found.items()))))
    return numpy.array(list(gains), int), numpy.array(list(gains.values()))


def _other_reference() -> ConfigError:
    return ConfigError(
        "The resumed run reaches pairs that DPO's reference has not scored yet, and this job's model is not the one "
        "that the run began from. Put that model back in model.name, with its dtype and precision, or drop resume."
    )
