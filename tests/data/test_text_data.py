"""Text files and synthetic samples."""

import json
import pickle
import tracemalloc

import pytest
import torch
import toy_chats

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


def whole(path, **keys):
    rows = text.files(path, length=2, val_fraction=0, task="causal_lm", **keys)["train"]
    return rows.tokens[0 : len(rows.tokens)].tolist(), rows.info.summary


ROWS = "".join(json.dumps({"id": 7, "Text": story}) + "\n" for story in ('A "b"', "", "c"))


@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", ROWS), ("a.jsonl.txt", ROWS), ("a.csv", 'id,text\n7,"A ""b"""\n7,\n7,c\n')]
)
def test_a_table_gives_its_column_with_an_end_to_each_row(tmp_path, name, content):
    (path := tmp_path / name).write_text(content)
    assert bytes(whole(path)[0]) == b'A "b"\n\nc\n\n' and "1 without a text" in whole(path)[1]
    assert bytes(whole(path, text=None)[0]) == content.encode()
    (tokenizer := toy_chats.tokenizer()).save_pretrained(tmp_path / "tokenizer")
    assert tokenizer.decode(whole(path, tokenizer=str(tmp_path / "tokenizer"))[0]) == 'A "b"<end>c<end>'
    with pytest.raises(ConfigError, match=r"has the columns id, .*data\.text=story"):
        whole(path, text="story")


def test_a_folder_gives_its_text_and_names_the_rest(tmp_path):
    for name, content in {
        "a.txt": "1",
        "b.MD": "2",
        "c.jsonl": '{"text": "3"}',
        "index.csv": "x,y",
        "README.md": "r",
    }.items():
        (tmp_path / name).write_text(content)
    tokens, summary = whole(tmp_path)
    assert bytes(tokens) == b"123\n\n" and "Not used: README.md, index.csv." in summary


def test_a_folders_own_validation_text_is_not_trained_on(tmp_path):
    for name in ("train", "valid", "test"):
        (tmp_path / f"wiki.{name}.txt").write_text(name[1] * 50)
    data = text.files(tmp_path, length=4)
    assert (set(decoded(data["train"])), set(decoded(data["val"]))) == ({ord("r")}, {ord("a")})
    assert set(whole(tmp_path, pattern="*.txt")[0]) == set(b"rae")


def test_a_large_file_is_not_held_in_memory(tmp_path):
    (path := tmp_path / "a.txt").write_text("some words here\n" * 2**19)
    text.files(path, length=4)  # imports what it needs
    tracemalloc.start()
    rows = pickle.loads(pickle.dumps(text.files(path, length=16, text=None)["train"]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert bytes(rows[-1][0].tolist()) == b"some words here\n" and peak < path.stat().st_size / 8


def test_the_default_text_is_english_at_a_byte_per_token():
    data = text.pydoc()
    assert b" the " in decoded(data["val"])
    assert len(data["train"]) > 1000 > 100 > len(data["val"])
    assert data["train"].tokens.dtype == "uint8"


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
