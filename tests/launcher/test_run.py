"""``launch run``: a script keeps what is its own, and its model gets a budget."""

import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tightfit.engine.spec.budget import MIB

TRAINS = """
import ctypes, hashlib, os, sys, torch

def train(rank=None):
    if rank is not None:
        torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    elif "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
    if torch.distributed.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    way = {"num_workers": 1, "multiprocessing_context": sys.argv[1]} if sys.argv[1] in ("fork", "spawn") else {}
    for x in torch.utils.data.DataLoader(torch.randn(6 * 512, 256), 512, **way):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    print(hashlib.sha256(b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())).hexdigest())

if __name__ == "__main__":
    libc = ctypes.CDLL(None)
    libc.strdup.restype = ctypes.c_void_p
    libc["__cxa_atexit"](libc.creat, ctypes.c_void_p(libc.strdup(b"closed")), None)  # as HDF5 closes its files
    torch.multiprocessing.spawn(train, nprocs=2) if sys.argv[1] == "ranks" else train()
"""
LAUNCH = (sys.executable, "-m", "tightfit.launcher", "run", "hydra.run.dir=run")
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")


def result():
    return json.loads(Path("run/result.json").read_text())


@pytest.fixture
def run(launch, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    Path("trains.py").write_text(TRAINS)
    return lambda *words: launch("run", "hydra.run.dir=run", *words)


@pytest.mark.parametrize("command", [["mine.py"], ["-m", "mine"], ["my-command"]])
def test_a_script_keeps_its_arguments_and_its_exit_code(run, command, monkeypatch, tmp_path):
    code = "import sys\nif __name__ == '__main__':\n    print(sys.argv[1:])\n    sys.exit(7)\n"
    Path("mine.py").write_text(code)
    Path("my-command").write_text(f"#!{sys.executable}\n{code}")
    Path("my-command").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    ran = run("--", *command, "-m", "--", "a=1,2", "two words")
    assert ran.code == 7 and ran.output.startswith("['-m', '--', 'a=1,2', 'two words']\n")
    assert (result()["status"], result()["exit_code"]) == ("failed", 7) and "no model was found" in ran.output


def test_a_script_has_its_own_streams_signals_and_sitecustomize(run, monkeypatch, tmp_path):
    Path("sitecustomize.py").write_text("WORD = 'mine'")
    Path("mine.py").write_text(
        "import signal, sitecustomize\nsignal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])\n"
        "print(input(), sitecustomize.WORD, flush=True)\n"
        "while True:\n    print(signal.sigwait([signal.SIGUSR1]).name, flush=True)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([*LAUNCH, "--", "mine.py"], **pipes) as launcher:
        launcher.stdin.write("typed\n")
        assert launcher.stdout.readline() == "typed mine\n"
        for _ in range(2):
            launcher.send_signal(signal.SIGUSR1)
            assert launcher.stdout.readline() == "SIGUSR1\n"
        launcher.terminate()
        assert launcher.stdout.read() == ""
    assert launcher.returncode == 128 + signal.SIGTERM and result()["status"] == "interrupted"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["trains.py", "--lr", "1"], "needs `--`"),
        (["--", "nowhere.py"], "neither a file nor a command"),
        (["steps=3", "--", "trains.py"], "ignores steps"),
        (["model=gpt2", "--", "trains.py"], "ignores model"),
        (["job.yaml", "--", "trains.py"], "ignores optimizer.lr"),
        (["nproc=2", "--", "trains.py"], "torchrun"),
        (["expect.loss=1", "--", "trains.py"], "ignores expect.loss"),
        (["strategy=gpipe", "--", "trains.py"], "gpipe"),
        (["strategy.step_on_host=true", "--", "trains.py"], "ignores strategy.step_on_host"),
        (["hydra.job.chdir=true", "--", "trains.py"], "its own folder"),
    ],
)
def test_what_does_not_apply_is_refused(run, words, cause):
    Path("job.yaml").write_text("budget: 1GiB\noptimizer: {lr: 0.1}")
    ran = run(*words)
    assert ran.code == 2 and cause in ran.output and ran.output.count("error:") == 1


def test_the_stored_config_repeats_the_run_and_a_gate_holds(run):
    assert run("strategy=dtr", "budget=50%", "--", "-c", "pass").code == 0
    stored = Path("run/.hydra/config.yaml").read_text()
    assert "model" not in yaml.safe_load(stored)
    Path("job.yaml").write_text(stored)
    assert run("job.yaml", "expect.peak=1MiB", "--", "-c", "pass").code == 4 and result()["strategy"] == "dtr"


