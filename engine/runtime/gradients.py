"""Take each gradient as soon as it is ready: add it to the step's sum, and update its weight if the plan says so.

``.grad`` is empty while backward runs, so that every pass of a step runs the same operators and one plan fits all.
Until then it holds the sums, which a loss function may read, clear, or add to by a backward of its own.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..compat.autograd import run_after_other_hooks
from ..compat.optimizers import note_step
from ..compat.tensors import is_wrapper
from ..residency.trace import GRADIENT_READY
from ..spec.errors import Unsupported
from ..spec.spelling import setting
from .dense import has_gaps, without_gaps
from .interceptor import Interceptor
from .operators import is_plain
from .pieces import in_pieces
from .reducer import Reducer
from .storages import Storages
from .tiling.deferred import Deferred, node_of
from .updater import Rule, Updater
from .updates import is_streamable, prepare_update, rule_of, state_names


class Gradients:
    def __init__(self, interceptor: Interceptor, model: nn.Module, optimizer: Optimizer, on_host: bool = False) -> None:
        """With ``on_host``, the host updates each weight that is on the slow tier or has state there."""
        self._interceptor, self._optimizer, self._on_host = interceptor, optimizer, on_host
        names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
        self._groups = {weight: i for i, group in enumerate(optimizer.param_groups) for weight in group["params"]}
        self._parameters = list(dict.fromkeys((*names, *self._groups)))
        self._first_outline = self._outline()
        self.weights = [weight for weight in self._parameters if weight.requires_grad]
        self._names = [names.get(weight, "a parameter outside the model") for weight in self.weights]
        self.is_streamable = is_streamable(optimizer) and not any(map(is_wrapper, self._groups))
        fused = [weight for group in optimizer.param_groups if group.get("fused") for weight in group["params"]]
        self._with_gaps = [weight for weight in fused if weight.requires_grad and has_gaps(weight)]
        # Not a weight that another optimizer trains: that one keeps its gradient.
        stepped_in_place = self._groups.keys() - set(self._with_gaps)
        self.may_update_early = {index for index, weight in enumerate(self.weights) if weight in stepped_in_place}
        self._is_stepping = self._shows_sums = False
        self.is_managed = True
        self.reducer: Reducer | None = None
        # What the plan keeps on the slow tier: how many of a parameter's state tensors, and whose sums.
        self.absent_states: Counter[int] = Counter()
        self.absent_sums: Collection[int] = ()
        self.sums_on_disk: Collection[int] = ()
        # The plan's actions between the updates that follow backward.
        self.reach_update: Callable[[int | None, Callable[[], None]], None] = lambda parameter, first: None
        self._updated: list[Tensor] = []
        self._early: Collection[int] = ()
        self._done: set[int] = set()
        self._sums: dict[int, Tensor] | None = None
        self._waiting: list[tuple[int, Tensor]] = []
        self._unhooked: set[int] = set()  # the ids of the weights whose gradient no other hook sees
        self._hooks = [
            weight.register_post_accumulate_grad_hook(partial(self._on_gradient_ready, index))
            for index, weight in enumerate(self.weights)
        ]

    @property
    def has_updated(self) -> bool:
        """Whether the step under way has changed a weight."""
        return bool(self._updated) or self._is_stepping

    @property
    def is_stale(self) -> bool:
        """Whether a parameter has since been frozen, unfrozen or given to the optimizer, or its step was hooked."""
        if self.is_streamable and not is_streamable(self._optimizer):
            return True
        return self._outline() != self._first_outline

    def state_sizes(self, weight: Tensor) -> tuple[int, ...]:
        """The bytes of each tensor that the optimizer will keep for it. Tightfit's own optimizers say so themselves."""
        if weight not in self._groups:
            return ()
        group = self._optimizer.param_groups[self._groups[weight]]
        if own_sizes := getattr(self._optimizer, "state_sizes", None):
            return own_sizes(group, weight)
        return (weight.nbytes,) * len(state_names(self._optimizer, group))

    def states(self, weight: Tensor) -> list[Tensor]:
        return [item for item in self._optimizer.state.get(weight, {}).values() if _is_like(item, weight)]

    @contextmanager
    def collecting(self, early: Collection[int] = (), is_dry_run: bool = True) -> Iterator[None]:
        """Around one pass. The parameters in ``early`` are updated as their gradient arrives."""
        self._sums, self._early = {}, early
        self._shows_sums = not is_dry_run
        if is_dry_run:
            self._hide_sums()
        try:
            yield
        finally:
            sums, self._sums = self._sums, None
            self._interceptor.storages.updated.clear()
            self._done.clear()
            for index, total in sums.items():
                self.weights[index].grad = total

    def backward(self, loss: Tensor) -> None:
        """The one that ends a pass, within ``collecting``."""
        self._hide_sums()
        self._shows_sums = False
        tiler = self._interceptor.tiler
        tiler.patient_leaves = self._unhooked
        try:
            loss.backward()
            self._take_waiting()
        finally:
            tiler.patient_leaves = ()
            self._waiting.clear()

    def step(self, skip: bool) -> None:
        """Update whichever of the optimizer's weights has a gradient, and clear those. Call with the runtime on."""
        if not skip:
            with self._interceptor.tiler.suspended(), without_gaps(self._with_gaps):
                self._is_stepping = True
                if self.is_streamable and self.is_managed:
                    with self._interceptor.paused():
                        self._update_all()
                else:
                    self._optimizer.step()
        for weight in self._groups:
            weight.grad = None
        if self._updated:
            torch.autograd.graph.increment_version(self._updated)
        self._updated.clear()
        self._is_stepping = False
        note_step(self._optimizer)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @property
    def _storages(self) -> Storages | None:
        return self._interceptor.storages if self.is_managed else None

    def _outline(self) -> tuple[list[list[int]], list[bool]]:
        groups = [list(map(id, group["params"])) for group in self._optimizer.param_groups]
        return groups, [weight.requires_grad for weight in self._parameters]

    def _hide_sums(self) -> None:
        assert self._sums is not None
        self._unhooked.clear()
        for index, weight in enumerate(self.weights):
            # Other hooks run first, and find the step's sum in ``.grad`` as they do in a plain loop.
            is_hooked = run_after_other_hooks(weight, self._hooks[index])
            if not is_hooked:
                self._unhooked.add(id(weight))
            if weight.grad is not None and not (is_hooked and self._shows_sums):
                self._sums[index], weight.grad = weight.grad, None

    def _on_gradient_ready(self, index: int, weight: Tensor) -> None:
        if (sums := self._sums) is None or weight.grad is None:
            return
        self._waiting.append((index, weight.grad))
        weight.grad = None
        # The deferred gradients of one chain wait for each other, and are then computed in a single sweep.
        if not node_of(self._waiting[-1][1]):
            self._take_waiting()
        if self._shows_sums:
            weight.grad = sums.pop(index, None)

    def _take_waiting(self) -> None:
        assert self._sums is not None
        while self._waiting:
            index, gradient = self._waiting.pop(0)
            gradient = gradient.plain() if isinstance(gradient, Deferred) else gradient
            if self.is_managed or self.reducer or index in self._sums or gradient.is_sparse:
                self._take(self._sums, index, gradient)
            else:
                self._sums[index] = gradient

    def _take(self, sums: dict[int, Tensor], index: int, gradient: Tensor) -> None:
        weight = self.weights[index]
        if gradient.is_sparse and self.is_streamable and (weight in self._groups or self.reducer):
            gradient = gradient.to_dense()
        interceptor = self._interceptor
        interceptor.tiler.before_write(weight)
        executor = interceptor.executor
        if is_wrapper(gradient) and index in sums and not executor.is_dry_run:
            gradient = sums.pop(index).add_(gradient)  # Its own operators do not run while the runtime pauses.
        is_only_kept = not (self.reducer or index in sums or index in self._early or index in self.absent_sums)
        if is_only_kept and executor.skips(GRADIENT_READY):
            sums[index] = gradient
            return
        with interceptor.paused():
            executor.on_gradient_ready(index, gradient)
            if executor.is_dry_run:
                return
            total = self._add(index, gradient, sums.pop(index, None))
            # The loss function may yet clear what its own backward gave.
            if self.reducer and not self._shows_sums and self.reducer.take(weight, total):
                return
            if index in self._early:
                self._update_early(index, total)
                return
            sums[index] = total
            if index in self.absent_sums and self.is_managed and not total.is_sparse:
                value = interceptor.storages.value_of(total)
                value.to_disk = index in self.sums_on_disk
                interceptor.storages.settle(value, interceptor.ledger.streamed)
                interceptor.ledger.spill(value)

    def _add(self, index: int, gradient: Tensor, total: Tensor | None) -> Tensor:
        if total is None:
            return gradient
        if total.is_sparse:
            return gradient + total
        if gradient.is_sparse:
            return total.add_(gradient)
        in_pieces(self._storages, [total], [gradient], lambda pieces, is_last: pieces[0].add_(pieces[1]))
        return total

    def _update_all(self) -> None:
        updater = Updater(self._storages, self._on_host)
        rules = [rule_of(self._optimizer, group) for group in self._optimizer.param_groups]
        for index, weight in enumerate(self.weights):
            if weight.grad is None or (number := self._groups.get(weight)) is None:
                continue
            self.reach_update(index, updater.flush)
            self._update(updater, rules[number], index, weight.grad)
            weight.grad = None
            self._interceptor.storages.collect()
        updater.flush()
        self.reach_update(None, updater.flush)

    def _update_early(self, index: int, gradient: Tensor) -> None:
        if index in self._done:
            raise Unsupported(
                f"{self._names[index]} got a second gradient in one pass, which the traced steps did not show, so "
                f"updating it during backward is not exact. Rerun with {setting('strategy.step_in_backward', False)}."
            )
        self._done.add(index)
        group = self._optimizer.param_groups[self._groups[self.weights[index]]]
        updater = Updater(self._storages, self._on_host)
        self._update(updater, rule_of(self._optimizer, group), index, gradient)
        updater.flush()
        storages = self._interceptor.storages
        storages.updated[storages.value_of(self.weights[index])] = self._names[index]

    def _update(self, updater: Updater, rule: Rule, index: int, gradient: Tensor) -> None:
        weight = self.weights[index]
        self._updated.append(weight)
        group = self._optimizer.param_groups[self._groups[weight]]
        rule, state = prepare_update(self._optimizer, group, rule, weight, partial(self._zeros, index))
        # Through .data, so that a stale read gets the runtime's message and not autograd's.
        updater.add(rule, [weight.data, gradient.to_dense() if gradient.is_sparse else gradient, *state])

    def _zeros(self, index: int, number: int) -> Tensor:
        weight, storages = self.weights[index], self._storages
        if storages is None:
            return torch.zeros_like(weight)
        if number < self.absent_states[index]:
            return storages.blank(weight)
        storages.ledger.make_room(weight.nbytes)
        zeros = torch.zeros_like(weight)
        storages.value_of(zeros, storages.ledger.persistent)
        return zeros


def _is_like(item: object, weight: Tensor) -> bool:
    return isinstance(item, Tensor) and item.shape == weight.shape and is_plain(item)
