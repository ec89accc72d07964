"""Text as fixed-length rows of tokens: bytes, or the tokens of a Hugging Face tokenizer."""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

import numpy
from torch.utils.data import Dataset

from ..memory.process import trim_heap
from ..spec.errors import ConfigError
from ..spec.text import open_text, reading
from ..tasks.language import CausalLM
from ..tasks.task import Encoded, Task
from .checks import require_counts, require_fractions
from .corpus import Corpus, Files, counted, listed, records_in
from .files import TABLE_KINDS, encoding_of, kind_of
from .info import DataInfo, Saved
from .records import BROKEN_CHARACTER, ROW_CHARACTERS, Columns, Record, folded, read_records, shown
from .sources import Selection
from .store import FileArray, Tally
from .tokenizer import Tokens, context_for, keep_files, load_tokenizer
from .tokens import CausalRows, MaskedRows, NextTokenRows, Span
from .unlabelled import Unlabelled, texts_to_predict

TASKS = ("next_token", "causal_lm", "masked_lm")
# A tokenizer takes a few hundred bytes per character while it works, so it gets the text in pieces.
PIECE_CHARACTERS = 1 << 14
USUAL_VAL_FRACTION = 0.01
_PROSE_KINDS = (".txt", ".text", ".md", ".markdown", ".rst")


def pydoc(
    length: int | None = None,
    task: str | None = "next_token",
    tokenizer: str | None = None,
    vocabulary: int | None = None,
    val_fraction: float = USUAL_VAL_FRACTION,
) -> dict[str, Dataset]:
    """The language reference that ships inside Python: about half a megabyte of English."""
    from pydoc_data.topics import topics

    require_fractions("data", val_fraction=val_fraction)
    task = task or CausalLM.name
    encoder, length = _tokenizer(tokenizer, length, task, vocabulary)
    # Several topics repeat one text, which would put training text into the validation set.
    texts = dict.fromkeys(text for _, text in sorted(topics.items()))
    tokens = numpy.concatenate([_encode(text, encoder) for text in texts]).astype(_dtype(encoder))
    datasets = _datasets({"Python's documentation": tokens}.items(), length, task, encoder, val_fraction)
    del encoder  # or its tables would count against the budget for the whole run
    trim_heap()
    return datasets


def files(
    path: str | None,
    length: int | None = None,
    task: str | None = "next_token",
    tokenizer: str | None = None,
    vocabulary: int | None = None,
    val_fraction: float | None = None,
    pattern: str | None = None,
    *,
    text: str | None = "text",
    add_tokens: Tokens = None,
    val_path: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
    saved: Saved | None = None,
) -> dict[str, Dataset] | Unlabelled:
    """Text files, and the column ``text`` of tables, in order of name. Without ``text``, every file is plain text."""
    advice = f"data=text reads the column data.text={text}. Name another, or set it to null to read the file as it is."
    columns = None if text is None else Columns(((folded(text),),), (), advice)
    task = task or CausalLM.name
    if saved and saved.predicts:
        if task != CausalLM.name or tokenizer is None:
            raise ConfigError("launch predict continues a text only with a Hugging Face model of model.task=causal_lm.")
        source = partial(Corpus, path, None, 0, subset, split, encoding)
        return _to_continue(saved, source, columns or Columns((("text",),), (), advice))
    selection = Selection(partial(_choose, pattern, columns), "a text file, a table or a folder", pattern is None)
    corpus = Corpus(path, val_path, val_fraction, subset, split, encoding, selection)
    encoder, length = _tokenizer(tokenizer, length, task, vocabulary, add_tokens)
    folders = corpus.prepare(partial(_write, encoder, columns), ["text", encoder and keep_files(encoder).name, text])
    streams = [FileArray(folder / "tokens", _dtype(encoder)) for folder in folders]
    share = USUAL_VAL_FRACTION if val_fraction is None else val_fraction
    named = zip((path, val_path or f"The validation split of {path}"), streams, strict=False)
    size = counted(sum(map(len, streams)), "byte" if encoder is None else "token")
    names = listed([shown(file.name) for file in corpus.files])
    notes = [*corpus.notes(), f"Read {size} of text from {counted(len(corpus.files), 'file')}: {names}."]
    datasets = _datasets(named, length, task, encoder, share, notes)
    del encoder
    trim_heap()
    return datasets


