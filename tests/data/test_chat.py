import json
import pickle
import re
from pathlib import Path

import datasets
import pyarrow.parquet
import pytest
import toy_chats
from toy_chats import CHATML, PAIRS, turns, write_chats, write_lines

from tightfit.engine.batches.loading import Reader
from tightfit.engine.data import chat, corpus
from tightfit.engine.data.sources import find_sources
from tightfit.engine.spec.errors import ConfigError

TOKENIZER = toy_chats.tokenizer()
ANSWERS = [f"{answer}<end>\n" for _, answer in PAIRS]


@pytest.fixture
def load(tmp_path_factory):
    def run(path, own_template=CHATML, **keys):
        toy_chats.tokenizer(own_template).save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
        return chat.load(str(path), str(folder), **keys)

    return run


def texts(rows):
    return [TOKENIZER.decode(row["input_ids"]) for row in rows]


def counted(rows):
    return [TOKENIZER.decode(row["labels"][row["labels"] != -100]) for row in rows]


LAYOUTS = {
    "messages": lambda q, a: {"messages": turns(q, a)},
    "messages as text": lambda q, a: {"messages": json.dumps(turns(q, a))},
    "parts": lambda q, a: {"messages": turns([{"type": "text", "text": q}], [{"type": "text", "text": a}])},
    "typed values": lambda q, a: {"messages": turns([q], [{"type": "text", "value": a, "image": None}])},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "completion": lambda q, a: {"prompt": q, "completion": int(a) if a.isdigit() else a, "messages": None},
    "split messages": lambda q, a: {"prompt": turns(q, a)[:1], "completion": turns(q, a)[1:]},
    "split messages as text": lambda q, a: {
        "prompt": json.dumps(turns(q, a)[:1]),
        "completion": json.dumps(turns(q, a)[1:]),
    },
    "messages and an answer": lambda q, a: {"prompt": turns(q, a)[:1], "completion": a},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_templates_tokens_and_counts_the_answers(tmp_path, load, layout):
    rows = load(write_lines(tmp_path / "a.jsonl", [LAYOUTS[layout](*pair) for pair in PAIRS]))["train"]
    assert texts(rows) == [TOKENIZER.apply_chat_template(turns(*pair), tokenize=False) for pair in PAIRS]
    assert counted(rows) == ANSWERS


def test_an_answer_that_is_json_stays_text(tmp_path, load):
    path = write_lines(tmp_path / "a.jsonl", [{"prompt": "Extract.", "completion": '[{"value": 3}]'}])
    assert counted(load(path)["train"]) == ['[{"value": 3}]<end>\n']


def test_every_answer_counts_unless_its_weight_is_zero(tmp_path, load):
    unweighted = [turns("b", "B")[0], turns("b", "B")[1] | {"weight": 0}]
    lines = [
        {"system": "Be brief.", "messages": turns("a", "A") + unweighted + turns("c", "C") + turns("d", "")},
        {"instruction": "Add.", "input": "1, 2", "output": "3", "history": [["Hi.", "Yes?"]]},
    ]
    rows = load(write_lines(tmp_path / "a.jsonl", lines))["train"]
    assert counted(rows) == ["A<end>\nC<end>\n", "Yes?<end>\n3<end>\n"]
    assert texts(rows)[0].startswith("<start>system\nBe brief.") and "Add.\n\n1, 2" in texts(rows)[1]


def test_tools_and_their_calls_reach_the_template(tmp_path, load):
    template = "{{ tools[0].name }}" + CHATML.replace(
        "m.content", "(m.tool_calls[0].function.arguments.city if 'tool_calls' in m else m.content)"
    )
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": '{"city": "Oslo"}'}}]}
    messages = [turns("Rain?", "")[0], call, {"role": "tool", "content": "wet"}, turns("", "Yes.")[1]]
    rows = load(write_lines(tmp_path / "a.jsonl", [{"messages": messages, "tools": [{"name": "sky"}]}]), template)[
        "train"
    ]
    assert counted(rows) == ["Oslo<end>\nYes.<end>\n"] and texts(rows)[0].startswith("sky<start>")


def calling(**arguments):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    return {"messages": [turns("Rain?", "")[0], call]}


SHOWING_CALLS = CHATML.replace(
    "m.content", "(m.tool_calls[0].function.arguments | tojson if m.tool_calls else m.content)"
)


def test_a_call_in_parquet_has_only_its_own_arguments(tmp_path, load):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([calling(a=1), calling(b=2)]), path := tmp_path / "a.parquet")
    assert counted(load(path, SHOWING_CALLS)["train"]) == ['{"a": 1}<end>\n', '{"b": 2}<end>\n']
    with pytest.raises(ConfigError, match=r"data\.encoding=cp1252 is for JSON, CSV"):
        load(path, encoding="cp1252")


