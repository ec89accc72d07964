"""Job files and config folders are read as people save them."""

from pathlib import Path

import pytest

JOB = "# Résumé\nstrategy: offload\nslices: 3\nbudget: 50%\noptimizer:\n  lr: 1e-4\n"
BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 18))
SAVED = {
    "plain": JOB.encode(),
    "byte order mark": JOB.encode("utf-8-sig"),
    "utf-16": JOB.encode("utf-16"),
    "utf-16 without a mark": JOB.encode("utf-16-be"),
    "windows-1252": JOB.encode("cp1252"),
    "crlf": JOB.replace("\n", "\r\n").encode(),
    "document markers": f"---\n{JOB}---\n".encode(),
    "pasted spaces": JOB.replace(" ", "\u00a0").encode(),
    "trailing tabs": JOB.replace("\n", "\t\n").encode(),
    "letter case": JOB.replace("strategy: offload", "Strategy: Offload").encode(),
    "curly quotes": JOB.replace("offload", "\u201coffload\u201d").encode(),
    "spaced share": JOB.replace("50%", "50 %").encode(),
    "quoted numbers": JOB.replace("3", "'3'").replace("1e-4", '"1e-4"').encode(),
    "dotted keys": JOB.replace(":\n  lr", ".lr").replace("strategy:", "strategy.name:").encode(),
    "defaults list": JOB.replace("strategy: offload", "defaults: [override /strategy: offload, _self_]").encode(),
}


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


@pytest.mark.parametrize("form", SAVED)
def test_a_job_file_is_read_as_saved(configs, form):
    [job] = configs(write("mes tâches/my job.yaml", SAVED[form]))
    assert (job["strategy"]["name"], job["slices"], job["budget"], job["optimizer"]["lr"]) == (
        "offload",
        3,
        "50%",
        1e-4,
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("steps: 2\nsteps: 3\n", "line 2: steps is already set on line 1"),
        ("optimizer: {lr: 1}\noptimizer.lr: 2\n", "line 2: optimizer.lr is already set"),
        ("optimizer:\n\tlr: 0.1\n", "line 2: a tab"),
        ("seed: 1\nstratgy: dtr\n", "line 2: stratgy is not a key. Did you mean strategy?"),
        ("seed: 1\nbudget: 1,5GB\n", "line 2: budget=1,5GB has a comma"),
        ("steps: 10.000\n", "10 or 10000"),
        ("steps: 1:30\n", "whole number"),
        ("budget: [50%, 25%]\n", "launch -m budget=50%,25%"),
        ("strategy=dtr\n", "colon"),
        ("seed: 1\nstrategy:\n", "line 2: strategy has no value"),
        ("seed: 1\n---\nseed: 2\n", "second document"),
        ("seed: !!python/object/apply:int []\n", "tag"),
        ("", "sets no keys"),
        (f"```yaml\n{JOB}```\n", "line 1: this is the fence"),
        ("seed: 1\n\x1a", "line 2: the control character U+001A"),
        pytest.param("a: " + "[" * 5000, "deeper than 20", id="deep"),
        pytest.param("a: &a [*a]\n", "limit", id="cycle"),
        pytest.param(BOMB, "aliases", id="alias bomb"),
        pytest.param("a: '" + "${b}" * 2001 + "'\n", "interpolations", id="interpolation bomb"),
        pytest.param("#" * 300_000, "256 KiB", id="large"),
        pytest.param(b"PK\x03\x04\x14\0\0", "not plain text", id="binary"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(refusal, text, words):
    message = refusal(write("job.yaml", text))
    assert words in message and "job.yaml" in message


def test_a_leading_zero_is_not_octal(configs):
    assert configs(write("job.yaml", "steps: 010\n"))[0]["steps"] == 10


def test_the_command_line_wins_and_drops_the_keys_of_the_option_it_replaces(configs, refusal):
    write("job.yaml", JOB + "  eps: 1e-6\nstrategy.prefetch: 2\nsteps: 50\n")
    [job] = configs("job.yaml", "strategy=none", "optimizer=sgd", "epochs=2")
    assert (job["strategy"], job["slices"], job["steps"]) == ({"name": "none"}, None, None)
    assert job["optimizer"]["lr"] == 1e-4 and "eps" not in job["optimizer"]
    assert "optimizer.lr?" in refusal(write("job.yaml", "optimizer.lrr: 1\n"), "optimizer=sgd")


def test_a_target_replaces_the_default_option(configs):
    write("job.yaml", "model:\n  _target_: mine.build\n  depth: 3\n")
    assert configs("job.yaml", "model.depth=4")[0]["model"] == {"_target_": "mine.build", "depth": 4}
    assert configs("job.yaml", "model=small_gpt")[0]["model"] == configs()[0]["model"]


def test_the_printed_config_is_a_job_file_for_the_same_job(launch, configs):
    typed = ("model=gpt2", "strategy=gpipe", "strategy.balance=[4,2]", "timeout=2m", "expect.val_accuracy=88%")
    assert configs(write("again.yaml", launch(*typed, "--cfg", "job").output)) == configs(*typed)


def test_verify_runs_a_few_steps_of_a_long_job_and_skips_its_quality_gates(configs):
    [job] = configs("verify", write("job.yaml", "steps: 5000\nexpect: {loss: 0.1, peak: 1GiB}\n"))
    assert (job["steps"], job["expect"]["loss"], job["expect"]["peak"]) == (3, None, "1GiB")


def test_a_shipped_job_file_is_found_by_name(configs):
    assert configs("mnist.yaml")[0]["strategy"]["name"] == "gpipe"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_users_option_wins_over_a_built_in_one(configs, encoding):
    write("mé conf/model/GPT2.yml", "_target_: mine.build\r\nrate: 1e-4\r\n".encode(encoding))
    assert configs("--config-dir", "mé conf", "model=gpt2")[0]["model"] == {"_target_": "mine.build", "rate": 1e-4}


def test_a_models_settings_for_its_own_data_do_not_leak_into_other_data(configs):
    text = "# @package _global_\ndefaults: [override /data: synthetic]\nmodel: {_target_: a.b}\ndata: {size: 7}\n"
    write("conf/model/mine.yaml", text)
    write("conf/data/mine.yaml", "_target_: mine.data\n")
    jobs = configs("-cd", "conf", "-m", "model=mine", "data=synthetic,mine")
    assert jobs[0]["data"]["size"] == 7 and jobs[1]["data"] == {"_target_": "mine.data"}


def test_a_mistake_in_a_users_option_is_named(refusal):
    write("conf/model/empty.yaml", "width: 3\n")
    write("conf/model/twice.yaml", "_target_: a.b\n_target_: a.c\n")
    assert "no _target_" in refusal("-cd", "conf", "model=empty")
    assert "twice.yaml, line 2" in refusal("-cd", "conf", "model=twice")


def test_a_users_own_root_config_is_read_only_when_named(configs):
    write("conf/config.yaml", "steps: 7\n")
    assert configs("-cd", "conf")[0]["steps"] is None
    assert configs("-cd", "conf", "--config-name", "config")[0]["steps"] == 7


def test_another_optimizer_keeps_the_rate_that_a_file_gives_its_own(configs):
    Path("job.yaml").write_text("optimizer: {_target_: torch.optim.RMSprop, lr: 0.25, alpha: 0.5}\n")
    [config] = configs("job.yaml", "optimizer=sgd")
    assert config["optimizer"]["lr"] == 0.25 and "alpha" not in config["optimizer"]
    assert config["optimizer"]["_target_"].endswith("SGD")
