"""Language models as plain stacks. Each maps (batch, length) tokens to (batch, vocabulary, length) logits."""

import math

import torch
from torch import Tensor, nn

from ..data.checks import require_choice, require_counts, require_fractions, require_heads
from ..spec.errors import ConfigError

CELLS = {"lstm": nn.LSTMCell, "gru": nn.GRUCell}


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, -0.1, 0.1)


class Head(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, -0.1, 0.1)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).transpose(1, 2)


class Positions(nn.Module):
    """Scales embeddings by the root of their width and adds sinusoids."""

    table: Tensor

    def __init__(self, width: int, context: int, dropout: float) -> None:
        super().__init__()
        angles = torch.arange(context).unsqueeze(1) * 10_000 ** (-torch.arange(0, width, 2) / width)
        table = torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[:, :width]
        self.register_buffer("table", table.contiguous(), persistent=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        length, (context, width) = x.shape[1], self.table.shape
        if length > context:
            raise ConfigError(f"Rows of {length} tokens exceed model.context={context}. Set model.context={length}.")
        return self.dropout(x * math.sqrt(width) + self.table[:length])


class CausalLayer(nn.Module):
    """A post-norm transformer layer in which no token sees a later one."""

    def __init__(self, width: int, heads: int, feedforward: int, dropout: float) -> None:
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(width, heads, feedforward, dropout, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device, x.dtype)
        return self.layer(x, mask, is_causal=True)


class RecurrentLayer(nn.Module):
    """Steps a cell in Python: cuDNN and oneDNN would run the layer as one operator, with nothing to evict."""

    def __init__(self, cell: str, width: int, dropout: float) -> None:
        super().__init__()
        self.cell = CELLS[cell](width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        state, outputs = None, []
        for step in x.unbind(1):
            state = self.cell(step, state)
            outputs.append(state[0] if isinstance(state, tuple) else state)
        return self.dropout(torch.stack(outputs, dim=1))


def transformer_lm(
    vocabulary: int, context: int, width: int, layers: int, heads: int, feedforward: int, dropout: float
) -> nn.Sequential:
    require_counts("model", vocabulary=vocabulary, context=context, layers=layers, feedforward=feedforward)
    require_heads(width, heads)
    require_fractions("model", dropout=dropout)
    return nn.Sequential(
        Embedding(vocabulary, width),
        Positions(width, context, dropout),
        *(CausalLayer(width, heads, feedforward, dropout) for _ in range(layers)),
        Head(width, vocabulary),
    )


def recurrent_lm(cell: str, vocabulary: int, context: int, width: int, layers: int, dropout: float) -> nn.Sequential:
    """It takes rows of any length; the text data options read ``context``."""
    require_choice("model.cell", cell, CELLS)
    require_counts("model", vocabulary=vocabulary, context=context, width=width, layers=layers)
    require_fractions("model", dropout=dropout)
    return nn.Sequential(
        nn.Sequential(Embedding(vocabulary, width), nn.Dropout(dropout)),
        *(RecurrentLayer(cell, width, dropout) for _ in range(layers)),
        Head(width, vocabulary),
    )
