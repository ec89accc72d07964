"""Seed, set aside, save and restore the global generators of torch, NumPy and Python."""

import base64
import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy.random
import torch


def derive_seed(*parts: object) -> int:
    """A seed that depends on every part, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


def seed_all(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)


@contextlib.contextmanager
def private_stream(seed: int) -> Iterator[None]:
    """Draw from a stream of its own on the host; whoever draws next finds the generators as they were."""
    states = torch.get_rng_state(), random.getstate(), numpy.random.get_state()
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        numpy.random.set_state(states[2])


@contextlib.contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """Undo whatever the block draws."""
    state = generator_state(device)
    try:
        yield
    finally:
        restore_generators(state, device)


def generator_state(device: torch.device) -> dict[str, Any]:
    """Every global generator, as values that JSON can hold."""
    legacy: Any = numpy.random.get_state()
    state = {
        "torch": _encode(torch.get_rng_state()),
        "python": random.getstate(),
        "numpy": [legacy[0], legacy[1].tolist(), *legacy[2:]],
    }
    if device.type == "cuda":
        state["cuda"] = _encode(torch.cuda.get_rng_state(device))
    return state


def restore_generators(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(_decode(state["torch"]))
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    numpy.random.set_state(tuple(state["numpy"]))
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(_decode(state["cuda"]), device)


def _encode(state: torch.Tensor) -> str:
    return base64.b64encode(state.numpy().tobytes()).decode()


def _decode(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8).clone()
