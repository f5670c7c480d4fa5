"""Sums the gradients of replicated tables, and those of shards over the first dimension of a 2-D mesh.

Every replica adds the same parts in the same order, so their rows stay equal bit for bit.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from jagfuse.ir.compat.distributed import local_part
from jagfuse.ir.tables import Plan
from jagfuse.kernels.distributed.gradients import Part
from jagfuse.kernels.distributed.wire import exchange_headers, to_all
from jagfuse.kernels.tables.launcher import SparseRows
from jagfuse.kernels.tables.shards import Spread, group_along
from jagfuse.kernels.tables.step import coalesce

# About how many rows of a table one batch touches.
_ROWS_IN_A_BATCH = 256


def is_reduced_whole(rows: int, replicas: int) -> bool:
    """Whether to all-reduce a whole table sends less than to give every replica each one's touched rows."""
    return rows <= _ROWS_IN_A_BATCH * replicas


def join_replicas(
    plan: Plan, tables: Sequence[Any], spreads: Sequence[Spread], parts: dict[int, Part], averages: bool, target: str
) -> None:
    """Replaces each of `parts` by its sum over the ranks that hold the same part, or by the mean along a 2-D mesh."""
    within, across = defaultdict(list), defaultdict(list)
    for t, part in parts.items():
        if spreads[t].is_replicated:
            within[group_along(tables[t])].append(t)
        if len(tables[t].placements) == 2:
            across[group := group_along(tables[t], 0)].append(t)
            if averages:
                (part.values if isinstance(part, SparseRows) else part).div_(group.size())
    for group, members in (*within.items(), *across.items()):
        names, rows = [plan.tables[t].name for t in members], [len(local_part(tables[t])) for t in members]
        parts |= zip(members, _summed(names, rows, [parts[t] for t in members], group, target), strict=True)


def _summed(
    names: Sequence[str], rows: Sequence[int], parts: Sequence[Part], group: dist.ProcessGroup, target: str
) -> list[Part]:
    """After a header, all dense and small parts share one collective, and the rest two."""
    sparse = {k: part for k, part in enumerate(parts) if isinstance(part, SparseRows)}
    gathered = {k: part for k, part in sparse.items() if not is_reduced_whole(rows[k], group.size())}
    outline = hashlib.sha256(repr((names, list(sparse))).encode()).digest()
    size = sum(1 + len(part.values) for part in gathered.values())
    device = (parts[0].values if isinstance(parts[0], SparseRows) else parts[0]).device
    _, sizes = exchange_headers(group, outline, torch.full((group.size(),), size, device=device), RuntimeError)

    summed = list(parts)
    if whole := {k: _dense(part, rows[k]) for k, part in enumerate(parts) if k not in gathered}:
        flat = torch.cat([part.flatten() for part in whole.values()])
        dist.all_reduce(flat := flat.to(torch.promote_types(flat.dtype, torch.float32)), group=group)
        for (k, part), total in zip(whole.items(), flat.split([part.numel() for part in whole.values()]), strict=True):
            shaped = total.view(part.shape).to(part.dtype)
            summed[k] = _sparse(shaped) if k in sparse else shaped
    if gathered:
        everyone = _gather(list(gathered.values()), sizes, group)
        found = coalesce([names[k] for k in gathered], [rows[k] for k in gathered], everyone, target)
        for k, touched in zip(gathered, found, strict=True):
            summed[k] = touched
    return summed


def _dense(part: Part, rows: int) -> Tensor:
    """A sparse part gets a last column that marks its rows, since one may be touched and have a gradient of 0."""
    if not isinstance(part, SparseRows):
        return part
    marked = torch.nn.functional.pad(part.values, (0, 1), value=1)
    return marked.new_zeros(rows, marked.shape[1]).index_copy_(0, part.numbers[0], marked)


def _sparse(marked: Tensor) -> SparseRows:
    numbers = marked[:, -1].nonzero()[:, 0]
    return SparseRows(numbers[None], marked[numbers, :-1])


def _gather(own: Sequence[SparseRows], sizes: list[int], group: dist.ProcessGroup) -> list[SparseRows]:
    """For each table, the rows of all the replicas, end to end. A message is the tables' counts, then their numbers."""
    tables, widths = len(own), [part.values.shape[1] for part in own]
    head = own[0].numbers.new_tensor([len(part.values) for part in own])
    messages = to_all(torch.cat([head, *(part.numbers[0] for part in own)]), sizes, group).split(sizes)
    counts = torch.stack([message[:tables] for message in messages]).tolist()
    numbers = [message[tables:].split(each) for message, each in zip(messages, counts, strict=True)]

    # Joined, tables of several types travel in the widest.
    elements = [[count * width for count, width in zip(each, widths, strict=True)] for each in counts]
    flat = to_all(torch.cat([part.values.flatten() for part in own]), [sum(each) for each in elements], group)
    values = flat.split([size for each in elements for size in each])
    return [
        SparseRows(
            torch.cat([each[k] for each in numbers])[None],
            torch.cat(values[k::tables]).view(-1, widths[k]).to(part.values.dtype),
        )
        for k, part in enumerate(own)
    ]
