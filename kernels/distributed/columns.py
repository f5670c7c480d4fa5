"""Makes an optimizer step on column shards equal the step on the whole table.

The holders of a table's columns must agree on which rows were touched, and row-wise Adagrad needs each row's mean
square over all of them. Every rank of the group takes part, also one that holds none of these tables.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from jagfuse.ir.exchange import ProtocolError
from jagfuse.kernels.distributed.wire import receive_pieces
from jagfuse.kernels.tables.launcher import SparseRows
from jagfuse.kernels.tables.records import Rule
from jagfuse.kernels.tables.step import TableStep, gradient_of, in_order, state_type


class ColumnStep(NamedTuple):
    step: TableStep
    holders: tuple[int, ...]
    width: int
    """Of the whole table."""


def join_columns(rule: Rule, given: Sequence[ColumnStep], group: dist.ProcessGroup, target: str) -> list[TableStep]:
    """The steps, with what they need of the other columns. On a rank that is no holder, a step has no rows."""
    steps, holders = [each.step for each in given], [each.holders for each in given]
    # To SGD and Adagrad without decay, a row of zeros is as good as one that was not touched.
    minds_zeros = rule in (Rule.row_wise_adagrad, Rule.adam)
    dense = [k for k, step in enumerate(steps) if not step.gradient.is_sparse and (minds_zeros or step.settings.decay)]
    if dense:
        counts = [steps[k].gradient.ne(0).sum(1, dtype=torch.float32) for k in dense]
        for k, total in zip(dense, _sum_over_holders(counts, [holders[k] for k in dense], group), strict=True):
            rows = total.nonzero()[:, 0]
            steps[k] = steps[k].with_rows(SparseRows(rows[None], steps[k].gradient[rows]), True)
    if rule != Rule.row_wise_adagrad:
        return steps

    steps = in_order(steps, [k for k, step in enumerate(steps) if step.table.numel() and not step.is_coalesced], target)
    _check_same_rows(steps, holders, group)
    sums = _sum_over_holders([_squares(step) for step in steps], holders, group)
    return [
        step._replace(squares=(total / each.width).to(state_type(step.table)), is_coalesced=True)
        for step, total, each in zip(steps, sums, given, strict=True)
    ]


def _squares(step: TableStep) -> Tensor:
    numbers, values = step.rows
    weights = step.table[numbers[0]] if step.settings.decay else values
    return gradient_of(Rule.row_wise_adagrad, step.settings, values, weights).square_().sum(1)


def _check_same_rows(steps: Sequence[TableStep], holders: Sequence[tuple[int, ...]], group: dist.ProcessGroup) -> None:
    """Compares the number and the sum of each table's touched rows. Messages of unexpected sizes could hang."""
    marks = torch.stack(
        [torch.stack([rows.new_full((), len(rows)), rows.sum()]) for rows in (step.rows.numbers[0] for step in steps)]
    )
    extremes = torch.stack([marks, -marks])
    for k, own in enumerate(holders):
        if group.rank() not in own:
            extremes[:, k] = torch.iinfo(torch.int64).min
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    for step, differs in zip(steps, (extremes[0] != -extremes[1]).any(1).tolist(), strict=True):
        if differs:
            raise ProtocolError(
                f"table {step.name!r}: the ranks that hold its columns have gradients for different rows"
            )


def _sum_over_holders(
    vectors: Sequence[Tensor], holders: Sequence[tuple[int, ...]], group: dist.ProcessGroup
) -> list[Tensor]:
    """All-reduces each vector among its own holders, in two collectives for all. Each holder adds up one stretch."""
    empty = torch.cat([vector[:0] for vector in vectors])
    stretches = {
        k: dict(zip(own, vectors[k].to(empty.dtype).tensor_split(len(own)), strict=True))
        for k, own in enumerate(holders)
        if group.rank() in own
    }
    pairs = [[k for k, own in stretches.items() if rank in own] for rank in range(group.size())]

    def swap(outgoing: dict[int, dict[int, Tensor]], sizes: dict[int, dict[int, Tensor]]) -> dict[int, list[Tensor]]:
        """Sends `outgoing[k][rank]` to each rank, and gets from it as much as `sizes[k][rank]` holds."""
        pieces = [[outgoing[k][rank] for k in shared] for rank, shared in enumerate(pairs)]
        expected = [[len(sizes[k][rank]) for k in shared] for rank, shared in enumerate(pairs)]
        flat = torch.cat([empty, *(piece for own in pieces for piece in own)])
        arrived = receive_pieces(flat, expected, [sum(map(len, own)) for own in pieces], group)
        found: dict[int, list[Tensor]] = {k: [] for k in stretches}
        for k, piece in zip((k for shared in pairs for k in shared), arrived, strict=True):
            found[k].append(piece)
        return found

    shares = swap(stretches, {k: dict.fromkeys(own, own[group.rank()]) for k, own in stretches.items()})
    totals = swap({k: dict.fromkeys(stretches[k], torch.stack(own).sum(0)) for k, own in shares.items()}, stretches)
    return [torch.cat(totals[k]) if k in totals else vector for k, vector in enumerate(vectors)]
