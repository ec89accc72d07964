"""Text files and synthetic samples."""

import pytest
import torch

from tightfit.engine.data import text
from tightfit.engine.spec.errors import ConfigError


def decoded(rows):
    return b"".join(bytes(inputs.tolist()) for inputs, _ in rows)


def test_rows_cover_the_files_in_order_and_targets_are_one_place_on(tmp_path):
    (tmp_path / "b.txt").write_text("second é.", encoding="utf-8")
    (tmp_path / "a.txt").write_text("first, ", encoding="utf-8-sig")
    (tmp_path / "c.bin").write_bytes(b"\xff")
    data = text.files(tmp_path, length=4, val_fraction=0)
    assert data.keys() == {"train"}
    assert decoded(data["train"]) == "first, second é".encode()
    assert bytes(data["train"][0][1].tolist()) == b"irst"


def test_validation_is_the_end_of_the_text(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 900 + "b" * 100)
    data = text.files(tmp_path / "a.txt", length=10, val_fraction=0.1)
    assert (set(decoded(data["train"])), set(decoded(data["val"]))) == ({ord("a")}, {ord("b")})


def test_the_default_text_is_english_at_a_byte_per_token():
    data = text.pydoc()
    assert b" the " in decoded(data["val"])
    assert len(data["train"]) > 1000 > 100 > len(data["val"])
    assert data["train"].rows.dtype == torch.uint8


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (None, {}, r"a\.txt does not exist"),
        (b"", {}, r"a\.txt has 0 tokens"),
        (bytes(range(256)) * 5, {}, r"a\.txt is not text"),
        (b"x" * 200, {"task": "masked_lm"}, "mask token"),
        (b"x" * 200, {"task": "image_classification"}, r"data\.task"),
        (b"x" * 200, {"val_fraction": 1}, r"data\.val_fraction=1"),
    ],
)
def test_bad_text_is_named(tmp_path, content, settings, message):
    if content is not None:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        text.files(tmp_path / "a.txt", **settings)


def test_text_without_a_path_or_files_says_what_to_set(options, tmp_path):
    with pytest.raises(ConfigError, match=r"Add data\.path="):
        options("data=text").build("data")
    with pytest.raises(ConfigError, match=r"data\.pattern"):
        text.files(tmp_path)


def test_synthetic_samples_depend_on_their_index_alone(options):
    data = options("model=resnet20").build("data")
    state = torch.get_rng_state()
    torch.testing.assert_close(data["train"][3], data["train"][3])
    assert not torch.equal(data["train"][0][0], data["train"][1][0])
    assert not torch.equal(data["train"][0][0], data["val"][0][0])
    assert torch.equal(torch.get_rng_state(), state)
