"""The tensors that outlive a pass: weights, their gradients, and the state of its optimizers."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer

from ..compat.dispatch import never_compiled
from ..compat.ownership import owns_storage
from ..compat.tensors import inner_tensors
from ..profiling.reachable import reachable
from ..profiling.update_size import elementwise_bytes, state_bytes, update_bytes, weights_of
from ..residency.graph import Value
from ..residency.trace import GRADIENT_READY, SMALLEST_MOVED
from ..runtime.operators import is_plain, tensors_in
from ..runtime.runtime import Runtime
from .borrowed import keep_other_views


class TensorRegistry:
    """Use it with the runtime paused."""

    def __init__(self, runtime: Runtime, given: nn.Module | None) -> None:
        self._runtime, self.given = runtime, given
        # In the order in which they came. One that the script has let go of must be freed.
        self._models = WeakKeyDictionary[nn.Module, None]({} if given is None else {given: None})
        self._seen = WeakSet[nn.Module]()
        self._adopted_models = 0
        self._optimizers: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()  # with how many weights have state
        self.parameters: list[Tensor] = []  # the model's, then those that only an optimizer has
        self.states: list[list[Value]] = []  # for each parameter, those that can leave
        self._sizes: list[int] = []  # of ``runtime.weights``
        self._identities: set[int] = set()
        self._is_stale = False
        self._hooks, self._hooked = ExitStack(), list[int]()

    @property
    def model(self) -> nn.Module:
        """The one that was given, together with those that were found."""
        models = list(self._models)
        if len(models) > 1:
            inner = {module for model in models for module in model.modules() if module is not model}
            models = [model for model in models if model not in inner]
        return models[0] if len(models) == 1 else nn.ModuleList(models)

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

    def is_new(self, module: nn.Module) -> bool:
        """Whether it has weights on the device, and was not seen before. The runtime need not be paused."""
        if module in self._seen or not isinstance(weight := next(module.parameters(), None), nn.Parameter):
            return False
        return weight.device == self._runtime.device.torch_device

    def add_model(self, model: nn.Module) -> None:
        """Its weights count and can leave at once. Plans name them from the next pass on."""
        runtime, known = self._runtime, {weight for other in self._models for weight in other.parameters()}
        self._seen.update(model.modules())
        if known.issuperset(model.parameters()):  # It only wraps or slices a known one.
            return
        self._models[model], self._is_stale, named = None, True, runtime.weights
        self._identities.update(map(id, model.parameters()))
        peak = runtime.ledger.peak_bytes  # A mapped checkpoint is counted whole for a moment, though it is not loaded.
        self._enter([weight for weight in model.parameters() if not nn.parameter.is_lazy(weight)])
        runtime.ledger.admit(0)
        runtime.weights, runtime.ledger.peak_bytes = named, max(peak, runtime.ledger.resident_bytes)

    def add(self, optimizer: Optimizer) -> None:
        self._optimizers.setdefault(optimizer, -1)

    def find_optimizers(self) -> None:
        """Register the optimizers that hold a weight of the model. A resumed one has state before its first step."""
        weights = set(map(id, self.model.parameters()))
        kinds = set(map(id, _subclasses(Optimizer)))
        for found in [item for item in gc.get_objects() if id(type(item)) in kinds]:
            # A trainer's wrapper only hands on the groups of the real one.
            if {"param_groups", "state"} <= vars(found).keys() and not weights.isdisjoint(map(id, weights_of(found))):
                self.add(found)

    def stepping_order(self) -> list[int]:
        """The indices of the trained parameters, in the order in which the optimizers go through them."""
        places = {weight: index for index, weight in enumerate(self.parameters) if weight.requires_grad}
        stepped = (weight for optimizer in self.optimizers for weight in weights_of(optimizer))
        return [places[weight] for weight in dict.fromkeys((*stepped, *places)) if weight in places]

    def note_step(self, optimizer: Optimizer) -> bool:
        """After a step. Says whether the optimizer is new, or has state for more weights than it had."""
        if self._optimizers.get(optimizer) == len(optimizer.state):
            return False
        self._optimizers[optimizer], self._is_stale = len(optimizer.state), True
        return True

    def adopt(self) -> None:
        """Enter all of these tensors in the ledger, so that they count and can be evicted, wherever they were made."""
        runtime, optimizers, model = self._runtime, self.optimizers, self.model
        own: list[Tensor] = list(model.parameters())
        self._adopted_models = len(self._models)
        # For the length of a ``functional_call``, the model holds the caller's tensors in place of its own.
        is_lent = bool(self.parameters) and not all(isinstance(item, nn.Parameter) or item in self for item in own)
        stepped = (weight for optimizer in optimizers for weight in weights_of(optimizer))
        weights = (*(self.parameters if is_lent else own), *stepped)
        self._identities, self._is_stale = set(map(id, weights)), is_lent
        self.parameters = [weight for weight in dict.fromkeys(weights) if not nn.parameter.is_lazy(weight)]
        states = [_state_of(weight, optimizers) for weight in self.parameters]
        gradients = [weight.grad for weight in self.parameters if weight.grad is not None]
        buffers = [item for item in model.buffers() if not nn.parameter.is_lazy(item) and owns_storage(item)]
        self._enter([*gradients, *(tensor for state in states for tensor in state)])
        self._enter([*self.parameters, *buffers])
        self._sizes = [value.nbytes for value in runtime.weights]
        self.states = [list(dict.fromkeys(map(runtime.storages.value_of, state))) for state in states]
        for value in (value for state in self.states for value in state):
            runtime.storages.settle(value, runtime.ledger.streamed)  # The next pass needs the weights sooner.

    def _enter(self, tensors: list[Tensor]) -> None:
        gradients = {id(weight.grad) for weight in self.parameters}  # Their weights hold them.
        self._runtime.interceptor.loans.find_held(tensor for tensor in tensors if id(tensor) not in gradients)
        keep_other_views(self._runtime, tensors)
        self._runtime.adopt(tensors)

    def refresh(self) -> None:
        """Take in new state, and follow tensors that were replaced, as by ``to`` and ``load_state_dict``."""
        are_live = all(value.live for values in (self._runtime.weights, *self.states) for value in values)
        if self._is_stale or len(self._models) != self._adopted_models or not are_live:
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

    def coming_states(self) -> dict[int, int] | None:
        """Before the first update: the bytes of state that it will give each parameter, by index.

        None where that is not known, or where an optimizer waits for a pass that is still to come, as a GAN's does.
        """
        sizes: dict[Tensor, int] = {}
        for optimizer in self.optimizers:
            if all(w.grad is None for w in weights_of(optimizer)) or (own := state_bytes(optimizer)) is None:
                return None
            sizes |= own
        return {index: sizes.get(w, 0) for index, w in enumerate(self.parameters) if w.grad is not None}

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

    @never_compiled
    def _ready(self, number: int, weight: Tensor) -> None:
        interceptor = self._runtime.interceptor
        if weight.grad is not None and not interceptor.executor.skips(GRADIENT_READY):
            with interceptor.paused():
                interceptor.executor.on_gradient_ready(number, weight.grad)


def _subclasses(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [kind, *(below for child in children for below in _subclasses(child))]


def _state_of(weight: Tensor, optimizers: list[Optimizer]) -> list[Tensor]:
    states = (optimizer.state.get(weight) for optimizer in optimizers)
    tensors = tensors_in([list(state.values()) for state in states if isinstance(state, dict)])
    parts = (part for tensor in tensors for part in inner_tensors(tensor))
    return [part for part in parts if is_plain(part) and part.nbytes >= SMALLEST_MOVED]
