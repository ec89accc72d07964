"""Rows with very unequal numbers of labels, and small models that count them each in its own way."""

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY, LENGTH = 11, 7
LABELLED = [7, 1, 0, 5, 2, 7, 0, 3]  # positions from each row's start; one is none under a shift


def rows():
    tokens = torch.randint(1, VOCABULARY, (len(LABELLED), LENGTH), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(LENGTH) < torch.tensor(LABELLED)[:, None]).long()
    return tokens, mask


def pairs(ignored=-100):
    tokens, mask = rows()
    return list(zip(tokens, tokens.roll(1, 1).masked_fill(mask == 0, ignored), strict=True))


def mappings(*keys):
    tokens, mask = rows()
    columns = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
    return [{key: columns[key][row] for key in keys or ("input_ids", "labels")} for row in range(len(tokens))]


class Tagger(nn.Module):
    """Its output has the classes second, as PyTorch's losses want them."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(2))
        self.head = nn.Linear(8, VOCABULARY)

    def logits(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden).tanh()
        return self.head(hidden)

    def forward(self, tokens):
        return self.logits(tokens).transpose(1, 2)


class Causal(Tagger):
    def forward(self, input_ids, labels):
        logits = self.logits(input_ids)
        return {"loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].reshape(-1)), "logits": logits}


class MakesItsLabels(Tagger):
    def __init__(self):
        super().__init__()
        self.criterion = nn.CrossEntropyLoss(torch.linspace(0.1, 3, VOCABULARY), ignore_index=0)

    def forward(self, input_ids, attention_mask):
        labels = input_ids.clone()
        labels[attention_mask == 0] = 0
        return self.criterion(self.logits(input_ids)[:, :-1].transpose(1, 2), labels[:, 1:])


def both(data):
    return {"train": data, "val": data}


def causal_data():
    return both(mappings())
