"""Convolutions and their gradients as nodes. A tile is whole samples, or a slab of one sample.

A slab is a range of *planes*, the slices of the first spatial dimension, and it reads a halo of the planes around it.
A library picks its kernel by shape, so all of these equal the whole operator only to rounding.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import cycle
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...compat.dispatch import without_modes
from ...compat.row_operators import suggests_channels_last
from ..events import Event
from ..operators import describe
from ..workspace import unfolds_image, workspace_bound
from .calls import Call, inner_size, require
from .chains import Grid, Input, Need, Node, Total, as_rows, grain

aten = torch.ops.aten
_MOST_UNFOLDED = 2  # times the size of the image and the result


@dataclass(frozen=True)
class _Geometry:
    """The shapes and options of a convolution, transposed or not."""

    image: torch.Size
    weight: torch.Size
    result: torch.Size
    dtype: torch.dtype
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    is_transposed: bool
    groups: int

    @classmethod
    def of(cls, image: Tensor, weight: Tensor, result: Tensor, options: tuple[Any, ...]) -> "_Geometry":
        """``options`` are the operator's arguments from the stride to the groups."""
        *sizes, is_transposed, output_padding, groups = options
        require(image.dim() == weight.dim() > 2 and image.dtype == weight.dtype and image.is_floating_point())
        stride, padding, dilation = (tuple(each) * ((image.dim() - 2) // len(each)) for each in sizes)
        require(not is_transposed or all(extra < step for extra, step in zip(cycle(output_padding), stride)))
        return cls(
            image.shape, weight.shape, result.shape, image.dtype, stride, padding, dilation, is_transposed, groups
        )

    @property
    def reverse(self) -> "_Geometry":
        """The convolution that gives this one's input gradient."""
        return replace(self, image=self.result, result=self.image, is_transposed=not self.is_transposed)

    def grid(self, device: torch.device) -> Grid:
        plane = prod(self.result[3:])
        return Grid(self.result[2] * plane, plane * -(-grain(device) // plane))

    def planes(self, start: int, stop: int) -> tuple[range, range]:
        """Of a tile of the result: its own planes, and those of the image that it reads. Neither is empty."""
        depth, plane = self.result[2], prod(self.result[3:])
        if stop - start >= depth * plane:
            return range(depth), range(self.image[2])
        own = range(first := start // plane % depth, first + (stop - start) // plane)
        if self.is_transposed:
            low = -((self._span(0) - 1 - own.start - self.padding[0]) // self.stride[0])
            read = range(low, (own[-1] + self.padding[0]) // self.stride[0] + 1)
        else:
            read = self.covered(own)
        first = min(max(read.start, 0), self.image[2] - 1)
        return own, range(first, max(min(read.stop, self.image[2]), first + 1))

    def image_rows(self, start: int, stop: int) -> tuple[int, int]:
        """The rows of the image that a tile of the result reads."""
        sample, (_, read) = prod(self.result[2:]), self.planes(start, stop)
        depth, plane = self.image[2], prod(self.image[3:])
        return (start // sample * depth + read.start) * plane, ((stop - 1) // sample * depth + read.stop) * plane

    def covered(self, planes: range) -> range:
        """The planes under the kernel as it moves through these positions, the padding's included."""
        first = planes.start * self.stride[0] - self.padding[0]
        return range(first, first + (len(planes) - 1) * self.stride[0] + self._span(0))

    def options(self, padding: int = 0) -> tuple[Any, ...]:
        """For a tile, which has its own padding in the first spatial dimension."""
        extra = [0] * len(self.stride)
        for dim in range(1, len(extra)) if self.is_transposed else ():
            reached = (self.image[dim + 2] - 1) * self.stride[dim] - 2 * self.padding[dim] + self._span(dim)
            extra[dim] = self.result[dim + 2] - reached
        return self.stride, (padding, *self.padding[1:]), self.dilation, self.is_transposed, extra, self.groups

    def slab(self, rows: Tensor, planes: range) -> Tensor:
        """Rows of the image as an image."""
        return rows.t().unflatten(1, (-1, len(planes), *self.image[3:])).transpose(0, 1)

    def stand_ins(self, samples: int, planes: int) -> tuple[Any, ...]:
        """The arguments for a tile with so many planes of the image, on the meta device."""
        with without_modes():
            image = torch.empty(samples, self.image[1], planes, *self.image[3:], dtype=self.dtype, device="meta")
            return image, image.new_empty(self.weight), None, *self.options()

    def workspace(self, start: int, stop: int, on_gpu: bool) -> int:
        """The kernel's, and the padded image or the result before it is cropped."""
        (own, read), samples = self.planes(start, stop), max((stop - start) // prod(self.result[2:]), 1)
        planes = len(read) if self.is_transposed else len(self.covered(own))
        args = self.stand_ins(samples, planes)
        result = (stop - start) * self.result[1] * self.dtype.itemsize
        result = result * max(len(self.covered(read)), len(own)) // len(own) if self.is_transposed else result
        padded = result if self.is_transposed or samples > 1 else 0
        padded += 0 if self.is_transposed else args[0].numel() * self.dtype.itemsize
        return padded + workspace_bound(describe(aten.convolution.default), args, result, on_gpu)

    def _span(self, dim: int) -> int:
        return self.dilation[dim] * (self.weight[dim + 2] - 1) + 1


@lru_cache(256)
def _least_rows(shapes: _Geometry, is_cpu: bool) -> int:
    """For a thin slab, a CPU would pick a kernel that unfolds the image. That is slow, unless it has few channels."""

    def is_fast(planes: int) -> bool:
        image, weight, _, *options = shapes.stand_ins(1, max(planes, len(shapes.covered(range(1)))))
        return not unfolds_image(image, weight, tuple(options))

    depth = shapes.image[2]
    coarse, fine = (shapes.image, shapes.result) if shapes.is_transposed else (shapes.result, shapes.image)
    unfolded = prod(coarse) // coarse[1] * fine[1] * prod(shapes.weight[2:])
    would_slow = is_cpu and unfolded > _MOST_UNFOLDED * (prod(coarse) + prod(fine)) and is_fast(depth)
    thinnest = bisect_left(range(1, depth + 1), True, key=is_fast) + 1 if would_slow else 1
    return -(-thinnest * shapes.result[2] // depth) * prod(shapes.result[3:])


def _window(slab: Tensor, planes: range, wanted: range) -> Tensor:
    """Cropped or padded with zeros, from the planes that it has to those that are wanted."""
    both = range(max(planes.start, wanted.start), min(planes.stop, wanted.stop))
    if both == wanted:
        return slab.narrow(2, wanted.start - planes.start, len(wanted))
    window = slab.new_zeros(*slab.shape[:2], len(wanted), *slab.shape[3:])
    if both:
        window.narrow(2, both.start - wanted.start, len(both)).copy_(_window(slab, planes, both))
    return window


class _Convolved(Node):
    def __init__(self, call: Call, shapes: _Geometry, like: Tensor, image: Tensor, *weights: Tensor) -> None:
        """``weights`` are the weight and, if there is one, the bias."""
        rows, wholes = [call.rows(image, image.shape, 1)], list(map(call.whole, weights))
        height, grid = like.numel() // like.shape[1], shapes.grid(call.device)
        super().__init__(like, height, grid, rows, aten.convolution.default, wholes, inner_size(like, 1))
        self._shapes, self.least_rows = shapes, _least_rows(shapes, call.device.type == "cpu")

    def is_row_wise(self, source: Input) -> bool:
        return False

    def needs(self, start: int, stop: int) -> list[Need]:
        return [(self.operands[0], *self._shapes.image_rows(start, stop))]

    def compute(self, start: int, stop: int, operands: list[Tensor]) -> Tensor:
        shapes, (rows, weight, *bias) = self._shapes, operands
        own, read = shapes.planes(start, stop)
        image = shapes.slab(rows, read)
        if shapes.is_transposed:
            made = shapes.covered(read)
            crop = max(min(own.start - made.start, made.stop - own.stop), 0)
            tile = _window(
                self._compute(image, weight, None, *shapes.options(crop)), made[crop : len(made) - crop], own
            )
            tile = as_rows(tile).add_(*bias) if bias else as_rows(tile)
        else:
            image = _window(image, read, shapes.covered(own))
            tile = as_rows(self._compute(image, weight, bias[0] if bias else None, *shapes.options()))
        return tile.contiguous() if self.inner == 1 else tile

    def workspace(self, start: int, stop: int, on_gpu: bool) -> int:
        return self._shapes.workspace(start, stop, on_gpu)


class _WeightGradient(Total):
    def __init__(self, call: Call, shapes: _Geometry, like: Tensor, gradient: Tensor, image: Tensor) -> None:
        """Of a convolution that is not transposed."""
        rows = [call.rows(tensor, tensor.shape, 1) for tensor in (gradient, image)]
        height, grid = gradient.numel() // gradient.shape[1], shapes.grid(call.device)
        super().__init__(like, height, grid, rows, aten.convolution_backward.default)
        self._shapes, self.least_rows = shapes, _least_rows(shapes, call.device.type == "cpu")

    def needs(self, start: int, stop: int) -> list[Need]:
        return [(self.operands[0], start, stop), (self.operands[1], *self._shapes.image_rows(start, stop))]

    def add(self, total: Tensor, start: int, stop: int, operands: list[Tensor]) -> None:
        shapes = self._shapes
        own, read = shapes.planes(start, stop)
        gradient = shapes.reverse.slab(operands[0], own)
        image = _window(shapes.slab(operands[1], read), read, shapes.covered(own))
        unread = image.new_empty(shapes.weight)
        total.add_(self._compute(gradient, image, unread, None, *shapes.options(), (False, True, False))[1])

    def workspace(self, start: int, stop: int, on_gpu: bool) -> int:
        return self._shapes.workspace(start, stop, on_gpu) + 2 * self.like.nbytes


def convolution(call: Call) -> Node:
    image, weight, bias, *options = call.args
    require(call.may_round)
    shapes = _Geometry.of(image, weight, call.result, tuple(options))
    like = call.meta(shapes.result, shapes.dtype, _layout(image, weight))
    return _Convolved(call, shapes, like, image, weight, *(() if bias is None else (bias,)))


def convolution_gradients(call: Call) -> tuple[Node | None, ...]:
    gradient, image, weight, _, *options, wanted = call.args
    require(call.may_round and gradient.dtype == image.dtype)
    shapes, layout = _Geometry.of(image, weight, gradient, tuple(options)), _layout(image, weight)
    of_image = of_weight = of_bias = None
    if wanted[0]:
        of_image = _Convolved(call, shapes.reverse, call.meta(image.shape, image.dtype, layout), gradient, weight)
        of_image.event = _alone(call.event, 0)
    if wanted[1]:
        roles = (shapes.reverse, image, gradient) if shapes.is_transposed else (shapes, gradient, image)
        of_weight = _WeightGradient(call, roles[0], call.meta(weight.shape, weight.dtype, layout), *roles[1:])
        of_weight.event = _alone(call.event, 1)
    if wanted[2]:
        rows, like = [call.rows(gradient, gradient.shape, 1)], call.meta(gradient.shape[1:2], weight.dtype)
        height, grid = gradient.numel() // len(like), shapes.grid(call.device)
        of_bias = Total(like, height, grid, rows, lambda total, tile: total.add_(tile.sum(0, dtype=total.dtype)))
        of_bias.event = Event(describe(aten.sum.dim_IntList), (call.event.args[0], [0]), {}, [], like)
    return of_image, of_weight, of_bias


def _alone(event: Event, number: int) -> Event:
    return replace(event, args=(*event.args[:-1], [place == number for place in range(3)]))


def _layout(image: Tensor, weight: Tensor) -> torch.memory_format:
    if not (suggests_channels_last(image) or suggests_channels_last(weight)):
        return torch.contiguous_format
    return torch.channels_last if image.dim() == 4 else torch.channels_last_3d
