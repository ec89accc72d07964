"""Each built-in model, with the data and loss that its option names."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hydra.utils import get_object
from torch.nn import functional

import tightfit.conf
from tightfit.engine.spec.errors import ConfigError

CONF = Path(tightfit.conf.__file__).parent

SMALL = {
    "small_gpt": ["model.layers=2", "model.width=32"],
    "cnn": ["data=synthetic"],
    "resnet20": [],
    "densenet100": ["model.depth=16"],
    "unet": ["data.height=37", "data.width=50"],
    "transformer": [],
    "transformer_encoder": [],
    "lstm_encoder": [],
    "gru_encoder": [],
    "lstm": ["data.length=5"],
    "treelstm": ["data.depth=3"],
    "unroll_gan": ["model.unroll=2"],
    "seq": ["model.width=16", "model.layers=3", "model.features=20"],
    "lm": ["model.width=64", "model.feedforward=32", "model.layers=2"],
    "inceptionv4": ["data.size=80"],
}


@pytest.mark.parametrize("name", SMALL)
def test_every_weight_gets_a_gradient_and_validation_runs(options, name):
    job = options(f"model={name}", *SMALL[name])
    model, batch = job.build("model"), job.batch(2)
    job.loss(model, batch).backward()
    assert [key for key, weight in model.named_parameters() if not weight.grad.isfinite().all()] == []
    with torch.no_grad():
        assert job.loss(model.eval(), batch).isfinite()


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("seq", 110_106_005),
        ("lm", 292_833_040),
        ("resnet20", 269_722),
        ("resnet110", 1_727_962),
        ("densenet100", 769_162),
        ("inceptionv4", 42_681_353),
        ("gpt2_wide", 1_627_619_328),
        ("bert_wide", 1_418_040_320),
    ],
)
def test_a_model_has_its_published_size(options, name, parameters):
    job = options(f"model={name}")
    with torch.device("meta"):
        assert sum(weight.numel() for weight in job.build("model").parameters()) == parameters


@pytest.mark.parametrize(
    "name", ["resnet32", "densenet100", "unet", "transformer", "transformer_encoder", "lstm", "treelstm", "gru_encoder"]
)
def test_activations_dominate_at_the_default_size(options, name):
    job = options(f"model={name}")
    model, batch, saved = job.build("model"), job.batch(), {}
    weights = {weight.data_ptr() for weight in model.parameters()}

    def note(tensor):
        storage = tensor.untyped_storage()
        saved[storage.data_ptr()] = storage

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        job.loss(model, batch)
    activations = sum(storage.nbytes() for address, storage in saved.items() if address not in weights)
    assert activations >= 4 * 2 * sum(weight.nbytes for weight in model.parameters())


def test_the_default_model_learns_the_default_text(options):
    job = options("model.layers=1", "model.width=64", "optimizer.lr=5e-3")
    model = job.build("model")
    optimizer, losses = job.build("optimizer", model.parameters()), []
    for _, batch in zip(range(20), torch.utils.data.DataLoader(job.build("data")["train"], 4, True), strict=False):
        losses.append(job.loss(model, batch))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("name", ["small_gpt", "lm", "transformer_encoder", "lstm_encoder", "gru_encoder"])
def test_a_language_model_cannot_see_ahead(options, name):
    model = options(f"model={name}", *SMALL[name]).build("model").eval()
    tokens = torch.tensor([[5, 6, 7, 8], [5, 6, 7, 9]])
    with torch.no_grad():
        first, second = model(tokens)
    torch.testing.assert_close(first[:, :3], second[:, :3])
    assert not torch.allclose(first[:, 3], second[:, 3])


def test_a_full_tree_gives_the_same_loss_batched_and_sample_by_sample(options):
    job = options("model=treelstm", "data.depth=2")
    model, nodes = job.build("model"), job.batch(3)["nodes"]
    children = torch.tensor([[1, 2], [-1, -1], [-1, -1]]).expand(3, -1, -1)
    torch.testing.assert_close(model(nodes), model(nodes, children))


def test_random_trees_differ_and_use_every_node(options):
    job = options("model=treelstm", "data=random_trees", "data.nodes=9")
    batch = job.batch(2)
    assert not torch.equal(*batch["children"])
    batch["nodes"].requires_grad_()
    job.loss(job.build("model"), batch).backward()
    assert (batch["nodes"].grad.abs().sum(2) > 0).all()


def test_the_gans_generator_gradient_runs_through_the_unrolled_steps(options):
    job = options("model=unroll_gan", "model.hidden=4", "model.noise=2", "model.unroll=3", "model.unroll_lr=0.5")
    model, batch = job.build("model").double(), {key: value.double() for key, value in job.batch(3).items()}
    assert torch.autograd.gradcheck(lambda noise: model(batch["real"], noise), batch["noise"].requires_grad_())


def test_the_gans_discriminator_follows_its_own_loss(options):
    job = options("model=unroll_gan", "model.hidden=4", "model.unroll=2")
    model, batch = job.build("model"), job.batch(3)
    real, fake = model.discriminator(batch["real"]), model.discriminator(model.generator(batch["noise"]))
    own_loss = functional.softplus(-real).mean() + functional.softplus(fake).mean()
    weights = list(model.discriminator.parameters())
    torch.testing.assert_close(torch.autograd.grad(model(**batch), weights), torch.autograd.grad(own_loss, weights))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["model.heads=3"], "multiple of model.heads=3"),
        (["data=synthetic", "model.layers=1"], "model=small_gpt reads tokens"),
        (["model.layers=0"], "model.layers=0"),
        (["model.dropout=1.5"], "model.dropout=1.5"),
        (["data.length=200", "model.layers=1"], "model.context=200"),
        (["model=resnet20", "model.depth=21"], "model.depth=21"),
        (["model=lstm_encoder", "model.cell=lsmt"], "Did you mean lstm"),
    ],
)
def test_a_bad_setting_is_named(options, keys, message):
    job = options(*keys)
    with pytest.raises(ConfigError, match=re.escape(message)):
        job.loss(job.build("model"), job.batch(1))


@pytest.mark.parametrize("file", sorted(CONF.glob("model/*.yaml")), ids=lambda file: file.stem)
def test_an_option_passes_its_targets_the_arguments_they_take(options, file):
    config = options(f"model={file.stem}").config
    for group in ("model", "data"):
        settings = dict(config[group])
        assert inspect.signature(get_object(settings.pop("_target_"))).bind(**settings).arguments


def test_no_model_or_data_module_imports_a_heavy_package():
    code = """
import importlib, pkgutil, sys
for package in ("tightfit.engine.models", "tightfit.engine.data"):
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")
print([name for name in ("torchvision", "transformers", "hydra") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
