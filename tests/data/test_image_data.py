"""Image folders, the files of MNIST and CIFAR-10, and the job files that train on them."""

import gzip
import pickle
import re
import struct
from pathlib import Path

import numpy
import pytest
import torch
import torchvision
from PIL import Image
from torchvision import transforms
from torchvision.datasets.utils import calculate_md5

from tightfit.engine.data.folder import image_folder
from tightfit.engine.spec.errors import ConfigError

NORMALIZE = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8).numpy()


def write_folder(root, shape):
    for folder in ("train/cat", "train/dog", "val/dog"):
        (root / folder).mkdir(parents=True)
        Image.fromarray(noise(*shape)).save(root / folder / "0.png")
    return root


def write_idx(folder, suffix=""):
    folder.mkdir(parents=True, exist_ok=True)
    images = noise(4, 28, 28)
    pack = gzip.compress if suffix else bytes
    for split in ("train", "t10k"):
        (folder / f"{split}-images-idx3-ubyte{suffix}").write_bytes(
            pack(struct.pack(">4I", 2051, 4, 28, 28) + images.tobytes())
        )
        (folder / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(
            pack(struct.pack(">2I", 2049, 4) + bytes([3, 1, 4, 9]))
        )
    return images


def write_cifar(folder, binary, monkeypatch):
    """torchvision is told that these files' checksums are the right ones."""
    folder.mkdir(parents=True)
    images = noise(2, 3072)
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        if binary:
            (folder / f"{name}.bin").write_bytes(numpy.hstack([numpy.uint8([[7], [2]]), images]).tobytes())
        else:
            (folder / name).write_bytes(pickle.dumps({"data": images, "labels": [7, 2]}, protocol=2))
    if not binary:
        cifar = torchvision.datasets.CIFAR10
        (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
        monkeypatch.setitem(cifar.meta, "md5", calculate_md5(folder / "batches.meta"))
        for part in ("train_list", "test_list"):
            monkeypatch.setattr(cifar, part, [[name, calculate_md5(folder / name)] for name, _ in getattr(cifar, part)])
    return images


@pytest.fixture
def photos(tmp_path):
    return write_folder(tmp_path, (40, 60, 3))


@pytest.mark.parametrize(
    ("split", "steps"),
    [
        ("train", [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]),
        ("val", [transforms.Resize(256), transforms.CenterCrop(224)]),
    ],
)
def test_images_get_imagenets_transforms_from_the_global_generator(photos, split, steps):
    theirs = torchvision.datasets.ImageFolder(
        photos / split, transforms.Compose([*steps, transforms.ToTensor(), NORMALIZE])
    )
    images = []
    for dataset in (image_folder(photos)[split], theirs):
        torch.manual_seed(3)
        images.append(dataset[0][0])
    assert torch.equal(*images)


def test_validation_keeps_trainings_labels_when_it_lacks_a_class(photos):
    data = image_folder(photos)
    assert data["val"][0][1] == data["train"][1][1] == 1


def test_hidden_files_and_folders_are_not_data(photos):
    (photos / "train/.ipynb_checkpoints").mkdir()
    (photos / "train/cat/._0.png").write_text("resource fork")
    assert len(image_folder(photos)["train"]) == 2


@pytest.mark.parametrize(
    ("made", "message"), [("train/emu", "train/emu has no images"), ("val/emu", "val/emu is a class")]
)
def test_a_bad_class_folder_is_named(photos, made, message):
    (photos / made).mkdir()
    with pytest.raises(ConfigError, match=re.escape(f"{photos}/{message}")):
        image_folder(photos)


@pytest.mark.parametrize(("root", "named"), [("nowhere", "nowhere"), ("train", "train/train")])
def test_a_missing_folder_is_named(photos, root, named):
    with pytest.raises(ConfigError, match=re.escape(str(photos / named))):
        image_folder(photos / root)


@pytest.mark.parametrize("kept", [0, 200])
def test_an_unreadable_image_is_named(photos, kept):
    file = photos / "train/cat/0.png"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ConfigError, match=re.escape(str(file))):
        image_folder(photos)["train"][0]


def test_an_image_of_another_size_is_named_when_nothing_resizes_it(options, photos):
    with pytest.raises(ConfigError, match=r"0\.png is 60 x 40, but data\.size=512"):
        options("data=highres", f"data.root={photos}").batch(1)


def test_more_classes_than_the_model_has_is_named(options, photos):
    with pytest.raises(ConfigError, match=r"Set model\.num_classes=2"):
        options("model=cnn", "model.num_classes=1", "data=imagefolder", f"data.root={photos}").build("data")


@pytest.mark.parametrize(("subfolder", "suffix"), [("", ".gz"), ("MNIST/raw", "")])
def test_mnist_is_read_and_normalized(options, tmp_path, subfolder, suffix):
    pixels = write_idx(tmp_path / subfolder, suffix)
    images, labels = options("data=mnist", f"data.root={tmp_path}").batch(4)
    torch.testing.assert_close(images, (torch.tensor(pixels)[:, None] / 255 - 0.1307) / 0.3081)
    assert labels.tolist() == [3, 1, 4, 9]


def test_mnist_can_be_resized_and_coloured(options, tmp_path):
    write_idx(tmp_path)
    images, _ = options("data=mnist", f"data.root={tmp_path}", "data.size=32", "data.channels=3").batch(2)
    assert images.shape == (2, 3, 32, 32)


@pytest.mark.parametrize("kept", [None, 0, 50])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_missing_or_cut_idx_file_is_named(options, tmp_path, kept, suffix):
    write_idx(tmp_path, suffix)
    file = tmp_path / f"t10k-images-idx3-ubyte{suffix}"
    file.unlink() if kept is None else file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ConfigError, match=re.escape(f"{tmp_path}/t10k-images-idx3-ubyte")):
        options("data=fashion_mnist", f"data.root={tmp_path}").build("data")


