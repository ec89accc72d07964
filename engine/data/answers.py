"""Encode conversations by the tokenizer's own template, and mark the tokens of their answers.

In a sequence, a token that counts in the loss is stored as it is, and any other as its complement, which is negative.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy

from ..spec.errors import ConfigError
from .conversations import is_preference, read_conversation
from .corpus import CHARACTERS_PER_TOKEN, in_groups
from .labels import label_name
from .records import Record, folded, shown
from .store import Tally
from .templates import Rendering, Template, shared

_SHOWN_PARTS, _SHOWN_CHARACTERS = 6, 400
# Labels that may be verdicts on the answers, or may be classes.
_MAYBE_BAD = {"0", "-1", "no", "bad", "rejected", "undesirable", "thumbs_down"}
_MAYBE_GOOD = {"1", "yes", "good", "chosen", "desirable", "thumbs_up", "true", ""}


def tokens_of(sequence: numpy.ndarray) -> numpy.ndarray:
    return numpy.maximum(sequence, ~sequence)


def encode_chats(
    tokenizer: Any, length: int, verdicts: tuple[str, ...], records: Iterator[Record], tally: Tally
) -> Iterator[list[numpy.ndarray]]:
    """The sequences of each conversation that has an answer in its first ``length`` tokens.

    ``verdicts`` are the columns that may mark an answer as bad.
    """
    template = Template(tokenizer)

    def render(record: Record) -> tuple[Record, list[Rendering]]:
        if is_preference(record):
            tally.notes.setdefault(
                "Of a preference pair, only the chosen answer is trained on (data=preference uses both)", record.place
            )
        return record, template.render(read_conversation(record), length * CHARACTERS_PER_TOKEN, tally.notes)

    records = _without_bad_answers(records, verdicts, tally)
    for group in in_groups(map(render, records), lambda item: sum(len(rendering.text) for rendering in item[1])):
        for record, renderings in group:
            for rendering in renderings:
                record.text(rendering.text, "the conversation")  # tools and names reach it unchecked
        encoded = encode_renderings(tokenizer, [rendering for _, renderings in group for rendering in renderings])
        for record, renderings in group:
            whole = list(itertools.islice(encoded, len(renderings)))
            kept = [sequence[:length] for sequence in whole if (sequence[:length] >= 0).any()]
            if not kept:
                reason = f"with no answer in the first {length} tokens, which model.context or data.length sets"
                tally.drop(reason if renderings else "without a question or an answer", record.place)
                continue
            tally.cut += renderings[-1].is_cut or any(len(sequence) > length for sequence in whole)
            tally.largest_token = max(tally.largest_token, *(int(tokens_of(sequence).max()) for sequence in kept))
            tally.example = tally.example or (
                f"The loss counts the tokens in [[ ]], as in {record.place}:\n  {example_of(tokenizer, kept[0])}"
            )
            yield kept


def _without_bad_answers(records: Iterator[Record], columns: tuple[str, ...], tally: Tally) -> Iterator[Record]:
    """KTO's files hold answers to imitate and answers to avoid, told apart by true and false."""
    doubt, has_classes = None, False
    for record in records:
        column = next((name for name in columns if name in record.fields), "")
        value = record.fields.get(column)
        verdict = "" if value is None else folded(label_name(value))
        answers = (record.fields.get(name) for name in ("completion", "response", "output", "answer"))
        if verdict == "false" and not any(folded(answer).rstrip(".") in ("false", "no") for answer in answers):
            tally.drop(f"with an answer that {column} marks as bad", record.place)
            continue
        if verdict in _MAYBE_BAD or verdict == "false":
            doubt = doubt or f"{record.place} has the {column} `{shown(value)}`"
        else:
            has_classes |= verdict not in _MAYBE_GOOD
        yield record
    if doubt and not has_classes:
        raise ConfigError(
            f"{doubt}, which may mark its answer as bad or may be a class. To train on every answer, set "
            "data.label=null. Otherwise remove the bad rows, or write the column as true and false."
        )


def encode_renderings(tokenizer: Any, renderings: list[Rendering]) -> Iterator[numpy.ndarray]:
    if not renderings:
        return
    has_offsets = getattr(tokenizer, "is_fast", False)
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    batch = tokenizer([rendering.text for rendering in renderings], return_offsets_mapping=has_offsets, **options)
    for row, rendering in enumerate(renderings):
        tokens = numpy.array(batch["input_ids"][row], numpy.int32)
        marks = list(itertools.chain(*rendering.spans))
        # A token that joins the end of a prompt to the start of its answer belongs to the answer.
        if has_offsets:
            bounds = numpy.searchsorted([end for _, end in batch["offset_mapping"][row]], marks, side="right").tolist()
        else:
            starts = tokenizer([rendering.text[:mark] for mark in marks], **options)["input_ids"]
            bounds = [shared(start, batch["input_ids"][row]) for start in starts]
        sequence = ~tokens
        for start, end in zip(bounds[::2], bounds[1::2], strict=True):
            sequence[max(start, 1) : end] = tokens[max(start, 1) : end]  # nothing predicts the first token
        yield sequence


def example_of(tokenizer: Any, sequence: numpy.ndarray) -> str:
    """Its text, with the tokens that count in [[ ]]."""
    parts = numpy.split(sequence, numpy.flatnonzero(numpy.diff(sequence >= 0)) + 1)
    texts = [shown(tokenizer.decode(tokens_of(part).tolist()), _SHOWN_CHARACTERS) for part in parts[:_SHOWN_PARTS]]
    marked = "".join(f"[[{text}]]" if number % 2 else text for number, text in enumerate(texts))
    return marked + " ..." * (len(parts) > _SHOWN_PARTS)
