"""Watch a user's backward passes through tensor hooks, and take the squared norm of each pass's own gradient.

A pass is one ``backward()`` call by the user. Reentrant checkpointing starts further backwards inside it, and
``torch.autograd.grad`` fires the same hooks without touching ``.grad``: neither counts.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..compat.autograd import after_backward, backward_id, fills_grad, running_node
from .norm import squared_norm


class PassWatcher:
    """Calls two bound methods, before a pass's first gradient lands and after its last one is reduced.

    Hooks outlive whoever registered them, so they hold this object weakly, and it holds the methods weakly.
    """

    def __init__(self, on_start: Callable[[], None], on_end: Callable[[], None]) -> None:
        self.handles: dict[Tensor, RemovableHandle] = {}
        self._on_start, self._on_end = weakref.WeakMethod(on_start), weakref.WeakMethod(on_end)
        self._parameters: list[tuple[Tensor, int]] = []  # with their groups; the dicts below are keyed by position here
        self._in_parts: set[int] = set()  # those whose gradient has been seen to arrive in several parts
        self._partial_sums: dict[int, Tensor] = {}
        self._pass_squares: dict[int, Tensor] = {}
        self._tasks: set[int] = set()
        self.passes = 0
        self.squares: dict[int, list[Tensor]] = defaultdict(list)  # by group, for the passes that have ended

    def watch(self, parameter: Tensor, group: int) -> None:
        hook = partial(_forward_gradient, weakref.ref(self), len(self._parameters))
        self.handles[parameter] = parameter.register_hook(hook)
        self._parameters.append((parameter, group))

    def unhook(self) -> None:
        for handle in self.handles.values():
            handle.remove()
        self.handles, self._parameters, self._in_parts = {}, [], set()
        self.reset()

    def reset(self) -> None:
        """Start a new window. This also forgets a pass that an exception cut short."""
        self.passes, self.squares = 0, defaultdict(list)
        self._partial_sums, self._pass_squares, self._tasks = {}, {}, set()

    def take(self, index: int, gradient: Tensor) -> None:
        if not self._tasks:
            _call(self._on_start)
        self._await_end()
        if index in self._pass_squares:
            self._recover_first_part(index)
        if index not in self._in_parts:
            self._pass_squares[index] = squared_norm(gradient)
        elif index in self._partial_sums:
            self._partial_sums[index] = self._partial_sums[index] + gradient.detach()
        else:
            self._partial_sums[index] = gradient.detach().clone()

    def _recover_first_part(self, index: int) -> None:
        """A weight shared between reentrant segments gets a part from each, and their sum is what must be squared.

        From now on this weight's parts are kept. This time the first is gone, unless ``.grad`` holds nothing else.
        """
        self._in_parts.add(index)
        del self._pass_squares[index]
        parameter = self._parameters[index][0]
        if self.passes == 0 and parameter.grad is not None:
            self._partial_sums[index] = parameter.grad.detach().clone()
        else:
            self._partial_sums[index] = torch.full_like(parameter.detach(), math.nan)  # drops this window's sample

    def _await_end(self, *_: Any) -> None:
        task = backward_id()
        if task not in self._tasks:
            self._tasks.add(task)
            after_backward(self._task_ended)

    def _task_ended(self) -> None:
        if (outer_node := running_node()) is not None:
            # A nested backward has ended, inside a node of the user's. Wait for that one.
            outer_node.register_hook(self._await_end)
        else:
            # DDP queued its own callback after ours. Queueing again puts us behind its reduction.
            after_backward(self._end_pass)

    def _end_pass(self) -> None:
        if not self._tasks:
            return
        self._pass_squares |= {index: squared_norm(total) for index, total in self._partial_sums.items()}
        for index, square in sorted(self._pass_squares.items()):
            self.squares[self._parameters[index][1]].append(square)
        self._partial_sums, self._pass_squares, self._tasks = {}, {}, set()
        self.passes += 1
        _call(self._on_end)


def _forward_gradient(watcher: "weakref.ref[PassWatcher]", index: int, gradient: Tensor | None) -> None:
    if gradient is not None and (alive := watcher()) is not None and fills_grad():
        alive.take(index, gradient)


def _call(method: "weakref.WeakMethod[Callable[[], None]]") -> None:
    if (alive := method()) is not None:
        alive()
