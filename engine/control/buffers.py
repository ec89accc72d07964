"""Keep a model's running statistics from before a pass that may be cut short."""

from collections.abc import Callable, Iterable

from torch import Tensor, nn

_SMALL = 64 * 1024  # Running statistics are smaller; a larger buffer is mostly a constant table.


class SavedBuffers:
    """Use it with the runtime on."""

    def __init__(self, named_buffers: Callable[[], Iterable[tuple[str, Tensor]]]) -> None:
        self._named_buffers = named_buffers
        self._copies = {name: buffer.detach().clone() for name, buffer in named_buffers() if _is_small(buffer)}

    def restore(self) -> bool:
        """Says whether every buffer had a copy."""
        is_exact = True
        for name, buffer in self._named_buffers():
            if name in self._copies and self._copies[name].shape == buffer.shape:
                buffer.detach().copy_(self._copies[name])
            else:
                is_exact = False
        return is_exact


def _is_small(buffer: Tensor) -> bool:
    return not nn.parameter.is_lazy(buffer) and buffer.numel() * buffer.element_size() <= _SMALL
