"""torchvision's classifiers by name. Pretrained weights come from a cache that the test fills."""

import urllib.error

import pytest
import torch
import torchvision

from tightfit.engine.models.vision import classifier
from tightfit.engine.spec.errors import ConfigError


@pytest.mark.parametrize(("name", "size"), [("googlenet", 32), ("inception_v3", 80), ("squeezenet1_1", 32)])
def test_a_classifier_trains_on_the_datas_channels_and_classes(options, name, size):
    keys = [f"model.name={name}", "model.num_classes=7", f"data.size={size}", "data.channels=1"]
    job = options("model=torchvision", *keys)
    model, (images, labels) = job.build("model"), job.batch(2)
    logits = model(images)
    assert logits.shape == (2, 7)
    torch.nn.functional.cross_entropy(logits, labels).backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_the_weights_are_torchvisions_own():
    ours = classifier("resnet18").state_dict()
    torch.manual_seed(0)
    torch.testing.assert_close(ours, torchvision.models.resnet18().state_dict(), rtol=0, atol=0)


def test_pretrained_weights_keep_the_body_and_get_a_new_head(tmp_path, monkeypatch):
    saved = torchvision.models.squeezenet1_1().state_dict()
    file = tmp_path / "hub" / "checkpoints" / torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2]
    file.parent.mkdir(parents=True)
    torch.save(saved, file)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    model = classifier("squeezenet1_1", num_classes=3, weights="DEFAULT")
    assert torch.equal(model.features[0].weight, saved["features.0.weight"])
    assert model(torch.randn(1, 3, 32, 32)).shape == (1, 3)


def test_weights_that_cannot_be_fetched_are_named(tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise urllib.error.URLError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    with pytest.raises(ConfigError, match=r"model.weights=DEFAULT could not be fetched.*checkpoints"):
        classifier("squeezenet1_1", weights="DEFAULT")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "resent50"}, "Did you mean resnet50"),
        ({"name": "fcn_resnet50"}, "model.name=fcn_resnet50 is not known"),
        ({"name": "resnet18", "weights": "best"}, "IMAGENET1K_V1"),
        ({"name": "resnet18", "dropuot": 0.1}, "dropuot"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        classifier(**settings)
