"""Move tensors to and from spill files on other threads, in large requests of which several are in flight.

Direct I/O takes whole blocks of aligned host memory. Those of a request go straight to the file, and the rest of it
goes through a staging buffer. For a tensor on a GPU that is all of it, and the request's thread also queues the copy
between that buffer and the device.

Invariants: requests that touch the same block run in the order of their transfers, unless both only read. A transfer
keeps its tensor alive while a request may use it. Once a request has failed, no later one succeeds.
"""

import ctypes
import os
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from ..spec.budget import MIB
from .spill_file import BLOCK, Place
from .streams import Streams
from .tier import memory_at, untouched_memory

_THREADS = 4  # for each direction, each with a buffer of a staged request's size
# The bytes of all the buffers. On the CPU those that are used count against the budget.
_CPU_STAGING, _MOST_STAGING, _LEAST_STAGING = 16 * MIB, 64 * MIB, 2 * MIB
# A request that is not staged fills no buffer, and each one that is spared is a thread less to wake beside the kernels.
_DIRECT_REQUEST = 16 * MIB


def staging_bytes(host_budget: int) -> int:
    """The part of it that is kept for the way to the disk. It is a power of two, since PyTorch pins no other size."""
    return min(1 << (host_budget // 4).bit_length() - 1, _MOST_STAGING) if host_budget >= 4 * _LEAST_STAGING else 0


class Staging(NamedTuple):
    """The way from a GPU to the disk. With no bytes to pin, small buffers of ordinary RAM serve."""

    streams: Streams
    nbytes: int


class _Buffer(NamedTuple):
    tensor: Tensor
    address: int


@dataclass
class _Request:
    place: Place
    span: range  # of the place's bytes
    is_write: bool
    tensor: Tensor | None  # only to keep it alive, and for a GPU's copy
    start: int  # in the tensor
    address: int  # of that byte, if it is on the host
    ready: object  # on a GPU, the event after which the device's memory may be used
    handed_over: "Future[object]"  # when the tensor needs the thread no more; on a GPU, with its copy's event


class Transfer:
    def __init__(self, streams: Streams | None, requests: list[_Request]) -> None:
        self._streams, self._requests = streams, requests

    def finish(self) -> None:
        """Order the compute that follows after its use of the tensor, or raise what it has failed with."""
        for request in self._requests:
            request.handed_over.exception()  # It waits: no request may still use the tensor when an error is raised.
        for request in self._requests:
            if (event := request.handed_over.result()) is not None and self._streams:
                self._streams.wait("compute", event)
            request.tensor = None


class _Claim(NamedTuple):
    """The blocks that a transfer uses until its requests are done."""

    file: object
    first: int
    last: int
    is_write: bool
    requests: "list[Future[None]]"


class Transfers:
    def __init__(self, staging: Staging | None = None) -> None:
        self._staging, self._streams = staging, staging and staging.streams
        self._request_bytes = ((staging.nbytes or _LEAST_STAGING) if staging else _CPU_STAGING) // (2 * _THREADS)
        self._buffers: list[_Buffer] | None = None  # one for each thread
        self._claims: list[_Claim] = []
        self._failure: BaseException | None = None
        self._start_pools()
        _OPEN.add(self)

    def start(self, place: Place, span: range, tensor: Tensor, is_write: bool) -> Transfer:
        """Copy a range of a place's bytes to or from a tensor of bytes."""
        if self._buffers is None:
            self._buffers = self._make_buffers()
        offset = place.offset
        claim = _Claim(place.file, (offset + span.start) // BLOCK, (offset + span.stop - 1) // BLOCK, is_write, [])
        earlier = self._conflicts(claim)
        self._claims.append(claim)
        ready = self._streams.mark("compute") if self._streams and not tensor.is_cpu else None
        address, requests = tensor.data_ptr(), []
        lead = (offset + span.start) % BLOCK
        size = _DIRECT_REQUEST if tensor.is_cpu and address % BLOCK == lead else self._request_bytes
        inner = range(span.start - lead + size, span.stop, size)
        for first, stop in pairwise([span.start, *inner, span.stop]):
            start = first - span.start
            requests.append(
                _Request(place, range(first, stop), is_write, tensor, start, address + start, ready, Future())
            )
            try:
                claim.requests.append(self._pools[is_write].submit(self._serve, requests[-1], earlier))
            except RuntimeError:  # No thread starts once the main thread has returned.
                self._serve(requests[-1], earlier)
        return Transfer(self._streams, requests)

    def drain(self) -> None:
        """Any thread may fork, and so call this while another starts more transfers."""
        wait([request for claim in self._claims for request in claim.requests])

    def close(self) -> None:
        _OPEN.discard(self)
        for pool in self._pools:
            pool.shutdown()
        self._buffers, self._claims = None, []

    def _start_pools(self) -> None:
        """Reads have their own threads, so that none is held up by a write that waits for a GPU's kernels."""
        prepare = self._streams.bind_thread if self._streams else None
        self._pools = [ThreadPoolExecutor(_THREADS, f"tightfit-{name}", prepare) for name in ("reader", "writer")]

    def _make_buffers(self) -> list[_Buffer]:
        memory = self._staging.streams.pinned(self._staging.nbytes) if self._staging and self._staging.nbytes else None
        if memory is None:
            memory = untouched_memory(2 * _THREADS * self._request_bytes)
        return [_Buffer(part, part.data_ptr()) for part in memory.split(self._request_bytes)]

    def _conflicts(self, claim: _Claim) -> "list[Future[None]]":
        self._claims = [other for other in self._claims if not all(map(Future.done, reversed(other.requests)))]
        return [
            request
            for other in self._claims
            if other.file is claim.file and other.first <= claim.last and claim.first <= other.last
            if other.is_write or claim.is_write
            for request in other.requests
        ]

    # On a request's thread

    def _serve(self, request: _Request, earlier: "list[Future[None]]") -> None:
        try:
            if earlier:
                wait(earlier)
            if self._failure is None:
                self._move(request)
        except BaseException as error:
            self._failure = self._failure or error
        request.tensor = None
        if request.handed_over.done():
            return
        if self._failure is None:
            request.handed_over.set_result(None)
        else:
            request.handed_over.set_exception(self._failure)

    def _move(self, request: _Request) -> None:
        file, span, nbytes = request.place.file, request.span, len(request.span)
        move, offset = file.write if request.is_write else file.read, request.place.offset + span.start
        if len(direct := _direct_part(request, offset)) == nbytes:
            return move([memory_at(request.address, nbytes)], offset)
        assert self._buffers
        buffer, lead, tail = self._buffers.pop(), offset % BLOCK, (offset + nbytes) % BLOCK
        try:
            blocks, cut = memory_at(buffer.address, lead + nbytes - len(direct) + -tail % BLOCK), lead + direct.start
            body = memory_at(request.address + direct.start, len(direct))
            parts = [blocks[:cut], body, blocks[cut:]] if direct else [blocks]
            if request.is_write:  # Its first and last block may hold other bytes of the place, which must stay.
                if lead and span.start:
                    file.read([blocks[:BLOCK]], offset - lead)
                if tail and span.stop < request.place.nbytes:
                    file.read([blocks[-BLOCK:]], offset + nbytes - tail)
            else:
                file.read(parts, offset - lead)
            self._copy(request, buffer, lead, direct)
            if request.is_write:
                file.write(parts, offset - lead)
        finally:
            self._buffers.append(buffer)

    def _copy(self, request: _Request, buffer: _Buffer, lead: int, direct: range) -> None:
        """Between the tensor and the buffer. On the host it is not PyTorch's copy, which would start more threads."""
        nbytes = len(request.span)
        if request.ready is None:
            for staged, start, stop in ((lead, 0, direct.start), (lead + direct.start, direct.stop, nbytes)):
                ends = buffer.address + staged, request.address + start
                target, source = ends if request.is_write else reversed(ends)
                ctypes.memmove(target, source, stop - start)
        else:
            assert self._streams and request.tensor is not None
            event = self._queue_copy(self._streams, request, request.tensor, buffer.tensor[lead : lead + nbytes])
            request.handed_over.set_result(event)
            self._streams.wait_on_host(event)

    @staticmethod
    @torch.inference_mode()  # The tensor may have been made in that mode.
    def _queue_copy(streams: Streams, request: _Request, tensor: Tensor, host: Tensor) -> object:
        device = tensor[request.start : request.start + len(host)]
        if request.is_write:
            streams.wait("download", request.ready)
            streams.copy("download", host, device)
            return streams.mark("download")
        streams.wait("upload", request.ready)
        streams.copy("upload", device, host)
        return streams.mark("upload")


def _direct_part(request: _Request, offset: int) -> range:
    """Of the request's bytes, those that need no staging."""
    nbytes, first = len(request.span), -offset % BLOCK
    if request.ready is None and not request.place.file.is_direct:
        return range(nbytes)
    is_aligned = request.ready is None and not (request.address + first) % BLOCK and first < nbytes
    return range(first, nbytes - (nbytes - first) % BLOCK) if is_aligned else range(0)


def _before_fork() -> None:
    """A fork has none of the threads, so it must inherit no request that is under way."""
    for transfers in list(_OPEN):
        transfers.drain()


def _after_fork() -> None:
    for transfers in _OPEN:
        transfers._claims = []  # Their locks may have been held by a thread that is gone.
        transfers._start_pools()


_OPEN: WeakSet[Transfers] = WeakSet()
os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
