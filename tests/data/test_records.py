"""Files as people save them give the rows of a clean one, or a message that names the place."""

import csv
import gzip
import io
import json
import re
import tracemalloc
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest
from toy_chats import PAIRS

from tightfit.engine.data import records
from tightfit.engine.data.files import encoding_of
from tightfit.engine.data.records import Columns, read_records
from tightfit.engine.spec.errors import ConfigError

COLUMNS = Columns((("prompt", "completion"),), (), "Rename them.")
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=PAIRS, header=("prompt", "completion"), **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def read(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    found = read_records(path, encoding_of(path), COLUMNS)
    return [tuple(record.text(record.fields[name], name) for name in ("prompt", "completion")) for record in found]


FORMS = {
    "windows.jsonl": (LINES.replace("\n", "\r\n") + "\r\n").encode("utf-8-sig"),
    "powershell.jsonl": LINES.encode("utf-16"),
    "joined.jsonl": "".join(f"\ufeff{line}\n" for line in LINES.splitlines()),
    "mac.jsonl": unicodedata.normalize("NFD", LINES),
    "array.jsonl": json.dumps(ROWS),
    "indented.JSON": json.dumps(ROWS, indent=2),
    "indented objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "cut from an array.jsonl": LINES.replace("\n", ",\n"),
    "wrapped and indented.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "no mark.jsonl": LINES.encode("utf-16-le"),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "excel.csv": table(header=("Prompt ", "Completion"), delimiter=";").replace("\n", "\r\n").encode("utf-8-sig"),
    "old excel.csv": table().replace("\n", "\r\n").encode("cp1252"),
    "unicode text.tsv": table(delimiter="\t").encode("utf-16"),
    "old mac.csv": table().replace("\n", "\r"),
    "titled.csv": "sep=;\nOur chats, exported today\n\n" + table(delimiter=";") + ";;\n \n",
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined.csv": table(PAIRS[:2]) + table(PAIRS[2:]),
    "joined from excel.csv": "\ufeff" + table(PAIRS[:2]) + "\ufeff" + table(PAIRS[2:], quoting=csv.QUOTE_ALL),
    "joined and retyped.csv": table(PAIRS[:2]) + table(PAIRS[2:], ("Prompt", "Completion ")),
    "wider.csv": table([(1, a, q, "") for q, a in PAIRS], ("id", "completion", "prompt", "")),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, monkeypatch, name):
    monkeypatch.setattr(records, "_BLOCK_CHARACTERS", 7)
    assert read(tmp_path, name, FORMS[name]) == PAIRS


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Привет, как дела", "cp1251"), ("こんにちは世界", "cp932"), ("é ~{ab~} \x1b[31m\0", "utf-8"), ("👨‍🔬", "utf-8")],
)
def test_the_encoding_is_judged_where_a_long_file_leaves_ascii(tmp_path, text, encoding):
    rows = [("plain " * 50, "words")] * 1000 + [(text, "last")]
    assert read(tmp_path, "a.csv", table(rows).encode(encoding)) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '{"prompt": "cut sh\n' + LINES, "a.jsonl, line 5 is not valid JSON"),
        ("a.jsonl", '\n{"prompt": "a", "completion": "b"\n' + LINES, "a.jsonl, line 2 is not valid JSON"),
        ("a.json", json.dumps(ROWS, indent=2).replace('"42"', "'42'"), "line 10, row 3 is not valid JSON"),
        ("a.json", json.dumps(ROWS)[:-1], "without its closing ]"),
        ("a.jsonl", LINES + '{"ask": 1, "reply": 2}', "line 5 has the columns ask, reply. Rename them."),
        ("a.jsonl", '{"prompt": "\\ud83d", "completion": ""}', "line 1: prompt has a broken character"),
        ("a.jsonl", '{"prompt": ' + "[" * 100_000, "line 1 is nested too deeply"),
        ("a.jsonl", '{"prompt": "' + "x" * 400_000, "line 1: a row is longer"),
        (
            "a.jsonl",
            LINES.encode() + b'{"prompt": "it\x92s", "completion": ""}',
            "line 5: prompt has a broken character",
        ),
        ("a.jsonl", '"text"', "line 1: a row must be an object"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "a.jsonl.gz cannot be read"),
        ("a.csv", table() + "yes, really,b\n", "a.csv, line 7 has 3 fields where the header has 2"),
        ("a.csv", table() + '"never closed,b\nc,d\n', "a.csv, line 7 is not valid CSV"),
        ("a.csv", table(header=("ask", "reply"), delimiter=";"), "has the columns ask, reply."),
        ("a.csv", table(header=("prompt", "completion", "Prompt")), "two columns named prompt"),
        ("a.json", '[{"prompt": "' + "x" * 400_000, "row 1: a row is longer"),
        ("a.json", '[{"prompt": "\\ud83d!", "completion": ""}]', "row 1: prompt has a broken character"),
        ("a.csv", "Hello?,Yes.\nBye.,Bye.\n", "the file has no header"),
        ("a.csv", "", "a.csv is empty"),
        ("a.parquet", "text", "a.parquet cannot be read"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_its_line(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(records, "ROW_CHARACTERS", 200_000)
    with pytest.raises(ConfigError, match=re.escape(message)):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    "rows",
    [
        [('"Soon" is what you said', "cross"), ("No rush", "calm")],
        [('"Late again', "cross"), ("No rush", "calm"), ('It was only 12"', "cross")],
        [("cross", '"Late again'), ("calm", '"No rush"'), ("cross", 'It was only 12"')],
    ],
)
def test_a_tsv_keeps_its_quotes_whether_or_not_it_was_written_with_quoting(tmp_path, rows):
    assert read(tmp_path, "a.tsv", "prompt\tcompletion\n" + "".join(f"{a}\t{b}\n" for a, b in rows)) == rows
    for more in ([], [("two\nlines", "a\ttab"), ("x", "two\nlines")]):
        assert (
            read(tmp_path, "a.tsv.gz", gzip.compress(table(rows + more, delimiter="\t").encode("utf-16")))
            == rows + more
        )


@pytest.mark.parametrize("rows", [[("a line\n", "x")], [("x", "a line\n")], [("x", 'He said:\n"Go" and left')]])
def test_a_quoted_tsv_may_have_a_quote_at_the_start_of_a_line(tmp_path, rows):
    assert read(tmp_path, "a.tsv", table(rows, delimiter="\t")) == rows


def test_parquet_gives_its_rows_or_its_columns(tmp_path):
    def parquet(rows):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
        return file.getvalue()

    assert read(tmp_path, "a.parquet", parquet(ROWS * 100)) == PAIRS * 100
    with pytest.raises(ConfigError, match="has the columns ask, prompt"):
        read(tmp_path, "a.parquet", parquet([{"ask": 1, "prompt": ""}]))


def test_an_array_on_one_line_is_not_held_in_memory(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([{"prompt": "x" * 4000, "completion": ""}] * 2000))
    tracemalloc.start()
    count = sum(1 for _ in read_records(path, "utf-8", COLUMNS))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2000 and peak < path.stat().st_size / 8


@pytest.mark.parametrize("kind", [pyarrow.large_string(), pyarrow.dictionary(pyarrow.int8(), pyarrow.string())])
@pytest.mark.parametrize("compression", ["zstd", "gzip"])
def test_parquet_as_other_tools_write_it_gives_the_same_rows(tmp_path, kind, compression):
    prompts, completions = (pyarrow.array(column, kind) for column in zip(*PAIRS, strict=True))
    columns = {"__index_level_0__": range(len(PAIRS)), "Completion ": completions, "PROMPT": prompts}
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO(), row_group_size=3, compression=compression)
    assert read(tmp_path, "part-0.snappy.PARQUET", file.getvalue()) == PAIRS


def test_arrows_file_format_gives_its_rows(tmp_path):
    rows = pyarrow.Table.from_pylist(ROWS)
    with pyarrow.ipc.new_file(file := io.BytesIO(), rows.schema) as writer:
        writer.write_table(rows, max_chunksize=3)
    assert read(tmp_path, "a.arrow", file.getvalue()) == PAIRS
