"""The tensors that outlive a pass: weights, their gradients, and the state of its optimizers."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from ..compat.ownership import owns_storage
from ..compat.tensors import inner_tensors
from ..profiling.reachable import reachable
from ..profiling.update_size import elementwise_bytes, update_bytes
from ..residency.graph import Value
from ..residency.trace import GRADIENT_READY, SMALLEST_MOVED
from ..runtime.operators import is_plain, tensors_in
from ..runtime.runtime import Runtime
from .borrowed import keep_other_views


class TensorRegistry:
    """Use it with the runtime paused."""

    def __init__(self, runtime: Runtime, model: nn.Module) -> None:
        self._runtime, self.model = runtime, model
        self._optimizers: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()  # with how many weights have state
        self.parameters: list[Tensor] = []  # the model's, then those that only an optimizer has
        self.states: list[list[Value]] = []  # for each parameter, those that can leave
        self._sizes: list[int] = []  # of ``runtime.weights``
        self._identities: set[int] = set()
        self._is_stale = False
        self._hooks, self._hooked = ExitStack(), list[int]()

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self._optimizers)

    @property
    def layout(self) -> tuple[list[int], list[bool]]:
        """The weights' sizes, and which parameters are trained. A trace holds while these do."""
        return self._sizes, [weight.requires_grad for weight in self.parameters]

    def indices_of(self, weights: Iterable[Tensor]) -> list[int]:
        places = {weight: index for index, weight in enumerate(self.parameters)}
        return [places[weight] for weight in weights]

    def __contains__(self, weight: object) -> bool:
        return id(weight) in self._identities

    def claims(self, weight: Tensor) -> bool:
        """Whether it is registered, or will be after ``refresh``, since the model has got it meanwhile."""
        if weight in self:
            return True
        is_new = isinstance(weight, nn.Parameter) and any(weight is own for own in self.model.parameters())
        self._is_stale |= is_new
        return is_new

    def add(self, optimizer: Optimizer) -> None:
        self._optimizers.setdefault(optimizer, -1)

    def find_optimizers(self) -> None:
        """Register the optimizers that hold a weight of the model. A resumed one has state before its first step."""
        weights = set(map(id, self.model.parameters()))
        kinds = set(map(id, _subclasses(Optimizer)))
        for found in [item for item in gc.get_objects() if id(type(item)) in kinds]:
            # A trainer's wrapper only hands on the groups of the real one.
            if {"param_groups", "state"} <= vars(found).keys() and not weights.isdisjoint(map(id, _weights_of(found))):
                self.add(found)

    def stepping_order(self) -> list[int]:
        """The indices of the trained parameters, in the order in which the optimizers go through them."""
        places = {weight: index for index, weight in enumerate(self.parameters) if weight.requires_grad}
        stepped = (weight for optimizer in self.optimizers for weight in _weights_of(optimizer))
        return [places[weight] for weight in dict.fromkeys((*stepped, *places)) if weight in places]

    def note_step(self, optimizer: Optimizer) -> bool:
        """After a step. Says whether the optimizer is new, or has state for more weights than it had."""
        if self._optimizers.get(optimizer) == len(optimizer.state):
            return False
        self._optimizers[optimizer], self._is_stale = len(optimizer.state), True
        return True

    def adopt(self) -> None:
        """Enter all of these tensors in the ledger, so that they count and can be evicted, wherever they were made."""
        runtime, optimizers = self._runtime, self.optimizers
        own: list[Tensor] = list(self.model.parameters())
        # For the length of a ``functional_call``, the model holds the caller's tensors in place of its own.
        is_lent = bool(self.parameters) and not all(isinstance(item, nn.Parameter) or item in self for item in own)
        stepped = (weight for optimizer in optimizers for weight in _weights_of(optimizer))
        weights = (*(self.parameters if is_lent else own), *stepped)
        self._identities, self._is_stale = set(map(id, weights)), is_lent
        self.parameters = [weight for weight in dict.fromkeys(weights) if not nn.parameter.is_lazy(weight)]
        states = [_state_of(weight, optimizers) for weight in self.parameters]
        gradients = [weight.grad for weight in self.parameters if weight.grad is not None]
        buffers = [item for item in self.model.buffers() if not nn.parameter.is_lazy(item) and owns_storage(item)]
        for tensors in ([*gradients, *(tensor for state in states for tensor in state)], [*self.parameters, *buffers]):
            keep_other_views(runtime, tensors)
            runtime.adopt(tensors)
        self._sizes = [value.nbytes for value in runtime.weights]
        self.states = [list(dict.fromkeys(map(runtime.storages.value_of, state))) for state in states]
        for value in (value for state in self.states for value in state):
            runtime.storages.settle(value, runtime.ledger.streamed)  # The next pass needs the weights sooner.

    def refresh(self) -> None:
        """Take in new state, and follow tensors that were replaced, as by ``to`` and ``load_state_dict``."""
        if self._is_stale or not all(
            value.live for values in (self._runtime.weights, *self.states) for value in values
        ):
            self.adopt()

    def objects(self) -> Iterator[object]:
        """All that holds a tensor of the model or of an optimizer."""
        yield from reachable(self.model)
        for optimizer in self.optimizers:
            yield from (vars(optimizer), optimizer.state, *optimizer.state.values(), *optimizer.param_groups)

    def gradient(self, index: int) -> Value | None:
        gradient = self.parameters[index].grad
        return self._runtime.storages.value_of(gradient) if gradient is not None and is_plain(gradient) else None

    def update_bytes(self) -> int:
        """The update's part of the minimum budget. The script may still make an optimizer, clip, or sum gradients."""
        self.find_optimizers()
        needs = (update_bytes(optimizer, may_try_any=True) for optimizer in self.optimizers)
        return max(elementwise_bytes(self.parameters), *needs, 0)

    def hook(self, trained: list[int], anew: bool = False) -> None:
        """Tell the executor when these parameters' gradients are ready, in a backward that a script runs."""
        weights = [self.parameters[index] for index in trained]
        if anew or self._hooked != list(map(id, weights)):
            self.unhook()
            self._hooked = list(map(id, weights))
            for number, weight in enumerate(weights):
                if weight.is_leaf:
                    self._hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(self._ready, number)))

    def unhook(self) -> None:
        self._hooks.close()
        self._hooked = []

    def _ready(self, number: int, weight: Tensor) -> None:
        interceptor = self._runtime.interceptor
        if weight.grad is not None and not interceptor.executor.skips(GRADIENT_READY):
            with interceptor.paused():
                interceptor.executor.on_gradient_ready(number, weight.grad)


def _subclasses(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [kind, *(below for child in children for below in _subclasses(child))]


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _state_of(weight: Tensor, optimizers: list[Optimizer]) -> list[Tensor]:
    states = (optimizer.state.get(weight) for optimizer in optimizers)
    tensors = tensors_in([list(state.values()) for state in states if isinstance(state, dict)])
    parts = (part for tensor in tensors for part in inner_tensors(tensor))
    return [part for part in parts if is_plain(part) and part.nbytes >= SMALLEST_MOVED]
