"""A ``_target_`` is found and called, and what it raises arrives as it is."""

import sys
from fractions import Fraction

import pytest

from tightfit.engine.spec.errors import ConfigError
from tightfit.launcher.jobs.targets import factory


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield (tmp_path / "my_code.py").write_text
    sys.modules.pop("my_code", None)


@pytest.mark.parametrize(
    ("source", "option", "words"),
    [
        ("", {"_target_": "my_cod.build"}, "no module my_cod. Put it in the working directory"),
        ("def build(): ...", {"_target_": "my_code.biuld"}, "Did you mean build?"),
        ("import not_installed", {"_target_": "my_code.build"}, "no module not_installed. my_code imports it"),
        ("def build(:", {"_target_": "my_code.build"}, "my_code.py, line 1"),
        ("build = 3", {"_target_": "my_code.build"}, "cannot be called"),
        ("def build(width=1): ...", {"_target_": "my_code.build", "widht": 2}, "Did you mean width?"),
        ("", {"_target_": "my_code.py:build"}, "module.function"),
    ],
)
def test_a_target_that_cannot_be_used_is_a_config_error(module, source, option, words):
    module(source)
    with pytest.raises(ConfigError) as refusal:
        factory("model", option)()
    assert words in str(refusal.value)


@pytest.mark.parametrize("kind", [MemoryError, TypeError, ImportError])
def test_an_error_inside_a_target_is_not_wrapped(module, kind):
    module(f"def build(): raise {kind.__name__}('inside')")
    with pytest.raises(kind, match="inside"):
        factory("model", {"_target_": "my_code.build"})()


def test_nested_and_partial_targets_are_built():
    half = {"_target_": "fractions.Fraction", "_args_": [1, 2]}
    option = {"_target_": "builtins.dict", "halves": [half], "later": {**half, "_partial_": True}}
    built = factory("model", option)()
    assert built["halves"] == [Fraction(1, 2)] and built["later"]() == Fraction(1, 2)


@pytest.mark.parametrize(
    "option",
    [
        {"_target_": "torch.optim.lr_scheduler.StepLR", "step_size": 2},
        {"_target_": "torch.optim.lr_scheduler.StepLR", "_partial_": True},
        {"_target_": "builtins.float"},
    ],
)
def test_a_scheduler_of_another_kind_is_told_what_one_is(option):
    with pytest.raises(ConfigError, match=r"f\(step, total_steps\)"):
        factory("scheduler", option)()


@pytest.mark.parametrize("call", ["open('train.csv')", "__import__('numpy').loadtxt('train.csv')"])
def test_a_file_that_a_target_cannot_open_is_named(module, call):
    module(f"def build(): {call}")
    with pytest.raises(ConfigError, match=r"data cannot open .*train\.csv.*my_code\.py, line 1"):
        factory("data", {"_target_": "my_code.build"})()
