"""Two torchrun nodes, each in a network namespace of the test's own, joined by one cable. Needs root and iproute2."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from toy_jobs import assert_identical, metric, result_of, weights

pytestmark = pytest.mark.cluster

ADDRESSES = ("10.0.0.1", "10.0.0.2")
STEPS = 80
JOB = f"model.layers=1 model.width=128 batch_size=2 threads=1 device=cpu shard=true steps={STEPS} save_every=10".split()


@pytest.fixture
def machines():
    """The command that enters each. A namespace has no way out, and ends with the process that holds it."""
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holders = [
            stack.enter_context(subprocess.Popen(["unshare", "--net", "sh", "-c", "echo ready; cat"], **pipes))
            for _ in ADDRESSES
        ]
        if not all(holder.stdout.readline() for holder in holders):
            pytest.skip("this user may not make network namespaces")
        enter = [["nsenter", "--net", f"--target={holder.pid}"] for holder in holders]
        cable = f"ip link add cable type veth peer name cable netns {holders[1].pid}"
        subprocess.run([*enter[0], *cable.split()], check=True)
        for inside, address in zip(enter, ADDRESSES, strict=True):
            for command in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                subprocess.run([*inside, "ip", *command.split()], check=True)
        yield enter


def static(number):
    """The first agent keeps one store through all restarts, with whatever the dead processes left in it."""
    return [f"--node-rank={number}", f"--master-addr={ADDRESSES[0]}", "--master-port=29400"]


def c10d(number):
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29400", f"--rdzv-conf=is_host={number == 0}"]
    return [*meeting, "--rdzv-id=job", f"--local-addr={ADDRESSES[number]}"]


@contextlib.contextmanager
def node(machines, rendezvous, number, folder):
    command = [
        *machines[number],
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3", *rendezvous(number)),
        *("-m", "tightfit.launcher", *JOB, "resume=auto", f"hydra.run.dir={folder}"),
    ]
    # With the store shared, a c10d agent that survives never tells a new one where that store is.
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with subprocess.Popen(command, env=environment, cwd=folder.parent) as agent:
        try:
            yield agent
        finally:
            for pid in family_of(agent.pid) if agent.poll() is None else ():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def family_of(pid):
    family = [pid]
    for member in family:
        for children in Path(f"/proc/{member}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                family += map(int, children.read_text().split())
    return family


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole") / "run"
    command = [sys.executable, "-m", "tightfit.launcher", *JOB, "nproc=2", f"hydra.run.dir={folder}"]
    subprocess.run(command, cwd=folder.parent, check=True)
    return folder


@pytest.mark.parametrize("rendezvous", [static, c10d])
def test_a_job_continues_when_a_killed_node_comes_back(machines, whole, tmp_path, rendezvous):
    """The surviving agent has counted a restart by then, and the new one none."""
    folder = tmp_path / "run"
    with node(machines, rendezvous, 0, folder) as survivor:
        with node(machines, rendezvous, 1, folder):
            deadline = time.monotonic() + 600
            while not (folder / "checkpoints/step-00000020").exists():
                assert survivor.poll() is None and time.monotonic() < deadline
                time.sleep(0.02)
        times = metric(folder, "step_seconds")
        assert len(times) < STEPS
        with node(machines, rendezvous, 1, folder) as replacement:
            assert (survivor.wait(600), replacement.wait(60)) == (0, 0)
    assert result_of(folder)["hardware"]["processes"] == 2
    assert metric(folder, "step_seconds")[:20] == times[:20], "it started over"
    assert metric(folder, "loss") == metric(whole, "loss")
    assert_identical(weights(folder), weights(whole))