def test_a_timeout_stops_the_script(run):
    assert run("timeout=0.1", "--", "-c", "import time; time.sleep(60)").code == 1 and "timeout" in result()["error"]


def test_a_sweep_is_resumed_with_its_script(launch):
    Path("mine.py").write_text("import sys\nprint('ran', sys.argv[1])\nopen('needed')")
    sweep = launch("run", "-m", "budget=1GiB,2GiB", "hydra.sweep.dir=sweep", "--", "mine.py", "resume=x")
    assert sweep.code == 1
    Path("needed").touch()
    again = launch("resume=sweep")
    assert again.code == 0 and again.output.count("ran resume=x") == 2
    assert [row["status"] for row in csv.DictReader(Path("sweep/summary.csv").read_text().splitlines())] == ["ok"] * 2


@pytest.mark.parametrize("words", [["--hub_token", "hidden"], ["wandb.api_key=hidden"], ["ftp://me:hidden@host"]])
def test_a_sweep_stores_no_secret_of_its_script(launch, words):
    sweep, script = ["run", "-m", "budget=1GiB,2GiB", "baseline=false"], ["--", "-c", "pass", *words]
    assert launch(*sweep, "hydra.sweep.dir=sweep", *script).code == 0
    assert not any(b"hidden" in file.read_bytes() for file in Path("sweep").rglob("*") if file.is_file())
    assert "Repeat the sweep's command" in launch("resume=sweep").output
    assert launch(*sweep, "resume=sweep", *script).code == 0


def test_a_command_that_cannot_start_is_named(run):
    Path("broken").write_text("#!/nowhere/python\n")
    Path("broken").chmod(0o755)
    ran = run("--", "./broken")
    assert ran.code == 2 and "./broken cannot be started" in ran.output and "Traceback" not in ran.output


@pytest.mark.slow
def test_training_on_another_thread_is_refused(run):
    code = "import threading, torch; threading.Thread(target=lambda: torch.nn.Linear(2, 2)(torch.ones(2))).start()"
    ran = run("--", "-c", code)
    assert ran.code == 3 and "another thread" in result()["error"] and "Traceback" not in ran.output


@pytest.mark.long
def test_a_script_may_change_its_folder_do_only_inference_and_exit_at_once(run):
    Path("other").mkdir()
    code = "import os; os.chdir('other'); import torch; torch.nn.Linear(2, 2)(torch.ones(2)); os._exit(0)"
    ran = run("budget=2GiB", "spill_dir=spill", "--", "-c", code)
    assert ran.code == 0 and "no training step" in ran.output and not os.listdir("other")


@pytest.mark.slow
def test_a_refusal_names_a_budget_that_the_script_then_keeps_to(run):
    refused = run("budget=1MiB", "--", "trains.py", "fork")
    least = result()["minimum_budget_bytes"] // MIB
    assert refused.code == 3 and f"Rerun with budget={least}MiB" in refused.output and "Traceback" not in refused.output
    command = [*LAUNCH, f"budget={least}MiB", "--", "trains.py", "fork"]
    Path("closed").unlink(missing_ok=True)
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert Path("closed").exists()
    assert done.stderr.endswith(f"against budget={least}MiB; 4 of 6 steps followed a plan\n")
    assert result()["peak_bytes"] <= least * MIB and result()["step_seconds"] and Path("run/plan.json").exists()


@pytest.mark.long
def test_a_spawned_loader_gives_the_plain_result(run):
    plain = subprocess.run([sys.executable, "trains.py", "spawn"], capture_output=True, text=True, check=True)
    assert run("budget=50%", "--", "trains.py", "spawn").output.startswith(plain.stdout)
    assert result()["planned_steps"] == 4


@pytest.mark.long
@pytest.mark.parametrize(
    "command",
    [
        [*LAUNCH, "budget=70%", "--", *TORCHRUN, "trains.py", "-"],
        [sys.executable, *TORCHRUN, "--no-python", *LAUNCH, "budget=70%", "--", "trains.py", "-"],
        [*LAUNCH, "budget=70%", "--", "trains.py", "ranks"],
    ],
    ids=["outside torchrun", "inside torchrun", "multiprocessing"],
)
def test_each_rank_is_under_the_budget(run, command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("4 of 6 steps followed a plan") == 1 and result()["hardware"]["processes"] == 2