def test_a_call_in_json_keeps_its_nulls_also_in_openais_earlier_format(tmp_path, load):
    earlier = [turns("Rain?", "")[0], {"role": "assistant", "function_call": {"name": "f", "arguments": '{"b": 2}'}}]
    rows = load(write_lines(tmp_path / "a.jsonl", [calling(a=None), {"messages": earlier}]), SHOWING_CALLS)["train"]
    assert counted(rows) == ['{"a": null}<end>\n', '{"b": 2}<end>\n']


def test_the_summary_names_what_the_template_leaves_out(tmp_path, load):
    rows = [
        {"messages": turns("a", "A")},
        {"system": "Be brief.", "tools": [{"name": "f"}], "messages": turns("a", "A")},
    ]
    path = write_lines(tmp_path / "a.jsonl", rows)
    summary = load(path, CHATML.replace("in messages", "in messages if m.role != 'system'"))["train"].info.summary
    assert all(f"leaves out {kind}, as at {path}, line 2" in summary for kind in ("the tools", "system messages"))
    assert "leaves out" not in load(path, "{{ tools }}" + CHATML)["train"].info.summary


def test_padding_is_a_token_that_the_model_knows(tmp_path):
    toy_chats.tokenizer(pad_token="<added later>").save_pretrained(tmp_path / "tokenizer")
    rows = chat.load(write_chats(tmp_path / "a.jsonl"), str(tmp_path / "tokenizer"))["train"]
    assert rows.collate_fn(list(rows))["input_ids"].max() < rows.info.vocabulary == len(TOKENIZER)


def test_a_token_that_joins_prompt_and_answer_counts(tmp_path, load):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
    )
    assert counted(load(write_chats(tmp_path / "a.jsonl", [("a", "Hi")]), template)["train"]) == [" Hi;<end>"]


def test_a_template_that_rewrites_earlier_turns_gives_each_answer_its_own_row(tmp_path, load):
    template = CHATML.replace("m.content", "(m.content if loop.last else m.content.split('</think>')[-1])")
    lines = [{"messages": turns("a", "hm</think>A") + turns("b", "so</think>B")}] * 2
    data = load(write_lines(tmp_path / "a.jsonl", lines), template, val_fraction=0.5)
    assert counted(data["train"]) == counted(data["val"]) == ["hm</think>A<end>\n", "so</think>B<end>\n"]
    assert "hm" not in texts(data["train"])[1]


FORGETFUL = CHATML.replace("m.content", "m.content.split('</think>')[-1]")


def thinking(template):
    return template.replace("'<start>assistant\\n'", "'<start>assistant\\n<think>\\n'")


@pytest.mark.parametrize(
    ("template", "answer", "expected"),
    [
        (thinking(FORGETFUL), {"content": "<think>\nhm</think>A"}, "<think>\n[hm</think>A"),
        (thinking(FORGETFUL), {"content": "A</think>A"}, "<think>\n[A</think>A"),
        (FORGETFUL, {"content": "<think>hm</think>A"}, "[<think>hm</think>A"),
        (thinking(FORGETFUL), {"content": "A", "reasoning_content": "hm"}, "<think>\n[hm\n</think>\n\nA"),
        (CHATML.replace("m.content", "m.get('thinking', '') + m.content"), {"content": "A", "reasoning": "hm"}, "[hmA"),
        (thinking(CHATML), {"content": "d"}, "[d"),
        (thinking(CHATML), {"content": "<the end>"}, "[<the end>"),
    ],
)
def test_an_answer_counts_whole_with_its_reasoning(tmp_path, load, template, answer, expected):
    messages = [turns("a", "")[0], {"role": "assistant", **answer}]
    rows = load(write_lines(tmp_path / "a.jsonl", [{"messages": messages}]), template)["train"]
    assert texts(rows) == [f"<start>user\na<end>\n<start>assistant\n{expected.replace('[', '')}<end>\n"]
    assert counted(rows) == [expected.partition("[")[2] + "<end>\n"]


