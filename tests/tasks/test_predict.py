"""``launch predict``, and the answer with which a chat run ends."""

import logging
import re
import shutil

import pyarrow.parquet
import pytest
import transformers
from PIL import Image
from toy_chats import PAIRS, saved_model, turns, write_lines
from toy_jobs import assert_identical, weights

from tightfit.engine.spec.errors import ConfigError
from tightfit.launcher.arguments import parse

CHATS = [{"messages": turns(*pair)} for pair in PAIRS]
LABELLED = [{"text": "fine", "label": "good"}, {"text": "a dreadful stay", "label": "=bad"}]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its own settings sample, which must not reach a prediction."""
    folder = saved_model(tmp_path_factory.mktemp("llama"))
    transformers.GenerationConfig(do_sample=True, temperature=5.0, eos_token_id=258).save_pretrained(folder)
    return folder


@pytest.fixture
def classifier(train, llama):
    return train(llama, "table", LABELLED).ok()


def greedy_answer(folder, question, count):
    model, tokenizer = (
        auto.from_pretrained(folder) for auto in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    prompt = tokenizer.apply_chat_template(turns(question, "")[:1], add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=count, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True).strip()


def test_rows_keep_their_order_and_columns_and_stay_text(launch, classifier, tmp_path):
    lines = ["Id;Text;score", "007;fine;-1,5", "2;;", '3;"=1+1\nmore";@a', "4;a dreadful stay;x"]
    (path := tmp_path / "new.csv").write_text("\r\n".join(lines), encoding="utf-16")
    rows = launch("predict", classifier.folder, f"data.path={path}", "batch_size=3").predictions()
    assert list(rows[0]) == ["Id", "Text", "score_2", "prediction", "score"]
    own = [["007", "fine", "-1,5"], ["2", "", ""], ["3", "'=1+1\nmore", "'@a"], ["4", "a dreadful stay", "x"]]
    assert [list(row.values())[:3] for row in rows] == own and rows[1]["prediction"] == rows[1]["score"] == ""
    classify = transformers.pipeline("text-classification", str(classifier.folder / "weights"), device="cpu")
    for row, expected in zip((rows[0], rows[3]), classify(["fine", "a dreadful stay"]), strict=True):
        assert row["prediction"] == expected["label"].replace("=", "'=")
        assert float(row["score"]) == pytest.approx(expected["score"], abs=1e-5)


def test_every_kind_of_file_keeps_its_rows(launch, classifier, tmp_path):
    def predict(path):
        return [
            list(row.values())[:-2] for row in launch("predict", classifier.folder, f"data.path={path}").predictions()
        ]

    rows = [{"text": "a"}, {"text": None, "tags": ["é", 1]}]
    assert predict(write_lines(tmp_path / "a.jsonl", rows)) == [["a", ""], ["", '["é", 1]']]
    pyarrow.parquet.write_table(pyarrow.table({"N": [1.25, None], "Text": ["a", "b"]}), tmp_path / "a.parquet")
    assert predict(tmp_path / "a.parquet") == [["1.25", "a"], ["", "b"]]
    (tmp_path / "a.csv").write_text("text\na\n\nb\n\n")
    assert predict(tmp_path / "a.csv") == [["a"], [""], ["b"]]
    (tmp_path / "b.csv").write_text("n,text\n,\n\n1,a\n,\n")
    assert predict(tmp_path / "b.csv") == [["", ""], ["1", "a"]]


def test_the_best_weights_are_used_and_need_no_data_or_base(train, launch, tmp_path):
    llama = saved_model(tmp_path / "base")
    swapped = [row | {"label": other["label"]} for row, other in zip(LABELLED, LABELLED[::-1], strict=True)]
    keys = ("steps=4", "eval_every=1", "keep_best=val_loss", "optimizer.lr=1e-2", "strategy=dtr", "budget=100%")
    ran = train(llama, "table", LABELLED, *keys, f"data.val_path={write_lines(tmp_path / 'val.jsonl', swapped)}").ok()
    for file in tmp_path.glob("*.jsonl"):
        file.unlink()
    shutil.rmtree(llama)
    said = [launch("predict", ran.folder / name, "prompt=fine").ok().output for name in ("", "best", "weights")]
    run, best, last = (re.search(r"\S+ \(score .*\)", output)[0] for output in said)
    assert run == best != last


def test_a_chat_model_answers_greedily_unless_told_otherwise(train, launch, llama, tmp_path):
    ran = train(llama, "chat", CHATS, "generation.max_new_tokens=6").ok()
    rows = [{"prompt": PAIRS[0][0]}, {"prompt": " "}, {"messages": turns(*PAIRS[1])}]
    path = write_lines(tmp_path / "new.jsonl", rows)

    def answers(*keys):
        return [
            row["prediction"].lstrip("'")
            for row in launch("predict", ran.folder, f"data.path={path}", *keys).predictions()
        ]

    first, second = (greedy_answer(ran.folder / "weights", question, 6) for question, _ in PAIRS[:2])
    assert answers() == [first, "", second]
    assert answers("generation.temperature=3") == answers("generation.temperature=3") != [first, "", second]


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_a_chat_run_ends_with_an_answer_before_and_after(train, llama, adapter):
    keys = (f"adapter={adapter}", "steps=3", "optimizer.lr=1e-2", "generation.max_new_tokens=4")
    ran = train(llama, "chat", CHATS, *keys).ok()
    said = dict(re.findall(r"^(Question|Before|After): +(.*?)(?: \.\.\.)?$", ran.output, re.MULTILINE))
    expected = (greedy_answer(folder, PAIRS[0][0], 4) for folder in (llama, ran.folder / "weights"))
    assert list(said.values()) == [PAIRS[0][0], *(repr(text)[1:-1] for text in expected)] and len({*said.values()}) == 3
    assert not list(ran.folder.glob(".*.safetensors"))
    silent = train(llama, "chat", CHATS, *keys, "data.val_path=null").ok()
    assert_identical(weights(ran.folder), weights(silent.folder))


def test_a_chat_is_scored_by_rouge_packed_or_not(train, llama):
    keys = ("metrics=[rouge]", "steps=30", "optimizer.lr=1e-2", "generation.max_new_tokens=8", "data.pack=true")
    chats = [{"messages": turns("Tree?", "An oak")}, {"messages": turns("Fish?", "Cod")}]
    assert train(llama, "chat", chats, *keys).ok().result.metrics == pytest.approx({"val_rouge": 1})


def test_a_text_run_says_what_it_read_and_continues_a_prompt(train, launch, llama):
    ran = train(llama, "text", [{"text": "one two three " * 5}] * 2, "model.context=16").ok()
    assert "Read 284 tokens of text from 2 files" in ran.output and "Training on 8 rows of 16 tokens" in ran.output
    generate = transformers.pipeline("text-generation", str(ran.folder / "weights"), device="cpu")
    [expected] = generate("one", max_new_tokens=3, do_sample=False, return_full_text=False)
    path = write_lines(ran.folder.parent / "new.jsonl", [{"text": "one"}])
    [row] = launch("predict", ran.folder, f"data.path={path}", "generation.max_new_tokens=3").predictions()
    assert row["prediction"].lstrip("'") == expected["generated_text"].strip()


def test_an_export_predicts_what_its_run_does(train, launch, llama, caplog, monkeypatch):
    ran = train(llama, "table", LABELLED, "adapter=lora", "optimizer.lr=1e-2").ok()
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.clear()
    exported = launch("export", ran.folder).ok().folder
    said = [launch("predict", folder, "prompt=fine", "device=cpu").ok().output for folder in (ran.folder, exported)]
    assert len({re.search(r"\S+ \(score 0.\d\d", output)[0] for output in said}) == 1 and not caplog.messages
    assert launch("eval", exported, "device=cpu").ok().result.val_loss == pytest.approx(ran.result.val_loss, abs=1e-4)


def test_a_run_on_the_built_in_text_continues_a_file(launch, llama, tmp_path):
    ran = launch(
        "model=hf", f"model.name={llama}", "data.val_fraction=0", "steps=1", "strategy=none", "device=cpu"
    ).ok()
    path = write_lines(tmp_path / "new.jsonl", [{"text": "one"}])
    [row] = launch("predict", ran.folder, f"data.path={path}", "generation.max_new_tokens=1").predictions()
    assert list(row) == ["text", "prediction"]


def test_weights_without_a_file_of_labels_predict_their_configs(launch, classifier):
    said = launch("predict", classifier.folder, "prompt=fine").ok().output
    (classifier.folder / "weights/labels.json").unlink()
    assert re.search(r"\S+ \(score .*\)", said)[0] in launch("predict", classifier.folder, "prompt=fine").ok().output


def test_a_folder_of_images_is_classified(launch, tmp_path):
    for name in ("train/red/a.png", "train/blue/a.png", "new/red/1.png", "new/blue/2.jpg"):
        (path := tmp_path / "images" / name).parent.mkdir(parents=True)
        Image.new("RGB", (40, 40), path.parent.name).save(path)
    (tmp_path / "images/new/notes.txt").touch()
    keys = ("data.size=28", "data.channels=1", "steps=12", "optimizer=adam", "optimizer.lr=1e-3", "strategy=none")
    ran = launch("model=cnn", "data=imagefolder", f"data.root={tmp_path}/images", *keys, "device=cpu", "threads=1").ok()
    used = launch("predict", ran.folder, f"data.path={tmp_path}/images/new")
    assert [(row["path"], row["prediction"]) for row in used.predictions()] == [
        ("blue/2.jpg", "blue"),
        ("red/1.png", "red"),
    ]
    assert "Not used: notes.txt" in used.output


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("Hi, it's ${me} = [x]?", None), ("'a, b'", "a, b"), ("'a' or 'b'", None), ("'it\\'s'", "it's"), ("007", None)],
)
def test_a_prompt_is_taken_as_it_is(typed, meant):
    assert parse(["predict", "run", f"prompt={typed}"]).prompt == (meant or typed)


def test_what_predict_would_ignore_is_refused(launch, classifier):
    for keys, message in {
        (): "needs either data.path",
        ("prompt=a", "steps=2"): "ignores steps",
        ("prompt=a", "budget=50%"): "Give launch predict a size",
        ("prompt=a", "generation.top_k=3", "generation.temperature=0"): "another key samples",
    }.items():
        with pytest.raises(ConfigError, match=message):
            launch("predict", classifier.folder, *keys)
    assert (
        "tasks that write text" in launch("predict", classifier.folder, "prompt=a", "generation.top_k=3").result.error
    )
    assert "no text" in launch("predict", classifier.folder, "prompt=").result.error
