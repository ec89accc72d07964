"""The processes of one job: joining them, adding up their figures, and making them fail together.

Figures travel on gloo even beside NCCL, because gloo raises as soon as a peer's connection closes, where NCCL waits.
"""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from ..spec.errors import BudgetTooSmall, TightfitError

T = TypeVar("T")
FAILURE_KEY = "failure"
# A dead peer is noticed at once; this only has to outlast a live one that is saving a large model.
PATIENCE = timedelta(hours=2)


class Ranks:
    """Until ``join``, and without RANK and WORLD_SIZE in the environment, a group of one."""

    def __init__(self) -> None:
        launched = "RANK" in os.environ
        self.size = int(os.environ.get("WORLD_SIZE", 1)) if launched else 1
        self.rank = int(os.environ["RANK"]) if self.size > 1 else 0
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank)) if self.size > 1 else 0
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size)) if self.size > 1 else 1
        self.agreed: BaseException | None = None  # the last error that every process raised together
        self._store: Any = None

    @property
    def first(self) -> bool:
        return self.rank == 0

    def join(self, cuda: bool) -> None:
        if self.size == 1:
            return
        store, _, _ = next(dist.rendezvous("env://", self.rank, self.size))
        # torchrun keeps its store across restarts.
        self._store = dist.PrefixStore(f"tightfit/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
        dist.init_process_group(backend, store=self._store, rank=self.rank, world_size=self.size, timeout=PATIENCE)

    def leave(self) -> None:
        if self._store is not None and dist.is_initialized():
            dist.destroy_process_group()

    def sum(self, values: Sequence[float]) -> list[float]:
        return list(values) if self.size == 1 else self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Sequence[float]) -> list[float]:
        return list(values) if self.size == 1 else self._reduce(values, dist.ReduceOp.MAX)

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        if self.size == 1:
            return [value]
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises a TightfitError on any process, raise one and the same on all."""
        error = None
        try:
            yield
        except TightfitError as caught:
            if self.size == 1:
                raise
            error = caught
        if self.max([error is not None])[0]:
            errors = [found for found in self.gather(error) if found is not None]
            self.raise_together(max(errors, key=_precedence))

    def raise_together(self, error: TightfitError) -> NoReturn:
        """Raise an error that every process is raising now, after which they can still exchange their figures."""
        self.agreed = error
        raise error

    def post_failure(self, failure: dict[str, Any]) -> None:
        """Leave the cause where the first process finds it, once it notices that this one is gone."""
        if self._store is not None:
            with contextlib.suppress(RuntimeError):
                self._store.compare_set(FAILURE_KEY, "", json.dumps(failure))

    def posted_failure(self) -> dict[str, Any] | None:
        with contextlib.suppress(RuntimeError):
            if self._store is not None and self._store.check([FAILURE_KEY]):
                return json.loads(self._store.get(FAILURE_KEY))
        return None

    def _reduce(self, values: Sequence[float], operation: Any) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, operation)
        return tensor.tolist()


def _precedence(error: TightfitError) -> float:
    """Any other error comes before a small budget; of those, the largest minimum is the one that works for all."""
    return (error.minimum_bytes or 0) if isinstance(error, BudgetTooSmall) else float("inf")
