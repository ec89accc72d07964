"""Cut one compact stream of tokens into rows, widening to int64 only the row that is asked for."""

from dataclasses import dataclass

import numpy
import torch
from torch import Tensor
from torch.utils.data import Dataset

from .store import FileArray

IGNORED = -100  # the label that cross-entropy skips
MASKED_SHARE = 0.15


@dataclass(frozen=True)
class Span:
    """Part of a stream."""

    tokens: numpy.ndarray | FileArray
    start: int
    stop: int


class _Rows(Dataset):
    """Rows that start ``stride`` tokens apart and run ``overlap`` tokens into the next."""

    def __init__(self, span: Span, stride: int, overlap: int = 0) -> None:
        self.tokens, self._width = span.tokens, stride + overlap
        self._starts = range(span.start, span.stop - self._width + 1, stride)

    def __len__(self) -> int:
        return len(self._starts)

    def row(self, index: int) -> Tensor:
        start = self._starts[index]
        return torch.from_numpy(self.tokens[start : start + self._width].astype(numpy.int64))


class NextTokenRows(_Rows):
    """``(tokens, the tokens one place on)``, for a model that returns (batch, vocabulary, length) logits."""

    def __init__(self, span: Span, length: int) -> None:
        super().__init__(span, length, overlap=1)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        row = self.row(index)
        return row[:-1], row[1:]


class CausalRows(_Rows):
    """``input_ids`` and equal ``labels``, which a Hugging Face model shifts itself."""

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        row = self.row(index)
        return {"input_ids": row, "labels": row}


class MaskedRows(_Rows):
    """BERT's task: predict 15% of the tokens, of which 80% are masked, 10% replaced and 10% left.

    Every row has the same number of labels.
    ``ends`` are the tokens that open and close a row. ``fixed`` gives a row the same mask every time, for validation.
    """

    def __init__(
        self, span: Span, length: int, mask: int, vocabulary: int, ends: tuple[int, int] | None, fixed: bool
    ) -> None:
        super().__init__(span, length - 2 if ends else length)
        self.mask, self.vocabulary, self.ends, self.fixed = mask, vocabulary, ends, fixed

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        row = self.row(index)
        generator = torch.Generator().manual_seed(index) if self.fixed else None
        chosen = torch.randperm(len(row), generator=generator)[: max(1, round(len(row) * MASKED_SHARE))]
        labels = torch.full_like(row, IGNORED)
        labels[chosen] = row[chosen]
        draw = torch.rand(len(chosen), generator=generator)
        others = torch.randint(self.vocabulary, (len(chosen),), generator=generator)
        row[chosen] = torch.where(draw < 0.8, self.mask, torch.where(draw < 0.9, others, row[chosen]))
        if self.ends:
            row = torch.cat([torch.tensor(self.ends[:1]), row, torch.tensor(self.ends[1:])])
            labels = torch.nn.functional.pad(labels, (1, 1), value=IGNORED)
        return {"input_ids": row, "labels": labels}
