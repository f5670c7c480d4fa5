"""Small graphs of jagged ops, one for each shape of kernel."""

import torch
from support import ragged

from jagfuse.ir.jagged import ops


def spread(per_row, lengths, items):
    return ops.broadcast(per_row, lengths, items.shape[0])


def scale_and_shift(values, lengths, per_row):
    return values * spread(per_row, lengths, values) + spread(per_row.exp(), lengths, values)


def mean(values, lengths, per_row):
    return ops.reduce(values, lengths, "sum") / lengths.clamp(min=1)[:, None] + per_row


def extremes(values, lengths, per_row):
    steps = (values * 2).round()  # makes ties
    found = [ops.reduce(values - values.detach() + steps.detach(), lengths, kind) for kind in ("amax", "max", "min")]
    return torch.cat([each.clamp(-9, 9) for each in found], 1)


def attention(values, lengths, per_row):
    total = ops.total(lengths)
    place = ops.broadcast(ops.starts(lengths), lengths, total) + ops.positions(lengths, total)
    items = ops.take(values, [ops.take((torch.arange(len(values), device=values.device) // 2), [place])])
    score = (items * spread(per_row, lengths, items)).sum(1).tanh()
    weight = (score - spread(ops.reduce(score.detach(), lengths, "amax"), lengths, items)).exp()
    weight = weight / spread(ops.reduce(weight, lengths, "sum"), lengths, items)
    return ops.reduce(weight[:, None] * items, lengths, "sum")


def running_sum(values, lengths, per_row):
    return ops.scan(values * spread(per_row, lengths, values), lengths)


def running_product_and_extreme(values, lengths, per_row):
    items = values * spread(per_row, lengths, values)
    return ops.scan(items.tanh() / 4 + 1, lengths, "prod") + ops.scan(items.detach(), lengths, "amax")


def padded(values, lengths, per_row):
    rows = spread(torch.arange(len(lengths), device=values.device), lengths, values)
    grid = values.new_full((len(lengths), 64, values.shape[1]), -1.0)
    return ops.put(grid, [rows, ops.positions(lengths, len(values))], values * spread(per_row, lengths, values), False)


def pairs(values, lengths, per_row):
    """For each item, a sum over the items of its row: two levels of rows in one kernel."""
    inner = spread(lengths, lengths, values)
    total = ops.total(inner)
    first = ops.broadcast(spread(ops.starts(lengths), lengths, values), inner, total)
    others = ops.take(values, [first + ops.positions(inner, total)])
    weight = (ops.broadcast(values, inner, total) * others).mean(1, keepdim=True).sigmoid()
    return ops.reduce(ops.reduce(weight * others, inner, "sum"), lengths, "sum") * per_row


GRAPHS = [scale_and_shift, mean, extremes, attention, running_sum, running_product_and_extreme, padded, pairs]


def arguments(device, lengths=(3, 0, 40, 1, 7), width=6, dtype=torch.float32):
    values, lengths, _ = ragged(lengths, width, dtype=dtype, device=device)
    return values, lengths, torch.randn(len(lengths), width, device=device).to(dtype)


def compile_for(target, graph, **settings):
    return torch.compile(graph, backend="jagfuse", fullgraph=True, options={"target": target}, **settings)
