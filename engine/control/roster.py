"""The tensors of a script that outlive a pass: weights, their gradients, and the state of its optimizers."""

import gc
import weakref
from collections import Counter
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from ..compat.ownership import count_views, owns_storage
from ..compat.tensors import address_of, inner_tensors, storage_of
from ..memory.process import mappings
from ..memory.tier import CAN_SWAP, swap
from ..profiling.reachable import reachable
from ..profiling.update_size import elementwise_bytes, update_bytes
from ..residency.graph import Value
from ..residency.trace import SMALLEST_MOVED
from ..runtime.builder import READ_BETWEEN_SHEDS, MappedReads, is_borrowed
from ..runtime.operators import is_plain, tensors_in
from ..runtime.runtime import Runtime


class Roster:
    """Use it with the runtime paused."""

    def __init__(self, runtime: Runtime, model: nn.Module) -> None:
        self._runtime, self.model = runtime, model
        self._optimizers: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()  # with how many weights have state
        self.parameters: list[Tensor] = []  # the model's, then those that only an optimizer has
        self.states: list[list[Value]] = []  # for each parameter, those that can leave
        self.sizes: list[int] = []  # of ``runtime.weights``
        self._identities: set[int] = set()
        self._is_stale = False

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self._optimizers)

    @property
    def trainable(self) -> list[bool]:
        return [weight.requires_grad for weight in self.parameters]

    def __contains__(self, weight: object) -> bool:
        return id(weight) in self._identities

    def claims(self, weight: Tensor) -> bool:
        """Whether it is on the roster, or will be after ``refresh``, since the model has got it meanwhile."""
        if weight in self:
            return True
        is_new = isinstance(weight, nn.Parameter) and any(weight is own for own in self.model.parameters())
        self._is_stale |= is_new
        return is_new

    def find_optimizers(self) -> None:
        """Those that have a weight of the model. One that was resumed has its state before it takes a step."""
        weights = set(map(id, self.model.parameters()))
        kinds = set(map(id, _subclasses(Optimizer)))
        for found in [item for item in gc.get_objects() if id(type(item)) in kinds]:
            # A trainer's wrapper only hands on the groups of the real one.
            if {"param_groups", "state"} <= vars(found).keys() and not weights.isdisjoint(map(id, _weights_of(found))):
                self._optimizers.setdefault(found, -1)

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
        """Have them all count, and able to leave, wherever they were made."""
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
            _keep_other_views(runtime, tensors)
            runtime.adopt(tensors)
        self.sizes = [value.nbytes for value in runtime.weights]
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
        """For the figure in a refusal. The script may still make an optimizer, clip, or add up gradients."""
        self.find_optimizers()
        needs = (update_bytes(optimizer, may_try_any=True) for optimizer in self.optimizers)
        return max(elementwise_bytes(self.parameters), *needs, 0)


def _keep_other_views(runtime: Runtime, tensors: list[Tensor]) -> None:
    """The runtime moves a tensor off borrowed memory, and the script's other views, as in a state_dict, would stay.

    So the pages of a file are replaced under all the views at once. Any other memory may be an array's, and stays.
    """
    parts = {id(part): part for tensor in tensors for part in inner_tensors(tensor) if is_plain(part)}
    counts = Counter(map(storage_of, parts.values()))
    viewed = {storage for storage, count in counts.items() if not storage.resizable() and count_views(storage) > count}
    if not viewed:
        return
    storages, reads = runtime.storages, MappedReads()
    files = [range(start, end) for start, end, _, path in mappings() if path.startswith("/")]
    for part in parts.values():
        if (storage := storage_of(part)) not in viewed or not is_borrowed(value := storages.value_of(part)):
            continue
        if part.is_cpu and CAN_SWAP and any(address_of(storage) in file for file in files):
            runtime.ledger.make_room(0, value.nbytes + min(value.nbytes, READ_BETWEEN_SHEDS))
            swap(storage, pages := reads.clone(storage))
            weakref.finalize(storage, UntypedStorage.nbytes, pages)  # An array over them must not outlive its mapping.
            storages.settle(value, runtime.ledger.persistent)
        else:
            storages.pin(value)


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
