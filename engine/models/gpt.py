"""The default model: a small pre-norm GPT over bytes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..data.checks import require_counts, require_fractions, require_heads
from ..spec.errors import ConfigError


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 4 * width)
        self.contract = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.project(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.contract(functional.gelu(self.expand(self.mlp_norm(x)))))


class SmallGPT(nn.Module):
    """Maps (batch, length) tokens to (batch, vocabulary, length) logits, the layout that cross-entropy takes."""

    def __init__(
        self,
        vocabulary: int = 256,
        context: int = 128,
        width: int = 256,
        layers: int = 6,
        heads: int = 4,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        require_counts("model", vocabulary=vocabulary, context=context, layers=layers)
        require_heads(width, heads)
        require_fractions("model", dropout=dropout)
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.is_floating_point():
            raise ConfigError(
                "model=small_gpt reads tokens, which this data lacks. Pick a model for it, such as model=cnn."
            )
        length, context = tokens.shape[1], self.positions.num_embeddings
        if length > context:
            raise ConfigError(f"Rows of {length} tokens exceed model.context={context}. Set model.context={length}.")
        x = self.tokens(tokens) + self.positions(torch.arange(length, device=tokens.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x)).transpose(1, 2)
