"""The pieces of a split.

Pieces that a loop takes in order need no gather: together they are the tensor itself. Pieces of pieces, as in
features by rows or requests by features, start at the prefix sums of all their lengths taken as one list.
"""

from dataclasses import dataclass
from typing import Any

import sympy
import torch

from jagfuse.ir import row_loop
from jagfuse.ir.jagged import ops
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.rules.reductions import running_sum
from jagfuse.passes.batching.rules.shapes import position
from jagfuse.passes.batching.rules.table import rule
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.views import Term, View

PADDED_MESSAGE = "the tensor is longer than its lengths add up to, so it looks padded: trim it with jagfuse.ops.unpad"


@dataclass(frozen=True)
class _Tile:
    """Piece `index` of a shared tensor of `total` items, for a loop that takes every piece. It begins at `start`."""

    index: sympy.Expr
    start: sympy.Expr
    total: sympy.Expr


@rule(row_loop.partition)
def _partition(batch: Batch, step: Step, lengths: View, total: Any, error: str, message: str) -> None:
    size = batch.expr(total)
    short = PADDED_MESSAGE if error == "RuntimeError" else message
    if batch.level is batch.root and not batch.varies(lengths.shape[0]):
        # In this form the checks are part of the kernel that reads the pieces.
        counts, rows = batch.dim_as_level(lengths, 0, batch.root)
        counts, limit = ops.rows(counts.squeeze(1)), batch.on(size, rows)
        ends = ops.starts(counts) + counts
        batch.require((counts >= 0) & (counts <= limit) & (ends <= limit), error, message)
        return batch.require((rows.numbers < rows.size - 1) | (ends >= limit), error, short)
    whole, used = batch.scalar(size), batch.reduce(lengths, [0], "sum")
    batch.require_all(batch.map(lambda n, most: (n >= 0) & (n <= most), lengths, whole), error, message)
    batch.require_all(batch.map(torch.eq, used, whole), error, message)


@rule(row_loop.piece)
def _piece(batch: Batch, step: Step, values: View, dim: int, lengths: View, index: Any, length: Any) -> View:
    at, count = position(batch, batch.expr(index), lengths.shape[0]), batch.counted(batch.expr(length))
    tile = batch.tiles.get(_span(values, dim))
    if tile is not None and _is_row_of_table(batch, lengths, tile.index):
        table = lengths.storage
        starts = batch.shared(ops.starts(table.data.reshape(-1)).view(table.data.shape[1:]))
        start = batch.formula(starts.selected(0, tile.index).selected(0, at))
        if _covers(batch, at, lengths.shape[0]) and batch.level.depth == 2 and batch.scope([count]) is batch.level:
            _note_total(batch, count, tile.total)
        return values.narrowed(dim, start - tile.start, count)
    if _covers(batch, at, lengths.shape[0]) and batch.scope_of([values, lengths]) is batch.root:
        loop = batch.loops[at]
        if loop.depth == 1 and batch.scope([count]) is loop:
            with batch.inside(loop):
                start = batch.name(loop, _note_total(batch, count, values.shape[dim]).starts)
        else:
            start = _start(batch, lengths, at)
        result = values.narrowed(dim, start, count)
        batch.tiles[_span(result, dim)] = _Tile(at, start, values.shape[dim])
        return result
    return values.narrowed(dim, _start(batch, lengths, at), count)


def _start(batch: Batch, lengths: View, index: sympy.Expr) -> sympy.Expr:
    return batch.formula(batch.map(torch.sub, running_sum(batch, lengths, 0), lengths).selected(0, index))


def _span(view: View, dim: int) -> Any:
    return view.storage, tuple(term.start for term in view.terms if term.dim == dim and term.step == 1), view.shape[dim]


def _covers(batch: Batch, index: sympy.Expr, count: sympy.Expr) -> bool:
    """Whether `index` is that of an open loop which runs `count` times."""
    is_open = index in batch.loops and batch.level.is_within(batch.loops[index])
    return is_open and batch.loops[index].is_uniform and batch.loop_counts[index] == count


def _is_row_of_table(batch: Batch, lengths: View, index: sympy.Expr) -> bool:
    """Whether `lengths` is row `index` of a shared matrix, which has a row for each value of `index`."""
    frame = lengths.storage.frame
    is_row = lengths.terms == (Term(index), Term(dim=0)) and lengths.shape == frame.shape[1:]
    return is_row and frame.bottom is batch.root and _covers(batch, index, frame.shape[0])


def _note_total(batch: Batch, count: sympy.Expr, total: sympy.Expr) -> Any:
    """The level of the items, whose number then need not be read from the lengths."""
    return batch.level.child(batch.on(count, batch.level), None if batch.varies(total) else batch.number(total))
