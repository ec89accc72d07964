"""Each task of ``data=table``: its labels as people write them, its loss, its scores and its predictions."""

import csv
import re

import datasets
import pytest
import torch
import transformers
from torch.nn import functional as F
from toy_chats import T5, saved_model, write_lines

from tightfit.engine.batches.loading import Reader
from tightfit.engine.data import table
from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.tasks.rouge import rouge
from tightfit.engine.tasks.tagging import entities

TEXTS = ["fine", "rather a dreadful stay", "Größe"]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("bert"), "bert", transformers.AutoModelForMaskedLM)


@pytest.fixture
def load(bert, tmp_path):
    """The rows of a CSV file, where every label is text."""

    def read(task, labels, /, text="a b", **keys):
        with (path := tmp_path / "rows.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *((text, label) for label in labels)])
        return table.load(str(path), bert, task=task, **keys)["train"]

    return read


def rows_of(labels, texts=TEXTS):
    return [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]


def saved_logits(ran, auto=transformers.AutoModelForSequenceClassification):
    model, tokenizer = (kind.from_pretrained(ran.folder / "weights") for kind in (auto, transformers.AutoTokenizer))
    return model, torch.cat([model(tokenizer.encode(text, return_tensors="pt")).logits for text in TEXTS]).detach()


def predicted(launch, ran, texts, *keys):
    path = write_lines(ran.folder.parent / "new.jsonl", [{"text": text} for text in texts])
    return launch("predict", ran.folder, f"data.path={path}", *keys).predictions()


@pytest.mark.parametrize(
    ("labels", "keys", "meant"),
    [
        (["4,5", "1", "-0,25", "1,125"], {}, [4.5, 1, -0.25, 1.125]),
        (["1.234,5", "2.500", "1\u202f000,5"], {}, [1234.5, 2500, 1000.5]),
        (["1,234.5", "2,500", "\u22121e-2", "N/A", ""], {}, [1234.5, 2500, -0.01]),
        (["2.500", "3"], {}, [2.5, 3]),
        (["2,500", "3"], {"decimal": "comma"}, [2.5, 3]),
        (["4.5", "3,5", "(0.75)", "2-"], {}, [4.5, 3.5, -0.75, -2]),
    ],
)
def test_scores_are_read_as_they_are_meant(load, labels, keys, meant):
    assert [float(row["labels"]) for row in load("regression", labels, **keys)] == pytest.approx(meant)


@pytest.mark.parametrize(
    "cell", ["bug, bill", "bill|bug", '["bug", "bill"]', "['bug', 'bill']", "['bug' 'bill']", "[bug, bill]"]
)
def test_a_list_is_read_however_a_file_has_it(load, cell):
    rows = load("multi_label", [cell, "post", ""])
    assert rows.info.labels == ("bill", "bug", "post")
    assert [row["labels"].tolist() for row in rows] == [[1, 1, 0], [0, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize(
    ("task", "labels", "keys", "message"),
    [
        ("regression", ["2,500", "3"], {}, "line 2 has the label `2,500`, which may have decimals or thousands"),
        ("regression", ["1.5", "2,5", "1.250"], {}, "Set data.decimal"),
        ("regression", ["1", "good"], {}, "line 3: label must be a number"),
        ("regression", ["1", "10\u00b2"], {}, "must be a number"),
        ("regression", ["1"], {"labels": ["a", "b"]}, "ignores data.labels"),
        ("multi_label", ["[0, 1, 1]"], {}, "a flag for each tag"),
        ("multi_label", [""], {}, "Every row has an empty label"),
        ("token_classification", ["O O O"], {}, "line 2: it has 2 words and 3 tags"),
        (None, ["0,5", "1,5"], {}, "Set model.task=regression"),
        ("causal_lm", ["a"], {}, "data=table does not suit"),
    ],
)
def test_a_label_that_cannot_be_read_is_named(load, task, labels, keys, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(task, labels, **keys)


def test_the_tag_names_of_a_datasets_file_are_used(bert, tmp_path):
    tags = datasets.List(datasets.ClassLabel(names=["O", "B-PER", "I-PER"]))
    features = datasets.Features(text=datasets.List(datasets.Value("string")), label=tags)
    datasets.Dataset.from_dict({"text": [["a", "b"]], "label": [[1, 0]]}, features).to_parquet(tmp_path / "a.parquet")
    rows = table.load(str(tmp_path / "a.parquet"), bert, task="token_classification")["train"]
    assert rows.info.labels == ("O", "B-PER", "I-PER") and [n for n in rows[0]["labels"] if n >= 0] == [1, 0]


def test_numbered_tags_take_the_names_that_are_given(load):
    rows = load("token_classification", ["2 0", "[1, 2]"], labels=["O", "B-PER", "I-PER"])
    assert [[n for n in row["labels"] if n >= 0] for row in rows] == [[2, 0], [1, 2]]
    assert "Entities are not scored" in load("token_classification", ["2 0", "[1, 2]"]).info.summary
    assert [int(row["labels"]) for row in load(None, ["0", "1"], labels=[1, 0])] == [1, 0]
    with pytest.raises(ConfigError, match="`1`, which is none of"):
        load(None, ["1", "2"], labels=["low", "high"])


def test_a_validation_file_has_the_decimal_mark_of_training(bert, tmp_path):
    train, val = (write_lines(tmp_path / f"{n}.jsonl", rows_of([n], ["a"])) for n in ("4,5", "2.500"))
    assert table.load(train, bert, task="regression", val_path=val)["val"][0]["labels"] == 2500


def test_regression_has_the_squared_error_and_predicts_its_output(train, launch, bert):
    ran = train(bert, "table", rows_of(scores := [4.5, 1.0, -2.25]), "model.task=regression", "metrics=[mae]").ok()
    _, logits = saved_logits(ran)
    assert ran.result.val_loss == pytest.approx(F.mse_loss(logits[:, 0], torch.tensor(scores)).item(), rel=1e-4)
    assert ran.result.metrics["val_mae"] == pytest.approx(
        F.l1_loss(logits[:, 0], torch.tensor(scores)).item(), rel=1e-4
    )
    assert [float(row["prediction"]) for row in predicted(launch, ran, TEXTS)] == pytest.approx(
        logits[:, 0].tolist(), abs=1e-4
    )


@pytest.mark.parametrize(("task", "labels"), [("regression", [1, 2, 3]), ("multi_label", ["a,b", "a", "c"])])
def test_a_16_bit_model_trains_with_an_adapter(train, launch, bert, task, labels):
    ran = train(bert, "table", rows_of(labels), f"model.task={task}", "adapter=lora", "model.dtype=bfloat16").ok()
    assert launch("eval", ran.folder).ok().result.val_loss == ran.result.val_loss


def test_multi_label_predicts_the_tags_that_are_likelier_than_not(train, launch, bert):
    ran = train(bert, "table", rows_of([["a", "b"], [], ["c"]]), "model.task=multi_label", "metrics=[f1]").ok()
    _, logits = saved_logits(ran)
    truth = torch.tensor([[1.0, 1, 0], [0, 0, 0], [0, 0, 1]])
    assert ran.result.val_loss == pytest.approx(F.binary_cross_entropy_with_logits(logits, truth).item(), rel=1e-4)
    expected = [",".join(tag for tag, logit in zip("abc", row, strict=True) if logit > 0) for row in logits]
    assert [row["prediction"] for row in predicted(launch, ran, TEXTS)] == expected


@pytest.mark.parametrize(
    ("tags", "found"),
    [
        ("B-A I-A B-A O I-B I-A", {(0, 1, "A"), (2, 2, "A"), (4, 4, "B"), (5, 5, "A")}),
        ("S-A B-A E-A I-A U-B B-B L-B", {(0, 0, "A"), (1, 2, "A"), (3, 3, "A"), (4, 4, "B"), (5, 6, "B")}),
        ("PER PER O LOC", {(0, 1, "PER"), (3, 3, "LOC")}),
        ("A-B A-I O A_B", {(0, 1, "A"), (3, 3, "A")}),
        ("b-a m-a e-a o s-a", {(0, 2, "A"), (4, 4, "A")}),
        ("B I B O", {(0, 1, ""), (2, 2, "")}),
    ],
)
def test_entities_are_found_in_each_scheme(tags, found):
    assert entities(tags.split()) == found


def test_a_tagger_is_scored_by_entity_and_tags_every_word(train, launch, bert, tmp_path):
    words, tags = [["Ada", "met", "Bo"], ["in", "New", "Ayr"]], [["B-PER", "O", "B-PER"], ["O", "B-LOC", "I-LOC"]]
    wrong = write_lines(tmp_path / "val.jsonl", rows_of([tags[0], ["O", "B-LOC", "O"]], words))
    keys = ("model.task=token_classification", "model.context=16", "steps=25", "optimizer.lr=1e-2", "metrics=[f1]")
    ran = train(bert, "table", rows_of(tags, words), *keys, f"data.val_path={wrong}").ok()
    assert ran.result.metrics == pytest.approx(dict.fromkeys(("val_f1", "val_precision", "val_recall"), 2 / 3))
    found = [row["prediction"].split() for row in predicted(launch, ran, [words[0], "in New Ayr", words[0] * 5])]
    assert found[:2] == tags and len(found[2]) == 15


@pytest.mark.parametrize(
    ("text", "reference", "score"),
    [
        ("The cat sat.", "the cat, sat", 1),
        ("Größe passt", "Grüße passt", 0.5),
        ("кошка спит", "собака спит", 0.5),
        ("猫が寝る", "犬が寝る", 0.75),
        ("बिल्ली सोती", "बिल्ला सोती", 0.5),
        ("", "anything", 0),
    ],
)
def test_rouge_compares_words_in_any_script(text, reference, score):
    assert rouge([text], [reference]) == pytest.approx(score)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("t5"), "t5", transformers.AutoModelForSeq2SeqLM, **T5)


def test_seq2seq_is_scored_on_what_it_generates(train, launch, t5, tmp_path):
    rows = rows_of(["a cat", "wet"], TEXTS[:2])
    other = write_lines(tmp_path / "val.jsonl", rows_of(["a dog", "wet"], TEXTS[:2]))
    keys = ("model.task=seq2seq_lm", "metrics=[rouge]", "steps=60", "optimizer.lr=1e-2", f"data.val_path={other}")
    ran = train(t5, "table", rows, *keys).ok()
    assert [row["prediction"] for row in predicted(launch, ran, TEXTS[:2])] == ["a cat", "wet"]
    assert ran.result.metrics == pytest.approx({"val_rouge": 0.75})


def test_the_plan_is_for_the_longest_text_with_the_longest_target(t5, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", rows_of(["a", "b" * 30, "c"], ["x" * 20, "y" * 2, "z"]))
    [batch] = Reader(table.load(path, t5, task="seq2seq_lm")["train"], 2, 0, False).largest_batch()
    assert (batch.data["input_ids"].shape, batch.data["labels"].shape) == ((2, 24), (2, 32))


def test_a_task_that_is_now_left_to_the_data_is_no_change_on_a_resume(train, bert):
    rows = rows_of(["a", "b", "a"])
    first = train(bert, "table", rows, "model.task=sequence_classification", "model.context=128").ok()
    path = first.folder.parent / "rows0.jsonl"
    assert "will differ" not in train(bert, "table", path, f"resume={first.folder}", "steps=2").ok().output
