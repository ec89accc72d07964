import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist
from sharded_jobs import note_listening_addresses
from toy_jobs import after_steps, run_apart, toy

from tightfit.engine.distributed.rendezvous import agree_on_attempt
from tightfit.engine.distributed.tagged_json import from_json, to_json
from tightfit.engine.spec.errors import TightfitError

BRIEFLY = timedelta(seconds=0.1)


def attempt(store, size):
    with ThreadPoolExecutor(size) as pool:
        return set(pool.map(lambda rank: agree_on_attempt(store, rank, size, timedelta(seconds=60)), range(size)))


def test_each_restart_agrees_on_a_name_of_its_own():
    store = dist.HashStore()
    first, second, fewer = attempt(store, 3), attempt(store, 3), attempt(store, 2)
    assert len(first) == len(second) == len(fewer) == 1 and len(first | second | fewer) == 3


@pytest.mark.parametrize("rank", [0, 1])
def test_what_earlier_processes_left_is_not_taken_for_an_answer(rank):
    store = dist.HashStore()
    attempt(store, 2)
    with pytest.raises(TightfitError, match="Not all of the job's 2 processes"):
        agree_on_attempt(store, rank, 2, BRIEFLY)
    assert len(attempt(store, 2)) == 1


def test_plain_data_keeps_its_types_and_nothing_else_travels():
    value = {"a": [(1, 2.5), None], (3, "b"): {"tuple": float("inf")}}
    assert from_json(json.loads(json.dumps(to_json(value)))) == value
    with pytest.raises(TypeError, match="not plain data"):
        to_json([Path()])


def test_a_job_on_one_machine_listens_on_loopback_alone(tmp_path):
    note = partial(after_steps, 1, partial(note_listening_addresses, tmp_path))
    assert run_apart(toy(tmp_path / "run", steps=1), 2, note) == [0, 0]
    first, second = ((tmp_path / f"listening-{rank}").read_text().split() for rank in range(2))
    assert len(first) == len(second) + 1 and {*first, *second} == {"0100007F"}  # gloo in both, and the store
