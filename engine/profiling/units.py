"""Find the blocks of an unedited model: the children of its repeated containers, and what lies between them."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclass(frozen=True, eq=False)
class Unit:
    """A block that holds weights. ``modules`` is empty for weights that a parent holds beside its children."""

    name: str
    modules: tuple[nn.Module, ...]
    weights: tuple[nn.Parameter, ...]
    buffers: tuple[Tensor, ...]


def find_units(model: nn.Module) -> list[Unit]:
    """The units in the order of their definition. A weight that several units share is listed in each."""
    return list(_split(model, "", _size(model), set()))


def find_regions(model: nn.Module) -> list[Unit]:
    """The units, each cut further into runs of layers that weigh no more than the model's largest layer."""
    block = max(_size(layer, recurse=False) for layer in model.modules())
    return [region for unit in find_units(model) for region in _regions(unit, block)]


def _regions(unit: Unit, block: int) -> Iterator[Unit]:
    runs: list[dict[str, nn.Module]] = []
    filled = block
    for name, layer in unit.modules[0].named_modules(prefix=unit.name) if unit.modules else ():
        if size := _size(layer, recurse=False):
            if filled + size > block:
                runs.append({})
                filled = 0
            runs[-1][name] = layer
            filled += size
    if len(runs) < 2:
        yield unit
        return
    for run in runs:
        weights = tuple(weight for layer in run.values() for weight in layer.parameters(recurse=False))
        yield Unit(next(iter(run)), tuple(run.values()), weights, ())


def _split(module: nn.Module, name: str, total: int, seen: set[nn.Module]) -> Iterator[Unit]:
    own = tuple(module.parameters(recurse=False))
    if own:
        yield Unit(name or type(module).__name__, (), own, tuple(module.buffers(recurse=False)))
    for child_name, child in module.named_children():
        if child in seen or not _has_weights(child):
            continue
        seen.add(child)
        path = f"{name}.{child_name}" if name else child_name
        if _is_divisible(child, isinstance(module, _CONTAINERS), total):
            yield from _split(child, path, total, seen)
        else:
            yield Unit(path, (child,), tuple(child.parameters()), tuple(child.buffers()))


def _is_divisible(module: nn.Module, in_container: bool, total: int) -> bool:
    if not _parts(module):
        return False
    if _size(module) * 2 > total or _repeats_blocks(module):
        return True
    if in_container:
        # A block is left whole, unless it is a large stage that wraps blocks of its own.
        return _size(module) * 4 > total and any(map(_repeats_blocks, module.modules()))
    return any(isinstance(inner, _CONTAINERS) and len(_parts(inner)) > 1 for inner in module.modules())


def _repeats_blocks(module: nn.Module) -> bool:
    parts = _parts(module) if isinstance(module, _CONTAINERS) else []
    return len(parts) > 1 and len({type(part) for part in parts}) == 1 and all(map(_parts, parts))


def _parts(module: nn.Module) -> list[nn.Module]:
    # A parametrization is how a layer stores its weight, not a layer of its own.
    return [child for name, child in module.named_children() if name != "parametrizations" and _has_weights(child)]


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _size(module: nn.Module, recurse: bool = True) -> int:
    return sum(weight.numel() for weight in module.parameters(recurse) if not nn.parameter.is_lazy(weight))