def test_each_answer_follows_the_system_message_as_generation_shows_it(tmp_path, load):
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content * loop.last + m.content }}]"
        "{% else %} {{ m.content }}<end>{% endif %}{% endfor %}"
    )
    path = write_lines(tmp_path / "a.jsonl", [{"system": "S:", "messages": turns("a", "A") + turns("b", "B")}])
    rows = load(path, template)["train"]
    assert (texts(rows), counted(rows)) == (["[S:a] A<end>", "[a] A<end>[S:b] B<end>"], [" A<end>", " B<end>"])


def test_an_answer_that_only_the_next_turn_ends_learns_that_turns_token(tmp_path, load):
    path = write_lines(tmp_path / "a.jsonl", [{"messages": turns("a", "A") + turns("b", "B")}])
    rows = load(path, CHATML.replace("<end>\\n", ""))["train"]
    assert counted(rows) == ["A<start>B<start>"] and TOKENIZER.decode(rows.info.end_token) == "<start>"


@pytest.mark.parametrize("written", ["'' + {}", "{} | string", "{} | tojson"])
def test_arguments_are_written_as_json_whichever_way_the_template_takes_them(tmp_path, load, written):
    template = SHOWING_CALLS.replace(
        "m.tool_calls[0].function.arguments | tojson", written.format("m.tool_calls[0].function.arguments")
    )
    rows = load(write_lines(tmp_path / "a.jsonl", [calling(city="Köln")]), template)["train"]
    assert counted(rows) == ['{"city": "Köln"}<end>\n']


def test_sharegpts_calls_are_read_and_none_is_dropped(tmp_path, load):
    def path(calls):
        talk = [{"from": "human", "value": "Rain?"}, {"from": "function_call", "value": json.dumps(calls)}]
        return write_lines(tmp_path / "a.jsonl", [{"conversations": talk}])

    call = {"name": "f", "arguments": {"a": 1}}
    assert counted(load(path(call), SHOWING_CALLS)["train"]) == ['{"a": 1}<end>\n']
    with pytest.raises(ConfigError, match="leaves out all but the first of an answer's tool_calls"):
        load(path([call, call]), SHOWING_CALLS)


HISTORY = [*turns("a", "rude"), turns("b", "")[0]]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": HISTORY, "chosen": {"from": "gpt", "value": "B"}, "rejected": {"from": "gpt", "value": "X"}},
        {"prompt": HISTORY, "chosen": turns("", "B")[1:], "rejected": turns("", "X")[1:]},
        {"prompt": "b", "chosen": [*HISTORY, turns("", "B")[1]], "rejected": [*HISTORY, turns("", "X")[1]]},
        {"messages": [*HISTORY, turns("", "X")[1]], "chosen": "B", "rejected": "X"},
        {"instruction": "b", "history": [["a", "rude"]], "chosen": "B", "rejected": "X"},
    ],
)
def test_a_preference_file_teaches_only_its_chosen_answers(tmp_path, load, row):
    rows = load(write_lines(tmp_path / "a.jsonl", [row]))["train"]
    assert texts(rows) == [TOKENIZER.apply_chat_template([*HISTORY, turns("", "B")[1]], tokenize=False)]
    assert counted(rows) == ["B<end>\n"] and "preference" in rows.info.summary


def test_answers_that_are_marked_as_bad_are_not_taught(tmp_path, load):
    def taught(labels, column="label", **keys):
        rows = [{"prompt": "a", "completion": str(number), column: label} for number, label in enumerate(labels)]
        return "".join(text[0] for text in counted(load(write_lines(tmp_path / "a.jsonl", rows), **keys)["train"]))

    assert taught([True, False, None]) == taught(["TRUE", "FALSE", ""], "kto_tag") == "02"
    assert taught([False, True], "liked", label="liked") == "1"
    assert taught([0, 1, 2]) == taught([0, 1, 1], label=None) == "012"
    with pytest.raises(ConfigError, match=r"line 1 has the label `0`, which may mark.*data\.label=null"):
        taught([0, 1])
    marked = [*turns("a", "")[:1], {"role": "assistant", "content": "X", "train": False}, *turns("b", "B")]
    assert counted(load(write_lines(tmp_path / "b.jsonl", [{"messages": marked}]))["train"]) == ["B<end>\n"]


@pytest.mark.parametrize("name", ["values", "starts", "tally.json", "tokenizer.json"])
def test_a_cache_that_was_cut_short_is_made_again(tmp_path, load, monkeypatch, name):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    load(path := write_chats(tmp_path / "a.jsonl"))
    [file] = (tmp_path / "tightfit").rglob(name)
    whole = file.read_bytes()
    file.write_bytes(whole[:20])
    assert counted(load(path)["train"]) == ANSWERS and file.read_bytes() == whole


