"""The processes of one job: joining them, adding up their metrics, and making them fail together.

Metrics travel on gloo even beside NCCL, because gloo raises as soon as a peer's connection closes, where NCCL waits.
Only tensors and JSON travel: nothing that a process receives is unpickled.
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
from .rendezvous import open_store
from .tagged_json import from_json, to_json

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
        self._store = open_store(self.rank, self.size)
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
        """Every process's value, by rank. It is plain data: numbers, text, lists, tuples and dicts."""
        if self.size == 1:
            return [value]
        text = json.dumps(to_json(value)).encode()
        own = torch.frombuffer(bytearray(text.ljust(int(self.max([len(text)])[0]))), dtype=torch.uint8)
        texts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(texts, own)
        return [from_json(json.loads(text.numpy().tobytes())) for text in texts]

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
            errors = [found and _rebuilt(*found) for found in self.gather(error and _described(error))]
            errors[self.rank] = error  # with its cause and its traceback
            self.raise_together(max(filter(None, errors), key=_precedence))

    def raise_together(self, error: TightfitError) -> NoReturn:
        """Raise an error that every process is raising now, after which they can still exchange their metrics."""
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


def _described(error: TightfitError) -> tuple[list[str], str, dict[str, Any]]:
    plain = {name: value for name, value in vars(error).items() if isinstance(value, int | float | str | None)}
    return [kind.__name__ for kind in type(error).__mro__], str(error), plain


def _rebuilt(names: list[str], message: str, attributes: dict[str, Any]) -> TightfitError:
    """As the nearest of its classes that this process knows."""
    kinds = [TightfitError]
    for kind in kinds:
        kinds += kind.__subclasses__()
    nearest = next(kind for name in names for kind in kinds if kind.__name__ == name)
    error = nearest.__new__(nearest)
    error.args = (message,)
    vars(error).update(attributes)
    return error


def _precedence(error: TightfitError) -> float:
    """Any other error comes before a small budget; of those, the largest minimum is the one that works for all."""
    return (error.minimum_bytes or 0) if isinstance(error, BudgetTooSmall) else float("inf")
