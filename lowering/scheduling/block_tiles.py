"""Schedules a kernel with pairs or products for a GPU.

A few programs take turns at the blocks of one row. A value is a tile `[1, items, partners, *lanes]`, and a product
is a `dot` of two tiles. A gradient that sums over the blocks, as that of attention's keys does, is added atomically.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from jagfuse.lowering.loops import Const, If, Op, Update, Value, op
from jagfuse.lowering.program import Expr, Program, Store, walk
from jagfuse.lowering.scheduling.bands import band_of, span_within
from jagfuse.lowering.scheduling.blocks import PART, Blocking, BlockScheduler, BlockScope, has_any_order, power_of_two
from jagfuse.lowering.scheduling.scheduler import identity
from jagfuse.lowering.scheduling.tiling import Product, Statement, Tiling, operands_of

# From the largest to the smallest, since a GPU with little shared memory takes the first that fits.
WITH_PRODUCTS = Blocking(4096, 64, 4), Blocking(2048, 32, 2), Blocking(2048, 16, 2)
WITHOUT_PRODUCTS = Blocking(2048, 16, 2), Blocking(4096, 32, 4)
MIN_DOT_SIDE = 16
WITH_STEPS = Blocking(4096, MIN_DOT_SIDE, 4), Blocking(1024, MIN_DOT_SIDE, 2)


def dots_of(tiling: Tiling) -> dict[Expr, Product]:
    """The products whose tiles are matrices."""
    return {
        expr: each
        for expr, each in tiling.products.items()
        if expr.dtype == torch.float32 and expr.axes - {each.rows, each.columns} - tiling.outer <= tiling.batch_lanes
    }


class BlockTiles(BlockScheduler):
    def __init__(self, program: Program, tiling: Tiling, reports: bool, blocking: Blocking) -> None:
        self._tiling, self._dots = tiling, dots_of(tiling)
        super().__init__(program, reports, blocking)
        self._bands = {axis: band for axis in tiling.partners if (band := band_of(program, axis, tiling.outer))}
        self._may_skip: dict[Expr, Value] = {}
        self._firsts: dict[Expr, Value] = {}
        """Where the open block of each axis starts."""

    @functools.cached_property
    def shares_rows(self) -> bool:
        statements, blocked = [*map(self._within_a_block, self.program.statements)], self._tiling.blocked
        is_whole = any(expr.op == "reduce" and expr.args[1] in blocked for expr in walk(operands_of(statements)))
        orders = (has_any_order(each, axis) for each in statements for axis in each.axes if axis in blocked)
        return not (is_whole or self.program.steps) and all(orders)

    def lay_out(self) -> tuple[dict[Expr, int], dict[Expr, int]]:
        tiling, exprs = self._tiling, self.program.exprs
        lanes = [expr for expr in exprs if expr.op == "lane" and expr not in tiling.batch_lanes]
        slots, first = sorted({axis.attr for axis in lanes}), 2 + bool(tiling.partners)
        dims = {self.program.row: 0} | dict.fromkeys(tiling.blocked, 1) | dict.fromkeys(tiling.partners, 2)
        dims |= {axis: first + slots.index(axis.attr) for axis in lanes}
        sides = {side for each in self._dots.values() for side in (each.rows, each.columns, each.depth)}
        least = {axis: MIN_DOT_SIDE if axis in sides else 1 for axis in dims}
        blocks = dict.fromkeys(dims, self.blocking.items)
        blocks |= {axis: max(power_of_two(axis), least[axis]) for axis in lanes}
        blocks[self.program.row] = 1
        terms = {expr.args[0] for expr in self._dots}
        shapes = [expr.axes for expr in exprs if expr not in terms] + [set(each.axes) for each in self.program.stores]
        for shape in sorted(([axis for axis in dims if axis in each] for each in shapes), key=len, reverse=True):
            while math.prod(blocks[axis] for axis in shape) > self.blocking.elements:
                if not (roomy := [axis for axis in shape if blocks[axis] > least[axis]]):
                    break
                # A lane that leaves the registers has all that depends on it computed again for each of its blocks.
                blocks[max(roomy, key=lambda axis: (axis.op == "item" and blocks[axis] > 8, blocks[axis]))] //= 2
        return dims, blocks

    def statements(self, scope: BlockScope) -> None:
        self.run(self.program.requirements, scope)
        with self.loops(self._tiling.heads, operands_of(self.program.stores), scope) as inner:
            self.run(self.program.stores, inner)

    def _within_a_block(self, statement: Statement) -> Statement:
        """A store that adds a sum over a blocked axis may as well add each block's part of it."""
        if not isinstance(statement, Store) or statement.mode != "add":
            return statement
        total = statement.value
        if (
            total.op != "reduce"
            or total.attr != "add"
            or total.args[1] not in {*self._tiling.blocked} - {*statement.axes}
        ):
            return statement
        outer = [axis for axis in statement.axes if axis in self.program.serial]
        axes = (*outer, total.args[1], *(axis for axis in statement.axes if axis not in outer))
        return replace(statement, value=total.args[0], axes=axes)

    def run(self, statements: Sequence[Statement], scope: BlockScope) -> None:
        by_axis: dict[Expr | None, list[Statement]] = {}
        for each in statements:
            by_axis.setdefault(self._tiling.next_axis(self._within_a_block(each), scope.axes), []).append(each)
        for axis, group in by_axis.items():
            exprs = operands_of([*map(self._within_a_block, group)])
            if axis is not None:
                is_shared = self.shares_rows and axis in self._tiling.blocked
                with self.loops([axis], exprs, scope, axis if is_shared else None) as inner:
                    self.run(group, inner)
            elif not self.shares_rows or not scope.axes.isdisjoint(self._tiling.blocked):
                self._in_open_loops(group, scope)
            else:
                with self.inside(If(op("eq", PART, 0))):
                    self._in_open_loops(group, scope.copy())

    def _in_open_loops(self, statements: Sequence[Statement], scope: BlockScope) -> None:
        partial: dict[tuple[Expr, ...], list[Store]] = {}
        for each in statements:
            if isinstance(each, Store) and self._within_a_block(each) is not each:
                partial.setdefault(each.axes, []).append(each)
        for axes, stores in partial.items():
            exprs = operands_of([*map(self._within_a_block, stores)])
            unopened = self.unopened(axes, scope)
            loops = self._over_partners if self._dots and len(unopened) == 1 and unopened[0].partner else self.loops
            with loops(unopened, exprs, scope) as inner:
                for store in stores:
                    self.store(store, self._reduce_block(store.value, inner), inner)
        for group in self.sweeps([each for each in statements if self._within_a_block(each) is each]):
            self.sweep(group, scope)

    def bounds(self, axis: Expr, stop: Value, exprs: Sequence[Expr], scope: BlockScope) -> tuple[Value, Value, int]:
        step = self.blocks.get(axis, 1)
        is_paired = any(axis in expr.axes and axis.partner in expr.axes for expr in exprs)
        if axis.partner and axis in self._may_skip and is_paired:
            first = self._firsts[axis.partner]
            block = first, op("add", first, self.blocks[axis.partner])
            edges = [self._scalar(edge, scope) if edge else None for edge in self._bands[axis].edges]
            start, stop = span_within(self, edges, block, stop, op("ne", self._may_skip[axis], 0))
            return op("add", Const(0), start), stop, step
        bands, self._bands = self._bands, {}
        for inner in (each for each in bands if each.partner is axis):
            self._may_skip[inner] = may_skip = self.declare("may_skip", Const(0))
            with self.inside(If(op("gt", stop, step))):
                apart = scope.copy()
                self.add(Update(may_skip, self._scalar(bands[inner].is_finite, apart)))
        self._bands = bands
        return Const(0), stop, step

    def _scalar(self, expr: Expr, scope: BlockScope) -> Value:
        return op("largest", self.spread(op("cast", self.value(expr, scope)), ()))

    def open(self, axis: Expr, first: Value, scope: BlockScope) -> BlockScope:
        self._firsts[axis] = first
        return super().open(axis, first, scope)

    def is_inside(self, axis: Expr, first: Value, index: Value, scope: BlockScope) -> Value:
        """A thread holds many places of a tile, so they are compared in 32 bits."""
        if axis.op != "item" or axis not in self.dims:
            return super().is_inside(axis, first, index, scope)
        left = op("smaller", op("larger", op("sub", self.value(axis.extent, scope), first), 0), self.blocks[axis])
        return op("lt", *map(_narrowed, (self.places_along(axis, self.blocks[axis]), left)), dtype=torch.bool)

    def pointwise(self, expr: Expr, scope: BlockScope) -> Op:
        """A row with pairs has far fewer than 2³¹ items."""
        value = super().pointwise(expr, scope)
        compares_places = expr.op in ("lt", "le", "eq", "ne") and {arg.op for arg in expr.args} == {"item"}
        is_paired = any(axis.partner for axis in expr.axes)
        return replace(value, args=tuple(map(_narrowed, value.args))) if compares_places and is_paired else value

    def approximations(self) -> set[Expr]:
        """The products around a softmax count too."""
        found = super().approximations()
        return found and found | self._dots.keys()

    def reduce(self, expr: Expr, scope: BlockScope) -> Value:
        axis = expr.args[1]
        if self._dots and axis.partner in expr.axes:
            with self._over_partners([axis], expr.args[:1], scope):
                pass
            return scope.values[expr]
        if not (product := self._dots.get(expr)):
            return super().reduce(expr, scope)
        total = self.declare("total", self._empty(product))
        with self.loops([] if product.depth in self.resident else [product.depth], expr.args[:1], scope) as inner:
            self.add(Update(total, self._dot(product, total, inner)))
        return self._as_tile(total, product)

    @contextlib.contextmanager
    def _over_partners(self, axes: Sequence[Expr], exprs: Sequence[Expr], scope: BlockScope) -> Iterator[BlockScope]:
        """A loop for `exprs` that also computes each reduction of pairs that it can, so that they share their scores.

        It reduces each block at once: beside products, there are no registers to spare for a tile of partial results.
        """
        (axis,), totals = axes, {}
        self.hoist([axis, *exprs], axis, scope)
        for expr in self._ready_reductions(axis, scope):
            empty = op("broadcast", identity(expr), dtype=expr.dtype, attr=self.shape(expr.axes))
            totals[expr] = self.declare("total", self._empty(self._dots[expr]) if expr in self._dots else empty)
        with self.loops(axes, [*exprs, *(expr.args[0] for expr in totals)], scope) as inner:
            yield inner
            for expr, total in totals.items():
                if product := self._dots.get(expr):
                    self.add(Update(total, self._dot(product, total, inner)))
                else:
                    self.add(Update(total, self._reduce_block(expr, inner), expr.attr))
        for expr, total in totals.items():
            scope.values[expr] = self._as_tile(total, self._dots[expr]) if expr in self._dots else total

    def _ready_reductions(self, axis: Expr, scope: BlockScope) -> list[Expr]:
        """Those of pairs along `axis` that have no value yet, and need no other that could be computed first."""

        def is_pending(expr: Expr) -> bool:
            return expr.op == "reduce" and expr.axes <= scope.axes - {axis} and expr not in scope.values

        found = (expr for expr in self.program.exprs if is_pending(expr) and expr.args[1] is axis)
        return [
            expr
            for expr in found
            if axis.partner in expr.axes
            and not any(is_pending(each) and each.args[1].op == "item" for each in walk(expr.args, scope.values))
        ]

    def _reduce_block(self, expr: Expr, scope: BlockScope) -> Value:
        """The reduction `expr` over the open block of its axis."""
        if product := self._dots.get(expr):
            return self._as_tile(self._dot(product, self._empty(product), scope), product)
        term, axis = expr.args
        return self.fold(expr, self.let("v", self._masked(term, axis, identity(expr), expr.axes | {axis}, scope)))

    def _masked(self, expr: Expr, axis: Expr, other: Value, axes: frozenset[Expr], scope: BlockScope) -> Value:
        value = op("where", self.mask([axis], (), scope), self.value(expr, scope), other, dtype=expr.dtype)
        return op("broadcast", value, dtype=expr.dtype, attr=self.shape(axes))

    def _empty(self, product: Product) -> Value:
        return op("zeros", dtype=torch.float32, attr=(self.blocks[product.rows], self.blocks[product.columns]))

    def _dot(self, product: Product, total: Value, scope: BlockScope) -> Value:
        def matrix(factor: Expr, *sides: Expr) -> Value:
            ordered = sorted(sides, key=self.dims.__getitem__)
            if factor.op == "load":  # It has zeros where it is masked.
                tile = self.value(factor, scope)
            else:
                tile = self._masked(factor, product.depth, Const(0.0, factor.dtype), frozenset(sides), scope)
            flat = op("reshape", tile, dtype=factor.dtype, attr=tuple(self.blocks[axis] for axis in ordered))
            flat = op("cast", flat, dtype=half) if (half := _half_type(product)) else flat
            return self.let("v", flat if ordered[0] is sides[0] else op("trans", flat, dtype=factor.dtype))

        left, right = (
            matrix(product.left, product.rows, product.depth),
            matrix(product.right, product.depth, product.columns),
        )
        return op("dot", left, right, total, dtype=torch.float32, attr="tf32" if _half_type(product) else _precision())

    def _as_tile(self, matrix: Value, product: Product) -> Value:
        is_turned = self.dims[product.rows] > self.dims[product.columns]
        shape = self.shape([product.rows, product.columns])
        return self.let(
            "v", op("reshape", op("trans", matrix) if is_turned else matrix, dtype=torch.float32, attr=shape)
        )


def _narrowed(value: Value) -> Value:
    return op("cast", value, dtype=torch.int32)


def _stored_type(factor: Expr) -> torch.dtype:
    return factor.attr if factor.op == "round" else factor.attr.dtype if factor.op == "load" else factor.dtype


def _half_type(product: Product) -> torch.dtype | None:
    """That of both factors, if they have half precision."""
    left, right = map(_stored_type, (product.left, product.right))
    return left if left == right and left in (torch.float16, torch.bfloat16) else None


def _precision() -> str:
    """Unless torch's setting allows TF32, a float32 factor is split into two such numbers, for three products."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"
