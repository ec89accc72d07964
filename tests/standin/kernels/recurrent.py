"""cuDNN's recurrent layers. Like cuDNN, they keep their dropout's state in a tensor, and not in the generator."""

from typing import NamedTuple

import torch

from .gradients import gradients
from .randomness import seeded
from .shadow import CPU

aten = torch.ops.aten
_CELLS = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)  # by cuDNN's mode
_TENSORS_WITH_BIASES = 4  # in each layer
_STATE_WORDS = 2**18


class _Settings(NamedTuple):
    """The arguments that forward and backward share, in their order."""

    mode: int
    hidden_size: int
    projection_size: int
    layers: int
    batch_first: bool
    dropout: float
    is_training: bool
    is_bidirectional: bool
    batch_sizes: list
    dropout_state: torch.Tensor | None


def _run(inputs, hidden, cell, weights, tensors_per_layer, settings, seed):
    layer = _CELLS[settings.mode]
    state = (hidden, cell) if layer is torch.lstm else hidden
    has_biases = tensors_per_layer == _TENSORS_WITH_BIASES
    shared = state, weights, has_biases, settings.layers, settings.dropout, settings.is_training
    with seeded(seed), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        if settings.batch_sizes:  # a packed sequence
            return layer(inputs, torch.tensor(settings.batch_sizes, device=CPU), *shared, settings.is_bidirectional)
        return layer(inputs, *shared, settings.is_bidirectional, settings.batch_first)


def forward(inputs, weights, tensors_per_layer, weight_buffer, hidden, cell, *rest):
    settings = _Settings(*rest)
    drops = settings.dropout and settings.is_training
    seed = int(settings.dropout_state.view(torch.int64)[0].add_(1)) if drops else 0
    output, hidden, *cells = _run(inputs, hidden, cell, weights, tensors_per_layer, settings, seed)
    # cuDNN keeps about five floats for each output of each layer. Here that space carries the seed to backward.
    reserve = torch.full((5 * settings.layers * output.numel() // 2 + 1,), seed, device=CPU).view(torch.uint8)
    new_buffer = torch.cat([weight.flatten() for weight in weights]) if weight_buffer is None else None
    return output, hidden, cells[0] if cells else inputs.new_empty(0), reserve, new_buffer


def returning_its_weight_buffer(kernel):
    """Given a flat buffer of weights, the real operator returns that very tensor, which its schema does not say."""

    def run(inputs, weights, tensors_per_layer, weight_buffer, *rest):
        *results, new_buffer = kernel(inputs, weights, tensors_per_layer, weight_buffer, *rest)
        return *results, new_buffer if weight_buffer is None else weight_buffer

    return run


def backward(inputs, weights, tensors_per_layer, weight_buffer, hidden, cell, output, *rest):
    output_gradients, settings, reserve = rest[:3], _Settings(*rest[3:-2]), rest[-2]

    def again(inputs, hidden, cell, *weights):
        return _run(inputs, hidden, cell, list(weights), tensors_per_layer, settings, reserve.view(torch.int64)[0])

    leaves = [inputs, hidden, hidden if cell is None else cell, *weights]
    of_inputs, of_hidden, of_cell, *of_weights = gradients(again, leaves, output_gradients)
    return of_inputs, of_hidden, None if cell is None else of_cell, of_weights


def new_dropout_state(dropout, is_training, seed, **options):
    return torch.full((_STATE_WORDS,), seed % 2**30, device=CPU).view(torch.uint8)


COMPUTE = {
    aten._cudnn_rnn.default: forward,
    aten._cudnn_rnn_backward.default: backward,
    aten._cudnn_init_dropout_state.default: new_dropout_state,
}
