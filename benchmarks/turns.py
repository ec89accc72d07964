"""Time two ways of training in turns, each in a process of its own, so that the machine's drift cancels."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from multiprocessing.connection import Connection
from time import perf_counter, sleep

# Picklable. Its context gives a function that takes one step.
Way = Callable[[], AbstractContextManager[Callable[[], object]]]
# OpenMP's threads spin for a while after their work, which would be charged to the other side.
_SETTLING_SECONDS = 0.02


def in_turns(first: Way, second: Way, pairs: int, warm_up: int) -> list[tuple[float, float]]:
    """The seconds of each pair of steps."""
    with _side(first) as one, _side(second) as other:
        return [(one(), other()) for _ in range(warm_up + pairs)][warm_up:]


@contextmanager
def _side(way: Way) -> Iterator[Callable[[], float]]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(way, theirs), daemon=True)
    process.start()
    theirs.close()

    def step() -> float:
        sleep(_SETTLING_SECONDS)
        ours.send(True)
        return ours.recv()

    yield step
    ours.send(False)
    process.join()


def _serve(way: Way, turns: Connection) -> None:
    with way() as step:
        while turns.recv():
            started = perf_counter()
            step()
            turns.send(perf_counter() - started)
