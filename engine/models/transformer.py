"""PyTorch's encoder-decoder transformer, over sequences of vectors."""

from torch import Tensor, nn
from torch.nn import functional

from ..data.checks import require_counts, require_fractions, require_heads


class Transformer(nn.Module):
    """Returns the negative log-likelihood of ``labels``, reading the decoder's output as ``width`` logits."""

    def __init__(
        self, width: int, heads: int, encoder_layers: int, decoder_layers: int, feedforward: int, dropout: float
    ) -> None:
        super().__init__()
        require_heads(width, heads)
        require_counts("model", encoder_layers=encoder_layers, decoder_layers=decoder_layers, feedforward=feedforward)
        require_fractions("model", dropout=dropout)
        self.core = nn.Transformer(width, heads, encoder_layers, decoder_layers, feedforward, dropout, batch_first=True)

    def forward(self, source: Tensor, target: Tensor, labels: Tensor) -> Tensor:
        log_probabilities = self.core(source, target).log_softmax(dim=2)
        return functional.nll_loss(log_probabilities.flatten(0, 1), labels.flatten())
