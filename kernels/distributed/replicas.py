"""Sums the gradients of shards over their replicas: the first dimension of a 2-D mesh.

Every replica adds the same parts in the same order, so their rows stay equal bit for bit.
"""

import hashlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from jagfuse.kernels.distributed.wire import all_to_all, exchange_headers
from jagfuse.kernels.tables.launcher import SparseRows
from jagfuse.kernels.tables.step import coalesce


def sum_over_replicas(
    names: Sequence[str],
    blocks: Sequence[Tensor],
    parts: Sequence[Tensor | SparseRows],
    group: dist.ProcessGroup,
    target: str,
) -> list[Tensor | SparseRows]:
    """`parts` are this rank's gradients of `blocks`. After a header, all sparse ones share two collectives."""
    sparse = {k: part for k, part in enumerate(parts) if isinstance(part, SparseRows)}
    outline = hashlib.sha256(repr((names, list(sparse))).encode()).digest()
    counts = [len(part.values) for part in sparse.values()]
    size = torch.full((group.size(),), len(counts) + sum(counts), device=blocks[0].device)
    _, sizes = exchange_headers(group, outline, size, RuntimeError)

    summed = list(parts)
    for part in parts:
        if isinstance(part, Tensor):
            dist.all_reduce(part, group=group)
    if sparse:
        gathered = _gather(list(sparse.values()), sizes, group)
        found = coalesce([names[k] for k in sparse], [len(blocks[k]) for k in sparse], gathered, target)
        for k, rows in zip(sparse, found, strict=True):
            summed[k] = rows
    return summed


def _gather(own: Sequence[SparseRows], sizes: list[int], group: dist.ProcessGroup) -> list[SparseRows]:
    """For each table, the rows of all the replicas, end to end. A message is the tables' counts, then their numbers."""
    tables, widths = len(own), [part.values.shape[1] for part in own]
    head = own[0].numbers.new_tensor([len(part.values) for part in own])
    messages = _to_all(torch.cat([head, *(part.numbers[0] for part in own)]), sizes, group).split(sizes)
    counts = torch.stack([message[:tables] for message in messages]).tolist()
    numbers = [message[tables:].split(each) for message, each in zip(messages, counts, strict=True)]

    # Joined, tables of several types travel in the widest.
    elements = [[count * width for count, width in zip(each, widths, strict=True)] for each in counts]
    flat = _to_all(torch.cat([part.values.flatten() for part in own]), [sum(each) for each in elements], group)
    values = flat.split([size for each in elements for size in each])
    return [
        SparseRows(
            torch.cat([each[k] for each in numbers])[None],
            torch.cat(values[k::tables]).view(-1, widths[k]).to(part.values.dtype),
        )
        for k, part in enumerate(own)
    ]


def _to_all(flat: Tensor, sizes: Sequence[int], group: dist.ProcessGroup) -> Tensor:
    """An all-gather of unequal sizes, which gloo lacks."""
    return all_to_all(flat.repeat(group.size()), sizes, [len(flat)] * group.size(), group)
