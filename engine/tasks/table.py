"""What the tasks of ``data=table`` share. Each row is stored as two sequences: its text's tokens, and its target."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy
import torch
from torch import Tensor

from ..data.corpus import CHARACTERS_PER_TOKEN, padded_width
from ..data.records import Record
from ..data.store import Tally
from .task import Encoded, Task, device_of, logits_of


class TableTask(Task):
    keys: ClassVar[tuple[str, ...]] = ()  # those of data.labels and data.decimal that it reads
    tokenizer_options: ClassVar[Mapping[str, Any]] = {}

    # From a row to what is stored

    def read_text(self, record: Record, column: str) -> Any:
        """Empty if the row has none."""
        text = record.text(record.fields[column], column)
        return text if text.strip() else ""

    def read_label(self, record: Record, column: str, text: Any, tally: Tally) -> Any:
        """None if the row has none."""
        raise NotImplementedError

    def tokenize(self, texts: Sequence[Any]) -> list[Encoded]:
        context = self.info.context
        starts = [text[: context * CHARACTERS_PER_TOKEN] for text in texts]
        rows = self.tokenizer(starts, return_attention_mask=False, verbose=False)["input_ids"]
        encoded = []
        for text, start, tokens in zip(texts, starts, rows, strict=True):
            is_cut = len(tokens) > context or len(text) > len(start)
            if len(tokens) > context:  # by the tokenizer, which keeps the special tokens at the end
                tokens = self.tokenizer(start, truncation=True, max_length=context)["input_ids"]
            encoded.append(Encoded(text, tokens, is_cut))
        return encoded

    def target(self, label: Any, encoded: Encoded, tally: Tally) -> Sequence[int]:
        """What is stored of a label."""
        return label

    # From what is stored to a batch

    def classes(self, tally: Tally, own: Sequence[str], stored: Sequence[str]) -> tuple[str, ...]:
        """The names of the head's outputs, from the rows that were read. See ``labels.classes_in``."""
        return ()

    def code(self, tally: Tally, decimal: str | None) -> Any:
        """What ``labels`` needs to know, and only all the rows could tell."""

    def labels(self, target: numpy.ndarray, code: Any) -> dict[str, Any]:
        """A row's part of the batch besides its tokens."""
        raise NotImplementedError

    def collate(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return self._texts([row["input_ids"] for row in rows]) | self.collate_labels(rows)

    def collate_labels(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return {"labels": torch.stack([row["labels"] for row in rows])}

    def padded(self, rows: Sequence[Tensor], fill: int, side: str | None = None) -> Tensor:
        lengths = torch.tensor([len(row) for row in rows])
        mask = torch.arange(padded_width(int(lengths.max()), self.info.context)) < lengths[:, None]
        mask = mask.flip(1) if (side or self.info.padding_side) == "left" else mask
        return torch.full(mask.shape, fill).masked_scatter(mask, torch.cat(list(rows)))

    def read_input(self, record: Record, column: str) -> Encoded | None:
        """For ``predict``."""
        text = self.read_text(record, column)
        return self.tokenize([text])[0] if text else None

    def logits(self, model: Any, inputs: Sequence[Encoded]) -> Tensor:
        batch = self._texts([torch.tensor(own.tokens) for own in inputs])
        return logits_of(model(**{name: tensor.to(device_of(model)) for name, tensor in batch.items()})).float()

    def _texts(self, rows: Sequence[Tensor]) -> dict[str, Any]:
        mask = self.padded([torch.ones_like(row) for row in rows], 0)
        return {"input_ids": self.padded(rows, self.info.padding or 0), "attention_mask": mask}
