"""Schedules a row kernel for a GPU so that a program's lanes share the items of its rows evenly.

With a row to each lane, all wait for the longest. Here the rows' items are laid end to end, and taken a tile at a
time. Each lane looks up whose item it holds, and a reduction is a scan that starts again with each row.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from jagfuse.lowering.loops import Const, Loop, Update, Value, dtype_of, op
from jagfuse.lowering.program import Expr, Program, walk
from jagfuse.lowering.scheduling.blocks import BlockScheduler, BlockScope
from jagfuse.lowering.scheduling.scheduler import identity


def can_share_evenly(program: Program) -> bool:
    return bool(program.own_items()) and program.serial == {program.row} and not program.has_scan


@dataclass(frozen=True)
class _Tile:
    """Some consecutive items of a program's rows."""

    scope: BlockScope
    owners: Value
    """For each item, the place of its row."""
    lasts: Value
    """For each row, the place of its last item here."""
    has_items: Value


class EvenItems(BlockScheduler):
    def __init__(self, program: Program, reports: bool) -> None:
        super().__init__(program, reports, block_items=1)

    @contextlib.contextmanager
    def loops(self, axes: Sequence[Expr], exprs: Sequence[Expr], scope: BlockScope) -> Iterator[BlockScope]:
        lanes, items = ([axis for axis in axes if axis.op == kind] for kind in ("lane", "item"))
        with super().loops(lanes, exprs, scope) as outer:
            if not items:
                yield outer
                return
            with self._tiles(items[0], exprs, outer) as tile:
                yield tile.scope

    def reduce(self, expr: Expr, scope: BlockScope) -> Value:
        (term, axis), empty, shape = expr.args, identity(expr), self.shape(expr.axes)
        if axis.op != "item":
            return super().reduce(expr, scope)
        total = self.declare("total", op("broadcast", empty, dtype=expr.dtype, attr=shape))
        with self._tiles(axis, [term], scope) as tile:
            terms = op(
                "where", self.mask([axis], (), tile.scope), self.value(term, tile.scope), empty, dtype=expr.dtype
            )
            rows, terms = (op("broadcast", each, dtype=dtype_of(each), attr=shape) for each in (tile.owners, terms))
            running = self.let("v", op("running_within", rows, terms, dtype=expr.dtype, attr=(expr.attr, 0)))
            share = op("where", tile.has_items, self._from(running, tile.lasts, shape), empty, dtype=expr.dtype)
            self.add(Update(total, self.let("v", share), expr.attr))
        return total

    @contextlib.contextmanager
    def _tiles(self, axis: Expr, exprs: Sequence[Expr], scope: BlockScope) -> Iterator[_Tile]:
        row = self.program.row
        count, column = self.blocks[row], self.shape([row])
        self.hoist([axis, *exprs], axis, scope)
        lengths = self.let("lengths", op("larger", self.live_extent(axis, scope), 0))
        ends = self.let("ends", op("running", lengths, attr=("add", 0)))
        starts, stop = self.let("starts", op("sub", ends, lengths)), self.let("stop", op("largest", ends))
        with self.inside(Loop(first := self.fresh("first"), Const(0), stop, count)):
            places, owners = (
                self.let("places", op("add", first, self.places_along(row, count))),
                self.let("owners", self.zeros([row])),
            )
            for step in (count >> shift for shift in range(1, count.bit_length())):
                is_past = op("le", self._from(ends, op("add", owners, step - 1), column), places)
                owners = self.let("owners", op("where", is_past, op("add", owners, step), owners))
            inner = self._as_owners_see_it(axis, exprs, owners, scope)
            inner.values[axis] = self.let("j", op("sub", places, self._from(starts, owners, column)))
            inner.masks[axis] = inner.masks[row] = self.let("mask", op("lt", places, stop, dtype=torch.bool))
            upto = self.let("upto", op("smaller", op("sub", ends, first), count))
            has_items = op("gt", upto, op("larger", op("sub", starts, first), 0), dtype=torch.bool)
            yield _Tile(inner, owners, op("larger", op("sub", upto, 1), 0), has_items)

    def _as_owners_see_it(self, axis: Expr, exprs: Sequence[Expr], owners: Value, scope: BlockScope) -> BlockScope:
        """A scope in which what is known of each row lies beside each of its items."""
        values, masks = (
            {key: each for key, each in known.items() if axis not in key.axes} for known in (scope.values, scope.masks)
        )
        used = {*exprs, *(arg for expr in walk(exprs, values) for arg in expr.args)}

        def moved(expr: Expr, value: Value) -> Value:
            return self._from(value, owners, self.shape(expr.axes)) if self.program.row in expr.axes else value

        return BlockScope(
            scope.axes | {axis},
            {expr: moved(expr, value) for expr, value in values.items() if expr in used or expr.is_axis},
            {expr: moved(expr, op("cast", mask, dtype=torch.bool)) for expr, mask in masks.items()},
        )

    def _from(self, tile: Value, places: Value, shape: tuple[int, ...]) -> Value:
        """The elements of `tile` at `places` along the rows. Flags travel as integers."""
        dtype = dtype_of(tile)
        source = op("cast", tile, dtype=torch.int32) if dtype == torch.bool else tile
        operands = (op("broadcast", each, attr=shape) for each in (source, op("cast", places, dtype=torch.int32)))
        return self.let("v", op("cast", op("gather", *operands), dtype=dtype))
