"""What a pass holds when gradients go to other processes as they arrive, in buckets."""

from collections.abc import Mapping
from dataclasses import replace

from ..residency.trace import Kind, Storage, Trace
from ..spec.budget import MIB
from .step import gradient_ready_positions


def lane_bytes(trained_bytes: int, processes: int, for_gpu: bool) -> int:
    """One process's part of a bucket.

    A bucket is a 64th of the weights, which is enough to overlap with a layer's backward. A small model's is more,
    since a collective has a fixed cost, and a large model's less, since buckets never leave the device.
    """
    bucket = max(trained_bytes // 64, min(trained_bytes // 16, MIB), 1024)
    return min(bucket, 64 * MIB if for_gpu else 4 * MIB) // processes + 1


def all_reduce_bytes(trained_bytes: int, for_gpu: bool) -> int:
    """A bucket of an unsharded job. A collective has a fixed cost, and buckets never leave the device."""
    return min(max(trained_bytes // 16, 1024), 32 * MIB if for_gpu else 4 * MIB)


def with_buckets(trace: Trace, bucket_bytes: int) -> Trace:
    return replace(trace, storages=[*trace.storages, Storage(bucket_bytes, Kind.GRADIENT, "buckets", pinned=True)])


def as_sharded(trace: Trace, homes: Mapping[int, int | None], bucket_bytes: int, holds_passes: bool) -> Trace:
    """Plan the result with ``StepShape.reduces``. Positions and storages keep their numbers.

    ``homes`` maps each divided parameter to the one that is this process's share of it: itself, a view, or None. With
    ``holds_passes``, whole gradients add up over several passes before they are sent.
    """
    storages, operators = (
        with_buckets(trace, bucket_bytes).storages,
        [replace(operator) for operator in trace.operators],
    )
    parameters = [
        parameter if homes.get(index, index) == index else replace(parameter, nbytes=0, states=())
        for index, parameter in enumerate(trace.parameters)
    ]
    for index, positions in gradient_ready_positions(trace).items():
        if index not in homes:
            continue
        for position in positions:
            operators[position].parameter = homes[index]
        if holds_passes:
            weight = trace.storages[trace.parameters[index].storage]
            storages.append(Storage(trace.parameters[index].nbytes, Kind.GRADIENT, weight.name, weight.units, index))
        elif len(positions) > 1:  # Its parts add up in the first, which is sent when the pass ends.
            for first in operators[positions[0]].reads:
                if (death := trace.deaths.get(first)) is not None and first in operators[death].frees:
                    operators[death].frees = tuple(other for other in operators[death].frees if other != first)
                    operators[-1].frees += (first,)
    return replace(trace, storages=storages, operators=operators, parameters=parameters)
