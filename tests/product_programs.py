"""Loops whose rows hold products or pairs. Each takes `(items, lengths)`, with 16 lanes to an item."""

import torch
import torch.nn.functional as F
from capture_support import cases

PRODUCTS, with_products = cases()
MASKED, with_a_band = cases()
PAIRS, with_pairs = cases()


def each_row(function):
    def loop(items, lengths):
        return torch.cat([function(row) for row in items.split(lengths.tolist())])

    loop.__name__ = function.__name__
    return loop


def _heads(row):
    return row.view(-1, 2, 8).transpose(0, 1)


def _distance(row):
    places = torch.arange(len(row), device=row.device)
    return places[:, None] - places


@with_products
@each_row
def plain_attention(row):
    return (row @ row.T / 4).softmax(1) @ row.tanh()


@with_a_band
@each_row
def causal_heads(row):
    mixed = F.scaled_dot_product_attention(_heads(row), _heads(row.flip(1)), _heads(row.cos()), is_causal=True)
    return mixed.transpose(0, 1).reshape(-1, 16)


@with_a_band
@each_row
def grouped_queries(row):
    keys = _heads(row)[:1]
    mixed = F.scaled_dot_product_attention(_heads(row), keys, keys.sin(), is_causal=True, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1)


@with_a_band
@each_row
def gated(row):
    return (F.silu(row @ row.T / 4) / 16).triu(1) @ row


@with_a_band
@each_row
def sliding_window(row):
    return (row @ row.T / 4).masked_fill(_distance(row).abs() > 3, -torch.inf).softmax(1) @ row


@with_a_band
@each_row
def decaying(row):
    is_recent = (_distance(row) >= 0) & (_distance(row) < 20)
    return (row @ row.T / 16 * is_recent) @ row


@with_products
@each_row
def nearly_masked(row):
    """A finite penalty, and a mask that spares the first items, leave no tile empty."""
    is_seen = (_distance(row) >= 0) | (torch.arange(len(row), device=row.device) < 30)
    return (row @ row.T / 4).masked_fill(_distance(row) < 0, -3.0).softmax(1) * is_seen @ row


@with_products
@each_row
def halves(row):
    """Rectangles that are not squares."""
    queries, keys = row[::2], row[1:]
    return (queries @ keys.T / 8).sigmoid() @ keys / 8


@with_products
@each_row
def mixed_heads(row):
    scores = (_heads(row) @ _heads(row).transpose(1, 2) / 8).softmax(2).mean(0)
    return scores @ row


@with_products
@each_row
def by_columns(row):
    scores = row @ row[1:].tanh().T / 4
    return torch.cat([scores.softmax(0) @ row[1:], scores.softmax(1).T @ row])


@with_products
@each_row
def covariance(row):
    return row @ (row.T @ row.tanh() / 64)


@with_products
def in_a_branch(items, lengths):
    results = []
    for row in items.split(lengths.tolist()):
        if len(row) < 2:
            continue
        keys = F.normalize(row, dim=1)
        results.append(((row @ keys.T).softmax(1) @ keys).mean(0))
    return torch.stack(results)


@with_products
def own_weights(items, lengths):
    weights = items[: 16 * 2].view(2, 16, 16).repeat(len(lengths), 1, 1) / 4
    return torch.cat(
        [F.gelu(row @ weights[i]) @ weights[i + 1].T for i, row in enumerate(items.split(lengths.tolist()))]
    )


@with_pairs
def ranking(items, lengths):
    losses = []
    for scores, grades in zip(items[:, 0].split(lengths.tolist()), items[:, 1].split(lengths.tolist())):
        better = grades[:, None] > grades
        losses.append((F.softplus(scores - scores[:, None]) * better).sum() / better.sum().clamp(min=1))
    return torch.stack(losses)


@with_pairs
@each_row
def distances(row):
    return (row[:, None, :3] - row[None, :, 3:6]).abs().sum(2).neg().exp().sum(1)


@with_products
@each_row
def scanned(row):
    """The scan runs along the lanes that the distances are summed over."""
    return ((row[:, None] - row).square().mean(2).neg().exp() @ row / 8).cumsum(0)


@with_pairs
@each_row
def relative_bias(row):
    bias = torch.arange(8.0, device=row.device, dtype=row.dtype) / 8
    return (row[:, None, 0] * row[:, 1] + bias[_distance(row).clamp(0, 7)]).sin().sum(1) / 8