@pytest.mark.parametrize("version", ["py", "bin"])
def test_cifar_is_read_and_only_training_is_augmented(options, tmp_path, monkeypatch, version):
    pixels = write_cifar(tmp_path / f"cifar-10-batches-{version}", version == "bin", monkeypatch)
    data = options("data=cifar10", f"data.root={tmp_path}").build("data")
    assert [label for _, label in data["train"]] == [7, 2] * 5
    red = torch.tensor(pixels[1, :1024]).view(32, 32) / 255
    torch.testing.assert_close(data["val"][1][0][0], (red - 0.4914) / 0.2470)
    state, first = torch.get_rng_state(), data["train"][0][0]
    assert not torch.equal(data["train"][0][0], first)
    torch.set_rng_state(state)
    assert torch.equal(data["train"][0][0], first)


def test_a_pickle_that_is_not_cifars_is_never_loaded(options, tmp_path, monkeypatch):
    write_cifar(tmp_path / "cifar", False, monkeypatch)
    (tmp_path / "cifar/test_batch").write_bytes(pickle.dumps({"data": Path("x")}))
    with pytest.raises(ConfigError, match=r"test_batch cannot be read.*checksum"):
        options("data=cifar10", f"data.root={tmp_path}/cifar").build("data")


def test_without_a_root_the_data_is_downloaded_once(options, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(
        torchvision.datasets, "MNIST", lambda root, download: calls.append(write_idx(root / "MNIST/raw"))
    )
    assert [len(options("data=mnist").build("data")["val"]) for _ in range(2)] == [4, 4]
    assert len(calls) == 1


def test_a_failed_download_asks_for_a_folder(options, tmp_path, monkeypatch):
    def offline(root, download):
        raise RuntimeError("Error downloading")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torchvision.datasets, "MNIST", offline)
    with pytest.raises(ConfigError, match=r"Set data\.root"):
        options("data=mnist").build("data")


@pytest.mark.parametrize(
    ("file", "keys", "write", "shape"),
    [
        ("imagenet.yaml", ["model.name=resnet18"], lambda root: write_folder(root, (40, 60, 3)), (3, 224, 224)),
        ("mnist.yaml", ["model.name=resnet18"], write_idx, (1, 28, 28)),
        ("mnist.yaml", ["model=cnn", "data=mnist_folder"], lambda root: write_folder(root, (28, 28)), (1, 28, 28)),
        ("fashion_mnist.yaml", [], write_idx, (1, 28, 28)),
    ],
)
def test_a_job_files_model_takes_its_data(options, tmp_path, file, keys, write, shape):
    write(tmp_path)
    job = options(f"data.root={tmp_path}", *keys, job=file)
    batch = job.batch(2)
    assert batch[0].shape == (2, *shape)
    assert job.loss(job.build("model"), batch).isfinite()
