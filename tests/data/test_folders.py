"""Folders of images and of text give what their owner sees in them."""

import numpy
import pytest
from PIL import Image

from tightfit.engine.data import folder, text
from tightfit.engine.data.images import read_image
from tightfit.engine.spec.errors import ConfigError

GREY = numpy.tile(numpy.linspace(0, 255, 32).astype("uint8"), (32, 1))


def rotated(path):
    exif = Image.Exif()
    exif[0x112] = 6
    Image.fromarray(GREY).transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=98)


def with_a_transparent_colour(path):
    Image.fromarray(numpy.where(GREY == 255, 1, GREY)).convert("P").save(path, transparency=1, optimize=False)


FORMS = {
    "deep.png": lambda path: Image.fromarray(GREY.astype("uint16") * 257).save(path),
    "deep.tif": lambda path: Image.fromarray((GREY.astype("uint16") * 257).astype(">u2")).save(path),
    "deep.pgm": lambda path: Image.fromarray(GREY.astype("uint16") * 257).save(path),
    "float.tiff": lambda path: Image.fromarray(GREY.astype("float32") / 255).save(path),
    "rotated.JPG": rotated,
    "rotated.tif": lambda path: Image.fromarray(numpy.rot90(GREY)).save(path, tiffinfo={0x112: 6}),
    "ink.png": lambda path: Image.fromarray(numpy.dstack([GREY * 0] * 3 + [255 - GREY])).save(path),
    "grey ink.png": lambda path: Image.fromarray(numpy.dstack([GREY * 0, 255 - GREY])).save(path),
    "palette.gif": with_a_transparent_colour,
    "print.jfif": lambda path: Image.fromarray(GREY).convert("CMYK").save(path, "JPEG", quality=98),
}


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("name", FORMS)
def test_an_image_reads_as_it_looks(tmp_path, name, mode):
    FORMS[name](tmp_path / name)
    assert abs(numpy.asarray(read_image(tmp_path / name, mode).convert("L")).astype(int) - GREY).max() <= 2


@pytest.mark.parametrize("name", FORMS)
def test_a_large_image_is_shrunk_as_it_is_read(tmp_path, name):
    FORMS[name](tmp_path / name)
    small = numpy.asarray(read_image(tmp_path / name, "L", least_side=8)).astype(int)
    assert small.shape == (8, 8) and abs(small - GREY[::4, 2::4]).max() <= 10


def test_values_with_no_known_white_are_refused(tmp_path):
    Image.fromarray(GREY.astype("float32") - 9).save(tmp_path / "a.tif")
    with pytest.raises(ConfigError, match=r"a\.tif.*from -9"):
        read_image(tmp_path / "a.tif", "L")


def test_an_image_folder_skips_only_what_is_hidden(tmp_path):
    seen = ["cat/a.JFIF", "cat/b.GIF", "cat/more/c.png"]
    for name in (*seen, "cat/._a.png", "cat/.ipynb_checkpoints/a.png", "__MACOSX/cat/a.png", ".trash/a.png"):
        (path := tmp_path / "train" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(GREY).save(path, "PNG")
    (tmp_path / "train/cat/more/loop").symlink_to(tmp_path / "train/cat")
    images = folder.image_folder(str(tmp_path), size=32)["train"]
    assert images.samples == [(str(tmp_path / "train" / name), 0) for name in seen] and images.info.labels == ("cat",)


def test_what_is_no_image_is_named_before_training(tmp_path):
    (cats := tmp_path / "train/cat").mkdir(parents=True)
    Image.fromarray(GREY).save(cats / "a.png")
    (cats / "b.dng").write_text("raw")
    assert folder.image_folder(str(tmp_path))["train"].info.summary == "Not used: train/cat/b.dng."
    (cats / "c.HEIC").write_text("from a phone")
    with pytest.raises(ConfigError, match=r"c\.HEIC is in a format"):
        folder.image_folder(str(tmp_path))


def test_a_text_folder_gives_each_visible_file_in_its_own_encoding(tmp_path):
    line = "Größe: fünf Stück für crème brûlée.\n"
    files = {"a.txt": "utf-8-sig", "B.TXT": "utf-16", "c/d.txt": "cp1252", "._a.txt": "utf-8", ".old/a.txt": "utf-8"}
    for name, encoding in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(line, encoding, newline="\r\n")
    expected = (line * 3).encode()
    rows = text.files(str(tmp_path), length=len(expected) - 1, val_fraction=0)["train"]
    assert [bytes(row[0].tolist()) for row in rows] == [expected[:-1]] and "d.txt as cp1252" in rows.info.summary


@pytest.mark.parametrize("name", ["val", "valid", "validation"])
def test_the_validation_folder_goes_by_its_usual_names(tmp_path, name):
    for split, count in (("train", 2), (name, 1)):
        (tmp_path / split / "cat").mkdir(parents=True)
        for number in range(count):
            Image.fromarray(GREY).save(tmp_path / split / "cat" / f"{number}.png")
    assert {split: len(images) for split, images in folder.image_folder(str(tmp_path)).items()} == {
        "train": 2,
        "val": 1,
    }


@pytest.mark.parametrize(
    ("augment", "is_flipped"),
    [(None, True), (["flip"], True), ("crop", False), (["crop", "color", "rotate"], False), ("none", False)],
)
def test_augmentation_is_chosen_and_leaves_validation_alone(tmp_path, augment, is_flipped):
    for split in ("train", "val"):
        (tmp_path / split / "a").mkdir(parents=True)
        Image.fromarray(GREY).save(tmp_path / split / "a/ramp.png")
    data = folder.image_folder(str(tmp_path), 16, augment=augment)
    for split, expected in (("train", is_flipped), ("val", False)):
        rows = [data[split][0][0][0, 8] for _ in range(30)]
        assert any(row[5] > row[10] for row in rows) == expected
    with pytest.raises(ConfigError, match="Did you mean flip"):
        folder.image_folder(str(tmp_path), 16, augment=["flips"])