def test_rows_that_datasets_holds_in_memory_are_read(load, monkeypatch):
    rows = datasets.Dataset.from_list([{"messages": turns(*pair)} for pair in PAIRS])
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: {"train": rows})
    assert not rows.cache_files and counted(load("someone/chats")["train"]) == ANSWERS


def test_the_summary_says_what_was_cut_and_dropped_and_marks_an_example(tmp_path, load):
    pairs = [("Hi.\x1b[2J", "Yes?"), ("a", "long " * 20), ("long " * 20, "lost"), ("unanswered", " ")]
    rows = load(write_chats(tmp_path / "a.jsonl", pairs), length=40)["train"]
    assert [len(row["labels"]) for row in rows] == [32, 40] and rows.info.lengths.tolist() == [32, 40]
    for fact in ("Read 4 rows", "1 cut", "2 dropped", "a.jsonl, line 3", "a.jsonl, line 4", r"\x1b[2J"):
        assert fact in rows.info.summary
    assert rows.info.summary.endswith(r"assistant\n[[Yes?<end>\n]]")


@pytest.mark.parametrize(("split", "batches"), [("train", 3), ("train", 40), ("train", None), ("val", None)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_largest_batch_is_as_wide_as_the_widest_that_is_read(tmp_path, load, split, batches, shuffle):
    sizes = [1] * 5 + [90] + [1] * 100 + [120] * 1030
    paths = [
        write_chats(tmp_path / name, [("a", "b" * n) for n in own])
        for name, own in (("a.jsonl", sizes), ("b.jsonl", [1, 200, 1]))
    ]
    reader = Reader(load(paths[0], val_path=paths[1])[split], 2, seed=0, shuffle=shuffle)
    read = reader.read(((0, index) for index in range(batches or -(-len(reader.dataset) // 2))), workers=0)
    [largest] = reader.largest_batch(batches)
    assert largest.dimensions == max(batch.dimensions for batch in read)


def test_packing_keeps_every_conversation_whole_with_its_own_positions(tmp_path, load):
    path = write_chats(tmp_path / "a.jsonl", PAIRS * 20)
    loose, packed = (load(path, length=200, pack=pack, val_fraction=0)["train"] for pack in (False, True))
    found = [
        TOKENIZER.decode(part)
        for row in pickle.loads(pickle.dumps(packed))
        for part in row["input_ids"].tensor_split((row["position_ids"] == 0).nonzero().flatten()[1:])
    ]
    assert sorted(found) == sorted(texts(loose))
    assert len(packed) <= 1.2 * loose.info.lengths.sum() / 200 and packed.info.lengths.max() <= 200


@pytest.mark.parametrize(("fraction", "held"), [(None, 2), (0, 0), (0.001, 1), (0.25, 10), (0.999, 39)])
def test_rows_are_held_out_and_never_trained_on(tmp_path, load, fraction, held):
    data = load(write_chats(tmp_path / "a.jsonl", [(n, n) for n in range(40)]), val_fraction=fraction)
    train, val = texts(data["train"]), texts(data.get("val", []))
    assert (len(val), len({*train, *val}), len(train)) == (held, 40, 40 - held)


def test_a_folder_gives_its_splits_and_skips_what_is_hidden(tmp_path, load):
    for name, pair in zip(("train/b.JSONL", "extra.json", "valid.jsonl", "test.jsonl"), PAIRS, strict=True):
        write_chats(tmp_path / name, [pair])
    write_chats(tmp_path / ".ipynb_checkpoints/train.jsonl")
    (tmp_path / "notes.xlsx").touch()
    data = load(tmp_path)
    assert (counted(data["train"]), counted(data["val"])) == (ANSWERS[1::-1], ANSWERS[2:3])
    assert "Not used: the split test, notes.xlsx." in data["train"].info.summary
    data = load(tmp_path, val_path=str(tmp_path / "extra.json"))
    assert (counted(data["train"]), counted(data["val"])) == (ANSWERS[:1], ANSWERS[1:2])


@pytest.mark.parametrize(
    "names",
    [
        ("training_data_train.jsonl", "training_data_valid.jsonl", "training_data_test.jsonl"),
        ("train/test_cases.csv", "val/training_questions.csv", "test/train.csv"),
        ("train_val.csv", "dev.csv", "test.csv"),
        ("trainset.csv", "devSet.csv", "myTestData.csv"),
        ("train/data.arrow", "validation/data.arrow", "train/cache-0123456789abcdef.arrow"),
    ],
)
def test_only_the_training_split_of_a_folder_is_trained_on(tmp_path, names):
    for name in names:
        write_lines(tmp_path / name, [])
    found = find_sources(tmp_path, None, None, None, wants_own_val=True)
    assert (found.train, found.val) == ([tmp_path / names[0]], [tmp_path / names[1]])


def test_a_name_on_the_hub_is_read_through_datasets(tmp_path, load, monkeypatch):
    """The library is real, and reads a folder in place of the hub."""
    write_chats(tmp_path / "repo/train.jsonl", PAIRS[:3])
    write_chats(tmp_path / "repo/validation.jsonl", PAIRS[3:])
    real, asked = datasets.load_dataset, []
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=r"someone/chats is no file or folder.*could not be loaded from the hub"):
        load("someone/chats")

    def from_folder(*arguments):
        asked.append(arguments)
        return real(str(tmp_path / "repo"), cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    data = load("someone/chats", subset="en")
    assert (counted(data["train"]), counted(data["val"]), asked) == (
        ANSWERS[:3],
        ANSWERS[3:],
        [("someone/chats", "en")],
    )


def test_tokens_are_made_again_only_when_their_file_or_template_changes(tmp_path, load, monkeypatch):
    real, reads = corpus.read_records, []
    monkeypatch.setattr(corpus, "read_records", lambda *arguments: reads.append(1) or real(*arguments))
    path = write_chats(tmp_path / "a.jsonl", [("a", "A")])
    assert counted(load(path)["train"]) == counted(load(path)["train"]) and len(reads) == 1
    assert counted(load(write_chats(Path(path), [("a", "B")]))["train"]) == ["B<end>\n"]
    assert texts(rows := load(path, None, template="plain")["train"]) == ["User:\na\n\nAssistant:\nB<end>"]
    assert (Path(rows.info.tokenizer) / "chat_template.jinja").read_text() == chat.PLAIN_TEMPLATE


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"text": "a"}, {}, "line 1 has the columns text. data=chat needs"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, {}, "line 1: the role narrator is not known"),
        ({"messages": [{"role": "user", "text": "a"}]}, {}, "line 1: a message needs role and content"),
        ({"messages": turns([{"type": "image"}], "a")}, {}, "line 1: only text"),
        ({"messages": "hello"}, {}, "line 1: messages is neither"),
        ({"prompt": str(turns("a", "")[:1]), "completion": "b"}, {}, "line 1: prompt is neither"),
        (calling(a=1), {}, "line 1: the chat template leaves out tool_calls"),
        (
            {"messages": [turns("a", "")[0], {"role": "tool", "content": "wet"}, turns("", "b")[1]]},
            {"own_template": CHATML.replace("in messages", "in messages if m.role != 'tool'")},
            "line 1: the chat template leaves out tool messages",
        ),
        (
            {"messages": turns("a", "b")},
            {"own_template": CHATML.replace("m.content", "m.content | map(attribute='text') | join")},
            "line 1: the chat template leaves out assistant messages",
        ),
        ({"messages": []}, {}, "has no row to use"),
        ({"messages": turns(None, "a")}, {}, "1 without a question or an answer"),
        ({"messages": [{"role": "assistant", "tool_calls": 1}]}, {}, "line 1: tool_calls must be a list"),
        ({"prompt": "", "completion": "a"}, {}, "1 without a question or an answer"),
        ({"messages": turns("a", "b")}, {"own_template": None}, "no chat template. Choose"),
        ({"messages": turns("a", "b")}, {"own_template": "{{ raise_exception('No.') }}"}, "line 1: the chat template"),
        ({}, {"val_path": "b.jsonl", "val_fraction": 0.1}, "Remove one"),
        ({}, {"subset": "en"}, "data.subset=en is for a data set on the hub"),
        ({}, {"split": "sft"}, "data.split=sft is not known"),
        ({}, {"encoding": "klingon"}, "data.encoding=klingon"),
        ({}, {"task": "masked_lm"}, "model.task=causal_lm"),
        ({}, {"val_path": "missing.jsonl"}, "missing.jsonl does not exist"),
    ],
)
def test_bad_input_is_named(tmp_path, load, row, keys, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(write_lines(tmp_path / "a.jsonl", [row]), **keys)
