"""Every patch is on the list in compat/patching.py, and none outlasts its job."""

import contextlib
import io
import re
import sys
from pathlib import Path
from types import FunctionType, ModuleType

import pytest
import torch
from torch import nn
from toy_jobs import memory, noisy_mlp, run, toy

from tightfit.engine import fit
from tightfit.engine.compat import patching

ENGINE = Path(patching.__file__).resolve().parents[1]


def is_ours(value):
    """By where its code is, since a wrapper takes the name and the module of what it wraps."""
    value = value.fget if type(value) is property else value
    value = value.__func__ if type(value) in (staticmethod, classmethod) else value
    return type(value) is FunctionType and "/tightfit/engine/" in value.__code__.co_filename.replace(
        str(ENGINE), "/tightfit/engine"
    )


def patches():
    """Our functions in the libraries' modules and classes."""
    libraries = ("torch", "transformers", "peft")
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in libraries]
    classes = {id(v): v for module in modules for v in vars(module).values() if issubclass(type(v), type)}
    owners = [*(module for module in modules if type(module) is ModuleType), *classes.values()]
    return {f"{owner.__name__}.{name}" for owner in owners for name, value in vars(owner).items() if is_ours(value)}


def marks(model):
    """What could be left on a model: attributes, and hooks of any kind."""
    tables = [{n: len(v) if isinstance(v, dict) else None for n, v in vars(m).items()} for m in model.modules()]
    return tables, [len(weight._post_accumulate_grad_hooks or ()) for weight in model.parameters()]


def test_the_list_names_each_file_that_patches_and_no_other():
    patchers = {
        file.relative_to(ENGINE).with_suffix("").as_posix()
        for file in ENGINE.rglob("*.py")
        if re.search(r"patching import .*(replaced|shadowed)", file.read_text(encoding="utf-8"))
    }
    assert set(re.findall(r"^\| (\w+/\S+)", patching.__doc__, re.MULTILINE)) == patchers


def test_an_inherited_attribute_is_inherited_again_after_an_error():
    with pytest.raises(KeyError), patching.replaced(nn.Linear, {"forward": 1, "train": 2}):
        assert (nn.Linear.forward, nn.Linear.train) == (1, 2)
        raise KeyError
    assert callable(nn.Linear.forward) and "train" not in vars(nn.Linear)


def test_an_object_gets_back_its_own_attribute_or_none():
    layer = nn.Linear(1, 1)
    with patching.shadowed(layer, "forward", 1), patching.shadowed(layer, "in_features", 2):
        assert (layer.forward, layer.in_features) == (1, 2)
    assert "forward" not in vars(layer) and layer.in_features == 1


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("is_script", [False, True])
def test_a_fit_block_leaves_torch_and_the_model_as_they_were(is_script, fails):
    model = noisy_mlp()
    optimizer, before = torch.optim.AdamW(model.parameters()), marks(model)
    given = () if is_script else (optimizer,)
    with contextlib.suppress(KeyError), fit(model, *given, strategy="offload" if fails else "none") as fitted:
        for step, x in enumerate(torch.randn(6, 4, 6)):
            if is_script:
                model(x).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            else:
                fitted.step(lambda x: model(x).sum(), x)
            torch.save(model.state_dict(), io.BytesIO())
            if fails and step == 1:
                assert "Tensor.numpy" in patches()
                raise KeyError
    assert patches() == set()
    assert marks(model) == before


def test_a_pipeline_job_leaves_torch_and_the_model_as_they_were(tmp_path):
    model = noisy_mlp()
    before = marks(model)
    options = memory("gpipe", balance="size", deferred_batch_norm=True)
    assert run(toy(tmp_path, model=lambda: model, memory=options, microbatches=2, steps=1)).status == "ok"
    assert patches() == set()
    assert marks(model) == before and model[1].track_running_stats
