"""How a job's processes find each other: the store, and a corner of it that no earlier attempt has used."""

import os
import socket
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from ..spec.errors import TightfitError

LOOPBACK, _LOOPBACK_INDEX = "127.0.0.1", 1
_JOIN_TIMEOUT = timedelta(minutes=30)
_POLL_SECONDS = 0.02


def open_store(rank: int, size: int) -> dist.Store:
    """A job on one machine listens on loopback alone: nothing in the store, gloo or NCCL asks who is calling."""
    is_local = _is_on_one_machine(size)
    if is_local:
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = socket.if_indextoname(_LOOPBACK_INDEX)
    if not is_local or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=_JOIN_TIMEOUT))
    else:
        port = int(os.environ["MASTER_PORT"])
        # Left to itself, the store binds every interface, whatever host it is given.
        listener = socket.create_server((LOOPBACK, port), backlog=size).detach() if rank == 0 else None
        store = dist.TCPStore(LOOPBACK, port, size, rank == 0, _JOIN_TIMEOUT, master_listen_fd=listener)
    return dist.PrefixStore(f"tightfit/{agree_on_attempt(dist.PrefixStore('tightfit', store), rank, size)}", store)


def _is_on_one_machine(size: int) -> bool:
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"]) == size
    return os.environ.get("MASTER_ADDR") in (LOOPBACK, "localhost")


def agree_on_attempt(store: dist.Store, rank: int, size: int, timeout: timedelta = _JOIN_TIMEOUT) -> str:
    """A name that these processes share, and no earlier ones did.

    torchrun keeps its store across restarts, with the addresses of processes that are gone, and its agents each count
    their own restarts. So every process shows a fresh token. The first process answers each token with its own, and
    says go once all have confirmed that. What earlier processes left in the store matches no living token.
    """
    token, deadline = uuid.uuid4().hex, time.monotonic() + timeout.total_seconds()
    store.set(f"token/{rank}", token)
    while time.monotonic() < deadline:
        if attempt := _lead(store, size, token) if rank == 0 else _follow(store, rank, token):
            return attempt
        time.sleep(_POLL_SECONDS)
    raise TightfitError(
        f"Not all of the job's {size} processes had started after {timeout}. Check that every machine runs the same "
        "command and can reach MASTER_ADDR."
    )


def _lead(store: dist.Store, size: int, attempt: str) -> str | None:
    missing = [rank for rank in range(1, size) if not store.check([f"{attempt}/confirmed/{rank}"])]
    for rank in missing:
        if token := _get(store, f"token/{rank}"):
            store.set(f"answer/{token}", attempt)
    if missing:
        return None
    store.set(f"{attempt}/go", "")
    return attempt


def _follow(store: dist.Store, rank: int, token: str) -> str | None:
    if attempt := _get(store, f"answer/{token}"):
        store.set(f"{attempt}/confirmed/{rank}", "")
    return attempt if attempt and store.check([f"{attempt}/go"]) else None


def _get(store: dist.Store, key: str) -> str | None:
    return store.get(key).decode() if store.check([key]) else None
