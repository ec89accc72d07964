"""A tag for each word, such as the named entity that it is part of. A word's first token carries its tag."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy
import torch

from ..data.labels import class_number, label_name
from ..data.lists import read_list
from ..data.records import Record
from ..data.store import Tally
from ..data.tokens import IGNORED
from ..spec.errors import ConfigError
from .classification import ClassifyingTable
from .task import Encoded, Ratios, logits_of

_OUTSIDE = "O"
# B-PER, or PER-B as some corpora have it. M is BMES's word for I.
_PART_OF_ENTITY = re.compile(r"([BIMESLU])(?:[-_](.+))?|(.+)[-_]([BIMESLU])")


class TokenClassification(ClassifyingTable):
    name, head, peft_type = "token_classification", "ForTokenClassification", "TOKEN_CLS"
    # Or a byte-level tokenizer would glue the words together, unlike any text that the model has seen.
    tokenizer_options: ClassVar[Mapping[str, Any]] = {"add_prefix_space": True}

    def read_text(self, record: Record, column: str) -> Any:
        words = read_list(record, column, str.split) or []
        return words if "".join(words).strip() else []

    def read_label(self, record: Record, column: str, text: Any, tally: Tally) -> Any:
        names = [label_name(tag) for tag in read_list(record, column, str.split) or []]
        if names and (len(names) != len(text) or not all(names)):
            raise record.error(
                f"it has {len(text)} words and {sum(map(bool, names))} tags. Give each word one tag in {column}, "
                "as a list or between spaces."
            )
        return [class_number(name, record, column, tally) for name in names] or None

    def classes(self, tally: Tally, own: Sequence[str], stored: Sequence[str]) -> tuple[str, ...]:
        names = super().classes(tally, own, stored)
        if all(map(str.isdecimal, names)):
            note = "Entities are not scored until data.labels=[O,B-PER,...] names the tags. They are numbers"
            tally.notes[note] = next(iter(tally.classes.values()))
        return names

    def tokenize(self, texts: Sequence[Any]) -> list[Encoded]:
        if not getattr(self.tokenizer, "is_fast", False):
            raise ConfigError("This tokenizer cannot tell which word a token is from. Choose another model to tag.")
        context = self.info.context
        starts = [words[: 2 * context] for words in texts]
        batch = self.tokenizer(starts, is_split_into_words=True, truncation=True, max_length=context)
        return [
            Encoded(words, own.ids, bool(own.overflowing) or len(words) > len(start), own.word_ids)
            for words, start, own in zip(texts, starts, batch.encodings, strict=True)
        ]

    def target(self, label: Any, encoded: Encoded, tally: Tally) -> Sequence[int]:
        tags = {at: label[word] for word, at in _first_tokens(encoded).items()}
        return [tags.get(at, IGNORED) for at in range(len(encoded.tokens))]

    def labels(self, target: numpy.ndarray, code: Any) -> dict[str, Any]:
        return {"labels": torch.from_numpy(numpy.where(target == IGNORED, IGNORED, code[target.clip(0)]))}

    def collate_labels(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return {"labels": self.padded([row["labels"] for row in rows], IGNORED)}

    @property
    def metrics(self) -> tuple[str, ...]:
        """Tags that mark no entities, such as parts of speech, are scored as any classes are."""
        tags = [tag.upper() for tag in self.outputs]
        has_entities = _OUTSIDE in tags or all(map(_PART_OF_ENTITY.fullmatch, tags))
        return ("f1", "precision", "recall") if has_entities else ()

    def measure(self, output: Any, batch: Any) -> Ratios:
        """An entity is right if its first word, its last word and its type are, as in CoNLL-2003."""
        if not self.metrics:
            return {}
        right = guessed = true = 0
        choices = logits_of(output)[..., : len(self.outputs)].argmax(-1)
        for row in zip(choices.tolist(), batch["labels"].tolist(), strict=True):
            words = [pair for pair in zip(*row, strict=True) if pair[1] != IGNORED]
            ours, theirs = (entities([self.outputs[pair[side]] for pair in words]) for side in (0, 1))
            right, guessed, true = right + len(ours & theirs), guessed + len(ours), true + len(theirs)
        return {"f1": (2 * right, guessed + true), "precision": (right, guessed), "recall": (right, true)}

    def read_input(self, record: Record, column: str) -> Encoded | None:
        encoded = super().read_input(record, column)
        return encoded and encoded._replace(is_cut=False)  # ``predict`` goes on to the words that do not fit

    def predict(self, model: Any, inputs: Sequence[Encoded]) -> list[tuple[Any, ...]]:
        """The tags between spaces, and the probability of the least certain one."""
        tagged = [self._tag(model, own, logits) for own, logits in zip(inputs, self.logits(model, inputs), strict=True)]
        return [(" ".join(tag for tag, _ in row), min(score for _, score in row)) for row in tagged]

    def _tag(self, model: Any, encoded: Encoded, logits: torch.Tensor) -> list[tuple[Any, ...]]:
        """Every word gets a tag. Those that did not fit in the row go through the model in further rows."""
        tagged: list[tuple[Any, ...]] = []
        unseen = (_OUTSIDE if _OUTSIDE in self.outputs else self.outputs[0], 0.0)  # for a word that gives no token
        while True:
            size = len(encoded.tokens)
            each = self.likeliest(logits[-size:] if self.info.padding_side == "left" else logits[:size])
            firsts = _first_tokens(encoded)
            count = max(firsts, default=0) + 1
            tagged += [each[firsts[word]] if word in firsts else unseen for word in range(count)]
            rest = encoded.text[count:]
            if not rest or not _first_tokens(encoded := self.tokenize([rest])[0]):
                return tagged + [unseen] * len(rest)
            [logits] = self.logits(model, [encoded])


def entities(tags: Sequence[str]) -> set[tuple[int, int, str]]:
    """The first word, last word and type of each, from tags in the IO, IOB1, IOB2, IOBES, BILOU or BMES scheme."""
    found: list[tuple[int, int, str]] = []
    open_type = None
    for at, tag in enumerate(map(str.upper, tags)):
        marked = _PART_OF_ENTITY.fullmatch(tag)
        part, kind = (marked[1] or marked[4], marked[2] or marked[3] or "") if marked else ("I", tag)
        if tag != _OUTSIDE:
            start = found.pop()[0] if kind == open_type and part in "IMEL" else at
            found.append((start, at, kind))
        open_type = kind if tag != _OUTSIDE and part in "BIM" else None
    return set(found)


def _first_tokens(encoded: Encoded) -> dict[int, int]:
    """By word."""
    return {word: at for at, word in reversed(list(enumerate(encoded.words))) if word is not None}
