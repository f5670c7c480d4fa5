"""Mixtures whose experts are layers in a list."""

import torch
import torch.nn.functional as F
from capture_support import cases
from torch import nn

EXPERTS, WIDTH = 5, 16
FORWARDS, forward = cases()


class Gated(nn.Module):
    def __init__(self, hidden=24):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(WIDTH, hidden), nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)
        self.act, self.scale = nn.SiLU(), 2

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x)) / self.scale


class Mixture(nn.Module):
    def __init__(self, function, make=Gated):
        super().__init__()
        self.function, self.experts = function, nn.ModuleList(make() for _ in range(EXPERTS))
        self.weights = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 4 for _ in range(EXPERTS))

    def forward(self, x, kind):
        return self.function(self, x, kind)


@forward
def enumerated(model, x, kind):
    out = torch.zeros_like(x)
    for e, expert in enumerate(model.experts):
        (token,) = torch.where(kind == e)
        if len(token) == 0:
            continue
        out.index_add_(0, token, expert(x[token]))
    return out


@forward
def indexed(model, x, kind):
    out = torch.zeros_like(x)
    for e in range(len(model.experts)):
        out[kind == e] = model.experts[e](x[kind == e])
    return out


@forward
def by_a_one_hot_mask(model, x, kind):
    out, masks = torch.zeros_like(x), F.one_hot(kind, EXPERTS).T
    for e in range(EXPERTS):
        layer = model.experts[e]
        (token,) = torch.where(masks[e])
        out.index_add_(0, token, layer(x[token]))
    return out


@forward
def only_those_in_use(model, x, kind):
    out = torch.zeros_like(x)
    for e in kind.unique():
        out[kind == e] = model.experts[e](x[kind == e])
    return out


@forward
def by_their_parts(model, x, kind):
    out = torch.zeros_like(x)
    for e, (expert, weight) in enumerate(zip(model.experts, model.weights)):
        mask = kind == e
        if mask.any():
            out[mask] = F.linear(expert.act(expert.up(x[mask] @ weight)), expert.down.weight) * expert.scale
    return out


@forward
def a_head_for_each_row(model, x, kind):
    return torch.stack([model.experts[k - EXPERTS](row) for row, k in zip(x, kind.tolist())])


def arguments(items, kinds=(0, 1, 3)):
    return torch.randn(items, WIDTH), torch.tensor(kinds)[torch.randint(len(kinds), (items,))]
