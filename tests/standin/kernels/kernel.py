"""One operator's stand-in: it computes on the CPU, in the card's shadow, and takes modelled time on the stream."""

import functools
import os

import torch
from torch import Tensor

from .. import library
from .randomness import draw_seed, seeded
from .shadow import CPU, current_stream, empty_like, map_tensors, on_host, tensors_in, to_card
from .timing import MATRIX_PRODUCTS, kernel_seconds

# No dispatch mode, hook or autocast sees inside a real kernel. "Fake" is the key on which Tightfit hooks in.
_OBSERVERS = functools.reduce(
    torch._C.DispatchKeySet.add,
    map(torch._C._parse_dispatch_key, ("Python", "PythonTLSSnapshot", "AutocastCPU", "AutocastCUDA")),
    torch._C.DispatchKeySet(torch._C._parse_dispatch_key("Fake")),
)
# Operators that take CPU tensors beside CUDA ones. All others take only a CPU scalar.
_MIXES_DEVICES = ("index", "_index_put", "_foreach_addc", "_ctc", "copy_", "_scaled_dot", "_pack")
# A dry run computes only small tensors. These make a large one out of small ones, or check indices that mean nothing.
_DRY_ELEMENTS, _ALWAYS_DRY = 2**18, ("mm", "embedding", "nll_loss_backward")


class StaysOnHost:
    """A result that CUDA's kernel returns as a CPU tensor."""

    def __init__(self, tensor):
        self.tensor = tensor


class Kernel:
    """``compute`` takes the place of the CPU's kernel, and draws its own seed if it needs one."""

    def __init__(self, operator, compute=None):
        self._operator, self._compute = operator, compute
        self._dry_results = {}

    @functools.cached_property
    def _signature(self):
        return _Signature(self._operator)  # Most of the 1,500 kernels are never called.

    def __call__(self, *args, **kwargs):
        with (
            torch._C._ExcludeDispatchKeyGuard(_OBSERVERS),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            torch._C.DisableTorchFunction(),
        ):
            results = self._run(args, kwargs)
        return tuple(results) if len(results) > 1 else results[0] if results else None

    def _run(self, args, kwargs):
        signature = self._signature
        given = dict(zip(signature.arguments, args, strict=False)) | kwargs
        inputs = tensors_in(list(given.values()))
        self._check_devices(given, inputs)
        if signature.name in MATRIX_PRODUCTS:
            torch.cuda.current_blas_handle()  # This allocates cuBLAS's workspace.

        library.enqueue(current_stream(), 0.0)  # The accesses below belong to new work on the stream.
        shadows = {name: self._shadow(name, value) for name, value in given.items()}
        computed = self._computed(shadows, len(args), is_dry=self._is_dry(inputs))
        for name in signature.outs:
            self._adopt_new_shapes(given[name], shadows[name])

        computed = computed if len(signature.returned) > 1 else [computed] * len(signature.returned)
        results = [
            given[name] if name else self._placed(result)
            for name, result in zip(signature.returned, computed, strict=True)
        ]
        library.enqueue(current_stream(), kernel_seconds(signature.name, args, inputs + tensors_in(results)))
        return results

    def _check_devices(self, given, inputs):
        strays = [] if self._signature.name.startswith(_MIXES_DEVICES) else [t for t in inputs if t.dim()]
        # A fused optimizer's step counts are scalars, and still have to be on the card.
        if any(tensor.is_cpu for tensor in strays + tensors_in(given.get("state_steps"))):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {self._operator}")

    def _shadow(self, name, value):
        if isinstance(value, torch.device):
            return CPU
        label, writes = self._signature.label, name in self._signature.written
        return map_tensors(lambda tensor: on_host(tensor, label, writes), value)

    def _is_dry(self, inputs):
        if os.environ.get("STANDIN_DRY", "0") == "0":
            return False
        return self._signature.name in _ALWAYS_DRY or sum(tensor.numel() for tensor in inputs) > _DRY_ELEMENTS

    def _computed(self, shadows, positional, is_dry):
        is_random = self._compute is None and torch.Tag.nondeterministic_seeded in self._operator.tags
        seed = draw_seed(shadows.get("generator")) if is_random else None
        if "generator" in shadows:
            shadows["generator"] = None
        if is_dry:
            return self._shapes_only(shadows, positional)
        with seeded(seed):
            return _call(self._compute or self._operator._op, shadows, positional)

    def _shapes_only(self, shadows, positional):
        returned = self._signature.returned
        if all(returned) and not self._signature.outs:  # It works in place.
            return [None] * len(returned)
        key = _shapes_of(list(shadows.values()))
        if key not in self._dry_results:  # Meta kernels are written in Python, and slow.
            metas = {name: map_tensors(lambda t: empty_like(t, "meta"), value) for name, value in shadows.items()}
            self._dry_results[key] = _call(self._operator._op, metas, positional)
        return self._dry_results[key]

    def _adopt_new_shapes(self, outs, shadows):
        """The CPU's kernel has resized an ``out`` that was empty, and the card's tensor has to follow."""
        for out, shadow in zip(tensors_in(outs), tensors_in(shadows), strict=True):
            if out.shape != shadow.shape:
                on_host(out.resize_(shadow.shape), self._signature.label, writes=True).copy_(shadow)

    def _placed(self, result):
        if isinstance(result, StaysOnHost):
            return result.tensor
        return map_tensors(lambda tensor: to_card(tensor, self._signature.label), result)


class _Signature:
    def __init__(self, operator):
        schema = operator._schema
        aliased = [argument for argument in schema.arguments if argument.alias_info]
        self.name, self.label = schema.name.removeprefix("aten::"), str(operator).encode()
        self.arguments = [argument.name for argument in schema.arguments]
        self.written = {argument.name for argument in aliased if argument.alias_info.is_write}
        self.outs = [argument.name for argument in schema.arguments if argument.is_out]
        by_alias = {frozenset(argument.alias_info.before_set): argument.name for argument in aliased}
        # For each result, the argument that it is, or None for a new tensor.
        self.returned = [r.alias_info and by_alias.get(frozenset(r.alias_info.before_set)) for r in schema.returns]


def _call(function, arguments, positional):
    items = list(arguments.items())
    return function(*(value for _, value in items[:positional]), **dict(items[positional:]))


def _shapes_of(item):
    if isinstance(item, Tensor):
        return item.shape, item.stride(), item.dtype
    if isinstance(item, list | tuple):
        return tuple(map(_shapes_of, item))
    return float if isinstance(item, float) else item  # A rate that changes in each step changes no shape.
