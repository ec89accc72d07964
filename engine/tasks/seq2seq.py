"""A text for each text, from a model with an encoder and a decoder: a summary, a translation or an answer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch

from ..data.corpus import CHARACTERS_PER_TOKEN
from ..data.records import Record
from ..data.store import Tally
from ..data.tokens import IGNORED
from .generation import Generating
from .table import TableTask


class Seq2Seq(Generating, TableTask):
    """A target has its count of tokens, the tokens, and then its characters, which ROUGE compares with."""

    name, head, peft_type, context = "seq2seq_lm", "ForSeq2SeqLM", "SEQ_2_SEQ_LM", 512

    def read_label(self, record: Record, column: str, text: Any, tally: Tally) -> Any:
        label = self.read_text(record, column)[: self.info.context * CHARACTERS_PER_TOKEN]
        if not label:
            return None
        end, context = self.info.end_token, self.info.context
        tokens = self.tokenizer(text_target=label, verbose=False)["input_ids"]
        tokens += [end] * (end is not None and end not in tokens[-2:])  # mBART's has the language's code after it
        if len(tokens) > context:  # It is left without its end, or the model would learn to stop in mid-sentence.
            tally.notes.setdefault("A label that is longer than data.length is cut", record.place)
        if self.tokenizer.unk_token_id in tokens[:-1]:
            tally.notes.setdefault("A label has characters that the model cannot write", record.place)
        tally.largest_token = max(tally.largest_token, *tokens)
        tally.longest_target = max(tally.longest_target, len(tokens[:context]))
        return [len(tokens[:context]), *tokens[:context], *map(ord, label)]

    def labels(self, target: numpy.ndarray, code: Any) -> dict[str, Any]:
        tokens, characters = numpy.split(target[1:], target[:1])
        return {"labels": torch.from_numpy(tokens), "reference": "".join(map(chr, characters))}

    def collate_labels(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        labels = self.padded([row["labels"] for row in rows], IGNORED, "right")
        return {"labels": labels, "reference": [row["reference"] for row in rows]}

    def inputs(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        return {name: value for name, value in batch.items() if name != "reference"}

    def exchanges(self, batch: Mapping[str, Any]) -> list[tuple[list[int], str]]:
        rows = zip(batch["input_ids"], batch["attention_mask"], batch["reference"], strict=True)
        return [(tokens[mask.bool()].tolist(), reference) for tokens, mask, reference in rows]
