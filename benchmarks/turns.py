"""Time two ways of training in turns, each in a process of its own, so that the machine's drift cancels."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from time import perf_counter, sleep
from typing import Any

# Both are picklable. A way's context gives a function that takes one step.
Way = Callable[[], AbstractContextManager[Callable[[], object]]]
# A loop takes its steps itself, as a trainer does. It calls its argument after each, and may return anything.
Loop = Callable[[Callable[[], None]], Any]
# OpenMP's threads spin for a while after their work, which would be charged to the other side.
_SETTLING_SECONDS = 0.02


def in_turns(first: Way, second: Way, pairs: int, warm_up: int) -> list[tuple[float, float]]:
    """The seconds of each pair of steps."""
    return loops_in_turns(*(partial(_repeat, way, warm_up + pairs) for way in (first, second)))[0][warm_up:]


def loops_in_turns(first: Loop, second: Loop) -> tuple[list[tuple[float, float]], Any, Any]:
    """The seconds of each pair of steps until a loop ends, and what each returned; None if it had not ended."""
    pairs = []
    with _side(first) as one, _side(second) as other:
        while True:
            (seconds, result), (other_seconds, other_result) = one(), other()
            if seconds is None or other_seconds is None:
                return pairs, result, other_result
            pairs.append((seconds, other_seconds))


def _repeat(way: Way, steps: int, end_step: Callable[[], None]) -> None:
    with way() as step:
        for _ in range(steps):
            step()
            end_step()


@contextmanager
def _side(loop: Loop) -> Iterator[Callable[[], tuple[float | None, Any]]]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(loop, theirs), daemon=True)
    process.start()
    theirs.close()

    def take_turn() -> tuple[float | None, Any]:
        sleep(_SETTLING_SECONDS)
        ours.send(True)
        return ours.recv()

    try:
        yield take_turn
    finally:
        process.terminate()
        process.join()


def _serve(loop: Loop, turns: Connection) -> None:
    turns.recv()
    started = perf_counter()

    def end_step() -> None:
        nonlocal started
        turns.send((perf_counter() - started, None))
        turns.recv()
        started = perf_counter()

    turns.send((None, loop(end_step)))
