import re

import datasets
import pytest
import toy_chats
import transformers
from toy_chats import write_lines

from tightfit.engine.data import table
from tightfit.engine.data.info import Saved
from tightfit.engine.spec.errors import ConfigError


@pytest.fixture
def load(tmp_path):
    toy_chats.tokenizer().save_pretrained(tmp_path / "model")

    def run(column, val=None, **keys):
        def write(name, labels):
            return write_lines(tmp_path / name, [{"text": "ab" * (n + 1), "label": x} for n, x in enumerate(labels)])

        path = write("train.jsonl", column) if isinstance(column, list) else str(column)
        return table.load(path, str(tmp_path / "model"), val_path=val and write("val.jsonl", val), **keys)

    return run


def numbers(rows):
    return [int(row["labels"]) for row in rows]


@pytest.mark.parametrize(
    ("column", "classes", "expected"),
    [
        (["good", " bad ", "good"], ("bad", "good"), [1, 0, 1]),
        ([10, 2.0, "2", -1], ("-1", "2", "10"), [2, 1, 1, 0]),
        (["caf\u00e9", "cafe\u0301", None, "NaN", "1"], ("1", "NaN", "caf\u00e9"), [2, 2, 1, 0]),
        (["Arts, Crafts", "Arts"], ("Arts", "Arts, Crafts"), [1, 0]),
        (["Ely, UK", "Ely, US", "Rye, UK"], ("Ely, UK", "Ely, US", "Rye, UK"), [0, 1, 2]),
        ([True, False], ("False", "True"), [1, 0]),
    ],
)
def test_classes_are_words_or_numbers_in_order(load, column, classes, expected):
    rows = load(column)["train"]
    assert (rows.info.labels, numbers(rows)) == (classes, expected)


def test_validation_has_the_numbers_of_training(load):
    assert numbers(load(["a", "b", "c"], val=["C", "b"])["val"]) == [2, 1]


def test_listed_classes_give_the_order_and_join_spellings(load):
    assert numbers(load(["good", "Good.", "bad"], labels=["good", "so-so", "bad"])["train"]) == [0, 0, 2]


def test_a_trained_classifier_keeps_its_order(load, tmp_path):
    transformers.BertConfig(id2label={0: "YES", 1: "NO"}).save_pretrained(tmp_path / "model")
    assert load(["no", "yes"])["train"].info.labels == ("yes", "no")
    (tmp_path / "labels.json").write_text('["a", "b", "c"]')
    assert numbers(load(["c", "c"], saved=Saved(tmp_path))["train"]) == [2, 2]


def test_the_class_names_of_a_datasets_file_are_used(load, tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["neg", "pos"]))
    rows = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1]}, features)
    rows.to_parquet(tmp_path / "a.parquet")
    rows = load(tmp_path / "a.parquet")["train"]
    assert (rows.info.labels, numbers(rows)) == (("neg", "pos"), [1, 0]) and "1 without a label" in rows.info.summary


def test_stored_classes_keep_their_numbers_unless_the_model_has_its_own(load, tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["c", "a", "b"]))
    datasets.Dataset.from_dict({"text": ["x", "y"], "label": [2, 0]}, features).to_parquet(tmp_path / "a.parquet")
    rows = load(tmp_path / "a.parquet")["train"]
    assert (rows.info.labels, numbers(rows)) == (("c", "a", "b"), [2, 0])
    transformers.BertConfig(id2label={0: "B", 1: "C", 2: "A"}).save_pretrained(tmp_path / "model")
    assert load(tmp_path / "a.parquet")["train"].info.labels == ("b", "c", "a")


def test_rows_are_cut_and_padded_under_a_mask(load):
    rows = load(["a", "b", "a"], length=5)["train"]
    batch = rows.collate_fn(list(rows))
    assert batch["attention_mask"].sum(1).tolist() == [2, 4, 5] and "1 cut" in rows.info.summary
    assert (batch["input_ids"] == rows.info.padding).equal(batch["attention_mask"] == 0)


@pytest.mark.parametrize(
    ("family", "own", "used"),
    [("xlnet", "left", "left"), ("xlnet", "right", "left"), ("llama", "left", "left"), ("gpt2", "left", "right")],
)
def test_rows_are_padded_on_the_tokenizers_side_unless_the_model_cannot_take_it(load, tmp_path, family, own, used):
    toy_chats.tokenizer(padding_side=own).save_pretrained(tmp_path / "model")
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path / "model")
    rows = load(["a", "b"])["train"]
    saved = transformers.AutoTokenizer.from_pretrained(rows.info.tokenizer)
    expected = saved(["ab", "abab"], padding=True, pad_to_multiple_of=8, return_tensors="pt")
    batch = rows.collate_fn(list(rows))
    assert saved.padding_side == used and all(
        batch[key].equal(expected[key]) for key in ("input_ids", "attention_mask")
    )


@pytest.mark.parametrize(
    ("column", "keys", "message"),
    [
        (["a", "b"], {"text": "review"}, "has the columns text, label. It needs data.text=review"),
        (["good", "bad", "Good"], {}, "line 3 has the label `Good`, and"),
        (["a", "a"], {}, "Every row has the label `a`"),
        (["a", "b"], {"val": ["a", "z"]}, "val.jsonl, line 2 has the label `z`, which is none of a, b"),
        ([["a", "b"]], {}, "line 1: label is a list"),
        (["bill", "bug", "bill,bug"], {}, "line 3 has the label `bill,bug`, which looks like several tags"),
        (["bill", "bug, bill", "bug"], {}, "several tags"),
        (["a|b", "b|c"], {}, "several tags"),
        (["['a', 'b']", "['c']"], {}, "several tags"),
        ([0.25, 1.5], {}, "line 1 has the label `0.25`"),
        (["a", "b"], {"labels": ["a", "a"]}, "each once"),
    ],
)
def test_bad_input_is_named(load, column, keys, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(column, **keys)
