"""Measure, scale and set aside gradients, one tensor at a time so that only one need be resident."""

from torch import Tensor

from ..adascale.norm import squared_norm
from ..control.controller import Controller
from ..distributed.sharding.reducer import ShardReducer
from ..spec.errors import Unsupported
from .runner import Runner


class WholeGradients:
    is_replicated = True  # after a window, every data-parallel replica has the same gradient

    def __init__(self, runner: Runner, controller: Controller) -> None:
        self._controller = controller
        owned = {id(parameter) for name, parameter in runner.model.named_parameters() if runner.owns(name)}
        groups = [group["params"] for group in runner.optimizer.param_groups]
        self._counted = [[parameter for parameter in group if id(parameter) in owned] for group in groups]
        self._parameters = [parameter for group in groups for parameter in group]
        self._aside: dict[Tensor, Tensor] = {}

    def squared_norms(self) -> list[float]:
        """This process's part of each parameter group's squared norm."""
        with self._controller.managed():
            return [float(sum(squared_norm(p.grad) for p in group if p.grad is not None)) for group in self._counted]

    def present(self) -> list[bool]:
        """Whether each group has any gradient here."""
        return [any(parameter.grad is not None for parameter in group) for group in self._counted]

    def multiply(self, factor: float) -> None:
        """Scale all that has been summed so far."""
        with self._controller.managed():
            for gradient in (*(parameter.grad for parameter in self._parameters), *self._aside.values()):
                if gradient is not None:
                    gradient.mul_(factor)

    def set_aside(self) -> None:
        """Move ``.grad`` into a running sum, so that the next batch's gradient can be measured alone."""
        with self._controller.managed():
            for parameter in self._parameters:
                gradient, parameter.grad = parameter.grad, None
                if gradient is not None and parameter in self._aside:
                    self._aside[parameter].add_(gradient)
                elif gradient is not None:
                    self._aside[parameter] = gradient

    def bring_back(self) -> None:
        with self._controller.managed():
            while self._aside:
                parameter, gradient = self._aside.popitem()
                parameter.grad = gradient


class ShardedGradients(WholeGradients):
    """Each process has the sum over all processes, of its own share of the weights."""

    is_replicated = False

    def __init__(self, runner: Runner, controller: Controller, reducer: ShardReducer, measures_batches: bool) -> None:
        super().__init__(runner, controller)
        self._counted = [group["params"] for group in runner.optimizer.param_groups]
        self._aside = reducer.sums
        self._groups = reducer.shards.groups
        self._batch: dict[int, Tensor] = {}  # by weight, the squared norms of this process's gradient of one batch
        if measures_batches:
            reducer.measure = self._measure

    def squared_norms(self) -> list[float]:
        """Between a batch and ``set_aside``, those of this process's own gradient, taken as it was sent."""
        if not self._batch:
            return super().squared_norms()
        squares = [0.0] * len(self._counted)
        for weight, square in sorted(self._batch.items()):
            squares[self._groups[weight]] += float(square)
        return squares

    def set_aside(self) -> None:
        self._batch.clear()

    def bring_back(self) -> None:
        """The window's end does so."""

    def _measure(self, weight: int, gradient: Tensor) -> None:
        if weight in self._batch:
            raise Unsupported(
                "A weight got a second gradient in one pass, which the traced steps did not show. The first was sent "
                "already, so AdaScale cannot measure their sum. Rerun with shard=false."
            )
        self._batch[weight] = squared_norm(gradient)
