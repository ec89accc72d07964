"""The one way to patch torch, transformers or a user's module: for the length of a block, however that ends.

These are all the patches. None outlasts its job or its ``fit`` block.

| made in | on | while | in order to |
|---|---|---|---|
| runtime/pointer_guards | Tensor | the runtime watches | load a storage that is read with no operator |
| runtime/pointer_guards | serialization, UntypedStorage | the runtime watches | save or copy one storage at a time |
| runtime/grouped_updates | each optimizer's module | a script steps itself | update a few weights at a time |
| compat/dispatch_hooks | TorchDispatchMode | a ``ModeHook`` is bypassed | resume it when another mode is entered |
| compat/loading | serialization | torch 2.11 loads a file in a block | read into memory that can be freed |
| runtime/pointer_guards | CUDAGraph | the runtime watches | refuse it by name |
| compat/extensions | ctypes, DLPack | the runtime watches | know for how long an address is held |
| compat/extensions | extensions' loaders, torch.classes | the runtime watches | see a call that takes addresses |
| compat/redirects | an extension's functions | the runtime watches | see such a call, whoever holds the function |
| compat/higher_order | HigherOrderOperator | the runtime is on | let ``cond`` and ``flex_attention`` pass the hook |
| compat/compiler | Dynamo's wrapper, callbacks | the runtime is on | hide the runtime from the compiler |
| compat/inductor | a compiled graph | the runtime is on | see each of its kernels |
| compat/optimizers | optimizer | a step is sized | keep global hooks from seeing that step |
| api/events | Module, autograd, inference_mode, load | a ``fit`` block is open | hear of a script's passes and moves |
| api/events | torch.export | a ``fit`` block is open | refuse it by name |
| api/files | load, save_file, save_pretrained | a ``fit`` block is open | read and write a tensor at a time |
| models/nf4 | torchao's chunk size | a layer is quantized | need less memory for the same result |
| tasks/generation | a model's ``generation_config`` | it generates | use the job's settings |
| control/overrun | Tensor | a refused script runs by shapes | keep it from reading a fake value |
| pipeline/partial/counters | Module | a model is analysed for cuts | see which attributes a pass reads and writes |
| pipeline/partial/module_hooks | a unit's ``forward`` | a stage runs a pass | stop at a cut, or answer from the tape |
| pipeline/running/batch_norm | a norm's tracking flag | a stage runs a pass | update its statistics once per batch |

compat/composites registers kernels for a few operators while the runtime watches, to keep their tensors resident.
compat/dispatch_hooks registers a fallback for the dispatch key `Fake`. That stays, and is not called outside a job.
compat/compiler adds the runtime's folders to those that Dynamo skips, which stays too.
compat/extensions sets an environment variable of TVM FFI's while the runtime watches.
compat/pretrained also sets an environment variable of transformers' while a model is built, and filters one of
torch's log messages about torchao's import.
A pipeline's stage frees the weights of other stages for good, in a model that its own process has built.
"""

import ctypes
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_ACTIVE: dict[int, tuple[object, dict[str, Any], dict[str, Any]]] = {}  # each owner, its patches and its own


@contextmanager
def replaced(owner: object, attributes: dict[str, Any]) -> Iterator[None]:
    """One that the owner only inherited is inherited again afterwards."""
    own = {name: vars(owner).get(name) for name in attributes}
    for name, attribute in attributes.items():
        setattr(owner, name, attribute)
    _ACTIVE[id(own)] = owner, attributes, own
    try:
        yield
    finally:
        del _ACTIVE[id(own)]
        for name, attribute in own.items():
            if attribute is None:
                delattr(owner, name)
            else:
                setattr(owner, name, attribute)


@contextmanager
def lifted(is_chosen: Callable[[object], bool]) -> Iterator[None]:
    """Undo the patches that are in place on some owners, for a block."""
    with ExitStack() as stack:
        for owner, attributes, own in reversed(list(_ACTIVE.values())):
            for name, attribute in attributes.items() if is_chosen(owner) else ():
                if own[name] is not None and vars(owner).get(name) is attribute:
                    stack.callback(_exchange, owner, name, attribute)
                    _exchange(owner, name, own[name])
        yield


def _exchange(owner: object, name: str, function: Any) -> None:
    """One function for another. ``setattr`` would visit every subclass, which for Module takes half a millisecond."""
    if isinstance(owner, type):
        gc.get_referents(vars(owner))[0][name] = function
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    else:
        setattr(owner, name, function)


@contextmanager
def shadowed(instance: object, name: str, value: Any) -> Iterator[None]:
    """Give one object an attribute, past its ``__setattr__``, which a module or a TorchScript module overrides."""
    attributes = vars(instance)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(own)


@contextmanager
def variable_set(name: str, value: str) -> Iterator[None]:
    """Set an environment variable, and leave alone those that the block itself sets."""
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if before is None else {name: before})
