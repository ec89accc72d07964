"""Models whose graph follows their input: an unrolled LSTM and a TreeLSTM.

Both return the sum of their last output, averaged over the samples, as the loss.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..data.checks import require_counts

State = tuple[Tensor, Tensor]  # (output, memory)


class UnrolledLSTM(nn.Module):
    def __init__(self, features: int = 10, hidden: int = 300) -> None:
        super().__init__()
        require_counts("model", features=features, hidden=hidden)
        self.cell = nn.LSTMCell(features, hidden)

    def forward(self, sequence: Tensor) -> Tensor:
        """``sequence`` is (batch, steps, features)."""
        first, *rest = sequence.unbind(1)
        state = self.cell(first)
        for step in rest:
            state = self.cell(step, state)
        return state[0].sum(dim=1).mean()


class TreeLSTM(nn.Module):
    """The child-sum TreeLSTM of Tai et al., "Improved Semantic Representations From Tree-Structured LSTM Networks"."""

    def __init__(self, features: int = 100, hidden: int = 300) -> None:
        super().__init__()
        require_counts("model", features=features, hidden=hidden)
        self.gates_from_node = nn.Linear(features, 3 * hidden)
        self.gates_from_children = nn.Linear(hidden, 3 * hidden, bias=False)
        self.forget_from_node = nn.Linear(features, hidden)
        self.forget_from_child = nn.Linear(hidden, hidden, bias=False)

    def forward(self, nodes: Tensor, children: Tensor | None = None) -> Tensor:
        """``nodes`` is (batch, nodes, features), the root first.

        ``children`` is (batch, nodes, 2) indices, -1 for none, and gives each sample its own tree. Without it the
        samples share one full binary tree, in heap order, and run together.
        """
        count = nodes.shape[1]
        if children is None:
            heap = [[child for child in (2 * node + 1, 2 * node + 2) if child < count] for node in range(count)]
            output = self._encode(nodes, heap, 0)[0]
        else:
            trees = zip(nodes.split(1), children.tolist(), strict=True)
            output = torch.cat([self._encode(sample, tree, 0)[0] for sample, tree in trees])
        return output.sum(dim=1).mean()

    def _encode(self, nodes: Tensor, tree: Sequence[Sequence[int]], index: int) -> State:
        below = [self._encode(nodes, tree, child) for child in tree[index] if child >= 0]
        node = nodes[:, index]
        gates = self.gates_from_node(node)
        if below:
            gates = gates + self.gates_from_children(sum((output for output, _ in below[1:]), below[0][0]))
        keep, show, update = gates.chunk(3, dim=1)
        memory = keep.sigmoid() * update.tanh()
        if below:
            forget = self.forget_from_node(node)
            for output, remembered in below:
                memory = memory + (forget + self.forget_from_child(output)).sigmoid() * remembered
        return show.sigmoid() * memory.tanh(), memory
