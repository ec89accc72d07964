"""Time limits, requeues and pre-emption on a real Slurm of one node.

The cluster is the test's own, in a network namespace that has only loopback. It needs root, and Debian's slurmctld,
slurmd, slurm-client and munge. Slurm looks at time limits twice a minute, so these tests mostly wait.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from safetensors.numpy import load_file

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("slurmctld"), reason="needs root and Slurm"),
]
CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
SlurmctldLogFile={logs}/slurmctld.log
SlurmdLogFile={logs}/slurmd.log
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
KillWait=10
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeAddr=127.0.0.1 CPUs=1
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=20
PartitionName=high Nodes=ALL PriorityTier=2
"""
# Each step waits while the file `slow` exists, so that a job lasts as long as the test wants.
MODEL = """\
import os, time, own_code

def model():
    built = own_code.model()
    built.register_forward_pre_hook(lambda *_: time.sleep(0.5 * os.path.exists("slow")))
    return built
"""
JOB = """\
model: {_target_: paced.model}
data: {_target_: own_code.data}
strategy: none
steps: 300
threads: 1
device: cpu
"""
# Slurm resolves no IPv4 address on a machine whose only one is 127.0.0.1.
NAMESPACE = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost && echo && read _"
DOCS = Path(__file__).parents[2] / "docs" / "clusters.md"


class Slurm:
    def __init__(self, root, holder):
        self.environment = os.environ | {"SLURM_CONF": f"{root}/slurm.conf"}
        self.inside = ["nsenter", f"--target={holder}", "--net", "--uts"]

    def __call__(self, *command, check=True):
        ran = subprocess.run([*self.inside, *command], env=self.environment, capture_output=True, text=True)
        assert not check or ran.returncode == 0, ran.stderr
        return ran.stdout.strip()

    @contextlib.contextmanager
    def running(self, *command, **how):
        with subprocess.Popen([*self.inside, *command], env=self.environment, **how) as process:
            try:
                yield process
            finally:
                process.terminate()

    def bring_time_limit_near(self, job):
        """Between one and two minutes are left then, so that the warning is due however long the job took to start."""
        minutes = int(self("squeue", "--noheader", f"--jobs={job}", "--format=%M").partition(":")[0])
        self("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes + 2}")

    def release_when_requeued(self, job):
        """Slurm holds a requeued job back for two minutes. Its second turn gets time enough on any machine."""
        wait_for(lambda: re.search(r"JobState=PENDING.*Restarts=1", self("scontrol", "show", "job", job), re.S))
        Path("slow").unlink()
        self("scontrol", "update", f"JobId={job}", "StartTime=now", "TimeLimit=30")


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(1)


@pytest.fixture
def slurm(launch):
    Path("paced.py").write_text(MODEL)
    Path("job.yaml").write_text(JOB)
    Path("slow").touch()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with contextlib.ExitStack() as stack:
        root = stack.enter_context(tempfile.TemporaryDirectory())  # short, since it holds sockets
        Path(root, "slurm.conf").write_text(CONFIG.format(root=root, logs=os.getcwd()))
        Path(root, "spool").mkdir()
        hold = ["unshare", "--net", "--uts", "sh", "-c", NAMESPACE]
        holder = stack.enter_context(subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline()
        cluster = Slurm(root, holder.pid)
        cluster("mungekey", "--create", f"--keyfile={root}/munge.key")
        files = [f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        stack.enter_context(
            cluster.running("munged", "-F", "--force", f"--socket={root}/munge.socket", *files, **quiet)
        )
        wait_for(Path(root, "munge.socket").exists, 30)
        for daemon in ("slurmctld", "slurmd"):
            stack.enter_context(cluster.running(daemon, "-D", **quiet))
        wait_for(lambda: "idle" in cluster("sinfo", "--noheader", check=False), 60)
        yield cluster
        cluster("scancel", "--user=root")
        wait_for(lambda: not cluster("squeue", "--noheader"), 60)


def steps_done(folder):
    path = Path(folder, "metrics.jsonl")
    return path.read_text().count("\n") if path.exists() else 0


def assert_whole(launch, folder):
    """It was resumed in mid-run, and came to the weights of a run that was left alone."""
    assert json.loads(Path(folder, "result.json").read_text())["status"] == "ok"
    assert re.search(r"Resuming after step [12]?\d?\d,", Path(folder, "launch.log").read_text())
    assert launch("job.yaml", "hydra.run.dir=whole").code == 0
    ours, theirs = (load_file(f"{each}/weights/model.safetensors") for each in (folder, "whole"))
    assert steps_done(folder) == 300 and all((ours[name] == theirs[name]).all() for name in theirs)


def test_the_documented_script_continues_after_its_time_limit(slurm, launch):
    Path("train.sbatch").write_text(re.search(r"```bash\n(.*?)```", DOCS.read_text(), re.S)[1])
    job = slurm("sbatch", "--parsable", "--gpus-per-node=0", "--cpus-per-task=1", "train.sbatch")
    wait_for(lambda: steps_done(f"runs/{job}") > 2)
    slurm.bring_time_limit_near(job)
    slurm.release_when_requeued(job)
    wait_for(lambda: not slurm("squeue", "--noheader"))
    assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", job)
    assert_whole(launch, f"runs/{job}")


@pytest.mark.parametrize("cause", ["time limit", "pre-emption"])
def test_a_job_of_a_sweep_is_requeued_and_continues(slurm, launch, cause):
    pytest.importorskip("submitit")
    keys = ["-m", "job.yaml", "fail_fast=true", "hydra/launcher=submitit_slurm", "hydra.sweep.dir=sweep"]
    with slurm.running("launch", *keys, "hydra.launcher.timeout_min=10") as launcher:
        wait_for(lambda: steps_done("sweep/0") > 2)
        job = slurm("squeue", "--noheader", "--format=%i")
        if cause == "pre-emption":
            slurm("sbatch", "--partition=high", "--wrap=true")
        else:
            slurm.bring_time_limit_near(job)
        slurm.release_when_requeued(job)
        assert launcher.wait(300) == 0
    assert_whole(launch, "sweep/0")
    log = next(Path("sweep/.submitit").glob("*/*.out")).read_text()
    assert ("this job is timed-out" if cause == "time limit" else "Bypassing signal SIGTERM") in log
