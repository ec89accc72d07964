"""A loss function of ``fitted.step`` finds in ``.grad`` what it would in a plain loop, whatever the budget."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tightfit.engine import fit

ACCUMULATE = 2


def attacks_its_input(model, tokens, number):
    embedded = model[0](tokens)
    shift = torch.zeros_like(embedded, requires_grad=True)
    model[1:](embedded.detach() + shift).square().mean().backward()
    model.zero_grad()
    return model[1:](embedded + 0.01 * shift.grad.sign()).square().mean()


def adds_a_backward(model, tokens, number):
    model(tokens).sin().mean().backward()
    return model(tokens).square().mean()


def reads_a_sum(model, tokens, number):
    return model(tokens).square().mean() * (1 if model[1].weight.grad is None else 0.5)


def turns_sparse(model, tokens, number):
    return model[1:](F.embedding(tokens, model[0].weight, sparse=number > 10 and number % 2 == 1)).square().mean()


def train(loss, budget):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 64), *(nn.Linear(64, 64) for _ in range(12)))
    optimizer, batches = torch.optim.Adam(model.parameters(), lr=0.01), torch.randint(20, (16, 512))
    if budget:
        with fit(model, optimizer, budget, accumulate=ACCUMULATE) as fitted:
            for number, tokens in enumerate(batches):
                fitted.step(loss, model, tokens, number)
        return model.state_dict()
    for number, tokens in enumerate(batches):
        (loss(model, tokens, number) / ACCUMULATE).backward()
        if (number + 1) % ACCUMULATE == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("budget", ["auto", "60%"])
@pytest.mark.parametrize("loss", [attacks_its_input, adds_a_backward, reads_a_sum])
def test_the_result_is_a_plain_loops(loss, budget):
    torch.testing.assert_close(train(loss, budget), train(loss, None), rtol=0, atol=0)


def test_a_gradient_that_turns_sparse_late_is_added_alike_under_any_budget():
    torch.testing.assert_close(train(turns_sparse, "auto"), train(turns_sparse, "60%"), rtol=0, atol=0)
