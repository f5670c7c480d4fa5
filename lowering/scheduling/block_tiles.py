"""Schedules a kernel with pairs or products for a GPU.

A few programs take turns at the blocks of one row. A value is a tile `[1, items, partners, *lanes]`, and a product
is a `dot` of two tiles. A gradient that sums over the blocks, as that of attention's keys does, is added atomically.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from jagfuse.lowering.loops import Const, If, Nest, Parallel, Update, Value, Var, op
from jagfuse.lowering.program import Expr, Program, Store, walk
from jagfuse.lowering.scheduling.bands import band_of, span_within
from jagfuse.lowering.scheduling.blocks import BlockScheduler, BlockScope, power_of_two
from jagfuse.lowering.scheduling.scheduler import identity
from jagfuse.lowering.scheduling.tiling import Product, Statement, Tiling, operands_of

# Chosen to compile without spills; not yet tuned on a GPU. A product in full precision needs far more registers.
TILE_ITEMS, TILE_ELEMENTS = 32, 2048
EXACT_TILE_ITEMS, EXACT_TILE_ELEMENTS = 16, 1024
WARPS = 8
MIN_DOT_SIDE = 16
PARTS = (8, 1, 128)
"""How many programs share a row: usually, and in the other schedules."""

_PART = Var("part")


class BlockTiles(BlockScheduler):
    def __init__(self, program: Program, tiling: Tiling, reports: bool, parts: int) -> None:
        self._tiling = tiling
        self._dots = {expr: each for expr, each in tiling.products.items() if self._is_dot(expr, each)}
        is_exact = not all(map(_may_be_coarse, self._dots.values()))
        self._elements = EXACT_TILE_ELEMENTS if is_exact else TILE_ELEMENTS
        super().__init__(program, reports, EXACT_TILE_ITEMS if is_exact else TILE_ITEMS)
        self._bands = {axis: band for axis in tiling.partners if (band := band_of(program, axis, tiling.outer))}
        self._may_skip: dict[Expr, Value] = {}
        self._firsts: dict[Expr, Value] = {}
        """Where the open block of each axis starts."""
        self._splits = False
        """Whether the next loop is one that the programs of a row take turns at."""
        needed = operands_of([*map(self._within_a_block, program.statements)])
        is_whole = any(expr.op == "reduce" and expr.args[1] in tiling.blocked for expr in walk(needed))
        self._parts = parts if tiling.blocks_write_apart and not is_whole else 1

    def _is_dot(self, expr: Expr, product: Product) -> bool:
        others = expr.axes - {product.rows, product.columns} - self._tiling.outer
        return expr.dtype == torch.float32 and others <= self._tiling.batch_lanes

    def lay_out(self, block_items: int) -> tuple[dict[Expr, int], dict[Expr, int]]:
        tiling, exprs = self._tiling, self.program.exprs
        lanes = [expr for expr in exprs if expr.op == "lane" and expr not in tiling.batch_lanes]
        slots, first = sorted({axis.attr for axis in lanes}), 2 + bool(tiling.partners)
        dims = {self.program.row: 0} | dict.fromkeys(tiling.blocked, 1) | dict.fromkeys(tiling.partners, 2)
        dims |= {axis: first + slots.index(axis.attr) for axis in lanes}
        sides = {side for each in self._dots.values() for side in (each.rows, each.columns, each.depth)}
        least = {axis: MIN_DOT_SIDE if axis in sides else 1 for axis in dims}
        blocks = dict.fromkeys(dims, block_items) | {axis: max(power_of_two(axis), least[axis]) for axis in lanes}
        blocks[self.program.row] = 1
        terms = {expr.args[0] for expr in self._dots}
        shapes = [expr.axes for expr in exprs if expr not in terms] + [set(each.axes) for each in self.program.stores]
        for shape in sorted(([axis for axis in dims if axis in each] for each in shapes), key=len, reverse=True):
            while math.prod(blocks[axis] for axis in shape) > self._elements:
                if not (roomy := [axis for axis in shape if blocks[axis] > least[axis]]):
                    break
                # A lane that leaves the registers has all that depends on it computed again for each of its blocks.
                blocks[max(roomy, key=lambda axis: (axis.op == "item" and blocks[axis] > 8, blocks[axis]))] //= 2
        return dims, blocks

    def nest(self) -> Nest:
        return replace(super().nest(), warps=WARPS)

    def programs(self) -> None:
        rows, stores = self.value(self.program.row.extent, BlockScope()), self.program.stores
        with self.inside(Parallel(Var("first_row"), rows)) as grid, self.inside(Parallel(_PART, self._parts)):
            scope = self.open_rows(grid.index)
            self.note_long_rows(self.program.own_items(), scope)
            self._statements(self.program.requirements, scope)
            with self.loops(self._tiling.heads, operands_of(stores), scope) as inner:
                self._statements(stores, inner)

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

    def _statements(self, statements: Sequence[Statement], scope: BlockScope) -> None:
        by_axis: dict[Expr | None, list[Statement]] = {}
        for each in statements:
            by_axis.setdefault(self._tiling.next_axis(self._within_a_block(each), scope.axes), []).append(each)
        for axis, group in by_axis.items():
            exprs = operands_of([*map(self._within_a_block, group)])
            if axis is not None:
                self.hoist([axis, *exprs], axis, scope)
                self._splits = axis in self._tiling.blocked
                with self.loops([axis], exprs, scope) as inner:
                    self._statements(group, inner)
            elif self._parts == 1 or not scope.axes.isdisjoint(self._tiling.blocked):
                self._run(group, scope)
            else:
                with self.inside(If(op("eq", _PART, 0))):
                    self._run(group, scope.copy())

    def _run(self, statements: Sequence[Statement], scope: BlockScope) -> None:
        partial: dict[tuple[Expr, ...], list[Store]] = {}
        for each in statements:
            if isinstance(each, Store) and self._within_a_block(each) is not each:
                partial.setdefault(each.axes, []).append(each)
        for axes, stores in partial.items():
            exprs = operands_of([*map(self._within_a_block, stores)])
            with self.loops(self.unopened(axes, scope), exprs, scope) as inner:
                for store in stores:
                    self.store(store, self._reduce_block(store.value, inner), inner)
        for group in self.sweeps([each for each in statements if self._within_a_block(each) is each]):
            self.sweep(group, scope)

    def bounds(self, axis: Expr, stop: Value, exprs: Sequence[Expr], scope: BlockScope) -> tuple[Value, Value, int]:
        splits, self._splits, step = self._splits, False, self.blocks.get(axis, 1)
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
        return (op("mul", _PART, step), stop, self._parts * step) if splits else (Const(0), stop, step)

    def _scalar(self, expr: Expr, scope: BlockScope) -> Value:
        return op("largest", self.spread(op("cast", self.value(expr, scope)), ()))

    def open(self, axis: Expr, first: Value, scope: BlockScope) -> BlockScope:
        self._firsts[axis] = first
        return super().open(axis, first, scope)

    def reduce(self, expr: Expr, scope: BlockScope) -> Value:
        if not (product := self._dots.get(expr)):
            return super().reduce(expr, scope)
        total = self.declare("total", self._empty(product))
        with self.loops([] if product.depth in self.resident else [product.depth], expr.args[:1], scope) as inner:
            self.add(Update(total, self._dot(product, total, inner)))
        return self._as_tile(total, product)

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
            tile = self._masked(factor, product.depth, Const(0.0, factor.dtype), frozenset(sides), scope)
            flat = op("reshape", tile, dtype=factor.dtype, attr=tuple(self.blocks[axis] for axis in ordered))
            return self.let("v", flat if ordered[0] is sides[0] else op("trans", flat, dtype=factor.dtype))

        left, right = (
            matrix(product.left, product.rows, product.depth),
            matrix(product.right, product.depth, product.columns),
        )
        return op("dot", left, right, total, dtype=torch.float32, attr="tf32" if _may_be_coarse(product) else "ieee")

    def _as_tile(self, matrix: Value, product: Product) -> Value:
        is_turned = self.dims[product.rows] > self.dims[product.columns]
        shape = self.shape([product.rows, product.columns])
        return self.let(
            "v", op("reshape", op("trans", matrix) if is_turned else matrix, dtype=torch.float32, attr=shape)
        )


def _may_be_coarse(product: Product) -> bool:
    """TF32 holds a number of half precision exactly."""
    factors = product.left, product.right
    is_half = all(each.op == "round" or (each.op == "load" and each.attr.dtype.itemsize == 2) for each in factors)
    return is_half or torch.backends.cuda.matmul.fp32_precision == "tf32"