def _to_continue(saved: Saved, source: Callable[[], Corpus], columns: Columns) -> Unlabelled:
    """For ``launch predict``."""
    [name], tokenizer = columns.names, load_tokenizer(saved.folder)
    task = CausalLM(DataInfo(task=CausalLM.name))
    task.tokenizer = tokenizer

    def read(record: Record) -> Encoded | None:
        text = record.text(record.fields[name], name)
        return Encoded(text, _encode(text, tokenizer).tolist()) if text.strip() else None

    return texts_to_predict(task, saved.prompt, source, columns, read)


def _choose(pattern: str | None, columns: Columns | None, key: str, root: Path, found: list[Path]) -> list[Path]:
    if not root.is_dir():
        return found
    if pattern is not None:
        glob = str(pattern).lower().removeprefix("**/")
        chosen = [file for file in found if PurePath(str(file.relative_to(root)).lower()).match(glob)]
    else:
        prose = {file for file in found if kind_of(file) in _PROSE_KINDS}
        about = {file for file in prose if file.name.upper().startswith(("README", "LICENSE"))}
        tables = {file for file in found if columns and kind_of(file) in TABLE_KINDS}
        if columns and prose - about:  # Then a table without the column is an index or the like.
            tables = {file for file in tables if _has_columns(file, columns)}
        taken = tables | (prose - about) if tables else prose
        chosen = [file for file in found if file in taken]
    if not chosen:
        wanted = pattern or f"{', '.join(_PROSE_KINDS)} or table"
        raise ConfigError(f"{key}: {root} holds no {wanted} files. Set data.pattern to match your files.")
    return chosen


def _has_columns(file: Path, columns: Columns) -> bool:
    try:
        return any(read_records(file, encoding_of(file), columns))
    except ConfigError:
        return False


def _is_table(file: Path, encoding: str) -> bool:
    """By its name or, for JSON Lines that an editor saved as text, by its first line."""
    if kind_of(file) in TABLE_KINDS or not file.is_file():
        return kind_of(file) in TABLE_KINDS
    with reading(file), open_text(file, encoding) as stream:
        try:
            return stream.read(1) == "{" and bool(json.loads("{" + stream.readline(ROW_CHARACTERS)))
        except (ValueError, RecursionError):
            return False


def _write(tokenizer: Any, columns: Columns | None, files: Files, tally: Tally, folder: Path) -> None:
    dtype = _dtype(tokenizer)
    with (folder / "tokens").open("wb") as stream:
        for file, encoding in files:
            if columns and _is_table(file, encoding):
                pieces = _column_tokens(file, encoding, columns, tokenizer, tally)
            else:
                pieces = _file_tokens(file, encoding, tokenizer)
            stream.writelines(tokens.astype(dtype).tobytes() for tokens in pieces)


def _file_tokens(file: Path, encoding: str, tokenizer: Any) -> Iterator[numpy.ndarray]:
    with reading(file), open_text(file, encoding) as stream:
        for piece in _pieces(stream):
            if BROKEN_CHARACTER.search(piece):
                raise ConfigError(
                    f"{file} is not text in {encoding}. Name its encoding in data.encoding, or leave it out."
                )
            yield _encode(piece, tokenizer)


def _column_tokens(
    file: Path, encoding: str, columns: Columns, tokenizer: Any, tally: Tally
) -> Iterator[numpy.ndarray]:
    """Each row is a document, ended by the tokenizer's end token or else by a blank line."""
    [name], end = columns.names, getattr(tokenizer, "eos_token_id", None)
    ending = _encode("\n\n", tokenizer) if end is None else numpy.array([end])
    for record in records_in([(file, encoding)], columns, tally):
        text = record.text(record.fields[name], name)
        if not text.strip():
            tally.drop("without a text", record.place)
            continue
        tally.kept += 1
        yield from (_encode(piece, tokenizer) for piece in _pieces(io.StringIO(text)))
        yield ending


def _pieces(stream: IO[str]) -> Iterator[str]:
    while piece := stream.read(PIECE_CHARACTERS):
        yield piece + stream.readline(PIECE_CHARACTERS)


