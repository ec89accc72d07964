"""The runner of a data-parallel replica that keeps only its share of the gradients and the optimizer's state."""

from dataclasses import replace

from ..batches.batch import Batch
from ..batches.iterator import Shard
from ..control.controller import Controller
from ..distributed.ranks import Ranks
from ..distributed.sharding.reducer import ShardReducer
from ..distributed.sharding.share import connect
from ..planning.step import StepShape
from ..spec.budget import format_bytes
from ..spec.job import Job
from .gradients import ShardedGradients
from .objective import Objective
from .whole_model import WholeModelRunner


class ShardedRunner(WholeModelRunner):
    """``launch plan`` runs it alone, standing in for all of the job's processes."""

    _reducer: ShardReducer

    def __init__(self, job: Job, controller: Controller, objective: Objective, ranks: Ranks) -> None:
        super().__init__(job, controller, objective, ranks)
        if ranks.size > 1:
            connect(controller.device, ranks.size)
        else:  # It reads every process's batches, since any of them may be the largest.
            self.shard = Shard(job.accumulate * job.nproc)

    def build(self, sample: Batch, shape: StepShape) -> None:
        super().build(sample, replace(shape, whole_gradients=True, gradient_copies=1, reduces=True))

    def _make_reducer(self) -> ShardReducer:
        job = self._job
        # AdaScale needs the norm of each batch's own gradient, so there micro-batches add up before they are sent.
        holds_passes = job.adascale is not None and job.microbatches > 1
        return ShardReducer(
            self.optimizer,
            job.optimizer,
            self._controller,
            self._ranks,
            job.nproc,
            rounds=1 if holds_passes else job.microbatches,
            holds_passes=holds_passes,
            for_gpu=self._controller.device.type != "cpu" or job.memory.hardware.is_other_gpu,
        )

    def gradients(self) -> ShardedGradients:
        return ShardedGradients(self, self._controller, self._reducer, measures_batches=self._job.adascale is not None)

    def describe(self) -> str:
        shards = self._reducer.shards
        return (
            f"One of {shards.processes} processes. It has the gradients and optimizer state of "
            f"{format_bytes(shards.share_bytes[shards.rank])} of the {format_bytes(sum(shards.share_bytes))} of "
            f"trained weights, and {format_bytes(self._reducer.reserved_bytes)} of buckets.\n{super().describe()}"
        )