def _datasets(
    streams: Iterable[tuple[object, Any]],
    length: int,
    task: str,
    tokenizer: Any,
    val_fraction: float,
    notes: Sequence[str] = (),
) -> dict[str, Dataset]:
    """From the tokens to train on and, if any, those to validate on, each with the name of its source."""
    spans = []
    for name, tokens in streams:
        if len(tokens) <= length:
            raise ConfigError(
                f"{name} has {len(tokens)} tokens, too few for a row of data.length={length}. "
                "Add text or lower data.length."
            )
        spans.append(Span(tokens, 0, len(tokens)))
    tokens, total = spans[0].tokens, spans[0].stop
    cut = total - max(int(total * val_fraction), length + 1)
    if len(spans) == 1 and val_fraction and cut > length:
        spans = [Span(tokens, 0, cut), Span(tokens, cut, total)]
    splits = zip(("train", "val"), spans, strict=False)
    datasets: dict[str, Any] = {split: _rows(span, length, task, tokenizer, split == "val") for split, span in splits}
    datasets["train"].info = DataInfo(
        summary=_summary(notes, datasets, length, tokenizer) if notes else "",
        task="" if task == "next_token" else task,
        tokenizer=getattr(tokenizer, "name_or_path", None),
        context=length,
    )
    return datasets


def _summary(notes: Sequence[str], datasets: dict[str, Any], length: int, tokenizer: Any) -> str:
    validating = f"{len(datasets['val']):,}" if "val" in datasets else "none"
    first = datasets["train"].row(0).tolist()
    start = bytes(first).decode(errors="ignore") if tokenizer is None else tokenizer.decode(first)
    sizes = f"Training on {counted(len(datasets['train']), 'row')} of {length} tokens, validating on {validating}."
    return "\n".join([*notes, sizes, f"The first row is:\n  {shown(start, 200)}"])


def _tokenizer(
    name: str | None, length: int | None, task: str, vocabulary: int | None, add_tokens: Tokens = None
) -> tuple[Any, int]:
    """With the tokens per row. The tokenizer is None for bytes. ``vocabulary`` is how many tokens the model knows."""
    if task not in TASKS:
        raise ConfigError(
            f"Plain text has no labels for task={task}. Set data.task to one of {', '.join(TASKS)}, "
            "or pick other data with data=NAME."
        )
    if add_tokens and name is None:
        raise ConfigError("data.add_tokens needs a tokenizer, and this job reads bytes. Set data.tokenizer.")
    tokenizer = None if name is None else load_tokenizer(name, add_tokens)
    if task == "masked_lm" and getattr(tokenizer, "mask_token_id", None) is None:
        raise ConfigError(f"data.task=masked_lm needs a tokenizer with a mask token, not data.tokenizer={name}.")
    length = context_for(tokenizer, length, Task.context, least=3 if task == "masked_lm" else 2)
    needed = 256 if tokenizer is None else len(tokenizer)
    if vocabulary is not None:
        require_counts("data", vocabulary=vocabulary)
        if vocabulary < needed:
            raise ConfigError(
                f"The text has {needed} kinds of token, more than {vocabulary}. Set model.vocabulary={needed}."
            )
    return tokenizer, length


def _rows(span: Span, length: int, task: str, tokenizer: Any, fixed: bool) -> Dataset:
    if task == "next_token":
        return NextTokenRows(span, length)
    if task == "causal_lm":
        return CausalRows(span, length)
    ends = (tokenizer.cls_token_id, tokenizer.sep_token_id)
    return MaskedRows(span, length, tokenizer.mask_token_id, len(tokenizer), None if None in ends else ends, fixed)


def _encode(text: str, tokenizer: Any) -> numpy.ndarray:
    if tokenizer is None:
        return numpy.frombuffer(text.encode(), numpy.uint8)
    return numpy.array(tokenizer.encode(text, add_special_tokens=False, verbose=False), numpy.int32)


def _dtype(tokenizer: Any) -> str:
    """The narrowest that holds every token."""
    return "u1" if tokenizer is None else "<u2" if len(tokenizer) <= 1 << 16 else "<i4"
