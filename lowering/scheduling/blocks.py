"""Schedules a row kernel for a GPU.

A program takes a few rows. Every value is a tile `[rows, items, *lanes]`, with size 1 where it does not
vary. Lanes that fit stay in registers; items, and lanes that do not fit, are swept a block at a time.
If there are few rows, several programs take turns at the blocks of the same ones.
Additions to a place that two rows may share are atomic, so their order can vary from run to run.
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from jagfuse.ir.reductions import identity_of
from jagfuse.kernels.tuning import LONG_ROW_ELEMENTS, NARROWEST
from jagfuse.lowering import loops
from jagfuse.lowering.loops import Const, If, Loop, Op, Parallel, Update, Value, Var, chained, op
from jagfuse.lowering.program import INDEX, ZERO, Expr, Failure, Program, Steps, Store, walk
from jagfuse.lowering.scheduling.scheduler import Scheduler, Scope, identity, loses_nan, only_nan
from jagfuse.lowering.scheduling.tiling import Statement, operands_of, slope


class Blocking(NamedTuple):
    """The size of a program's tiles."""

    elements: int
    items: int
    """At most. Rows fill what they leave."""
    warps: int


BLOCKINGS = USUAL, *_ = Blocking(512, 16, 2), Blocking(256, 4, 1), Blocking(256, 32, 2), Blocking(1024, 64, 4)
"""Small programs, each on few rows, let the GPU even out the rows' lengths."""
WITHOUT_ITEMS = Blocking(1024, 1, 4)
WITH_STEPS = Blocking(128, 1, 1), Blocking(512, 16, 2)
"""A step waits for the one before, so the more programs there are, the more of those waits overlap."""
MOST_LANES, MOST_WARPS = 1024, 8
DYNAMIC_BLOCK_LANES = 64

PART, _PARTS = Var("part"), op("parts")
"""Which of the programs that share some rows this is, and how many they are."""
_STATUS, _SAW_LONG_ROW = Var("status", torch.int32, True), Var("saw_long_row", torch.int32, True)


@dataclass
class BlockScope(Scope):
    """`masks` says where each open axis is in range, and where each check has passed."""

    masks: dict[Expr, Value] = field(default_factory=dict)

    def copy(self) -> "BlockScope":
        return BlockScope(self.axes, dict(self.values), dict(self.masks))


class BlockScheduler(Scheduler[BlockScope]):
    more_arrays: tuple[Var, ...] = ()

    def __init__(self, program: Program, reports: bool, blocking: Blocking) -> None:
        super().__init__(program)
        self._reports, self.blocking = reports, blocking
        self.dims, self.blocks = self.lay_out()
        """The dimension of a tile that each axis runs along, and its size. An axis with items of its own has none."""
        lanes = [axis for axis in self.dims if axis.op == "lane"]
        self.resident = [axis for axis in lanes if axis.extent.op == "const" and axis.extent.attr <= self.blocks[axis]]
        """The lanes that fit in one block, and so need no loop."""

    def lay_out(self) -> tuple[dict[Expr, int], dict[Expr, int]]:
        program = self.program
        lanes = [expr for expr in program.exprs if expr.op == "lane"]
        items = [expr for expr in program.exprs if expr.op == "item" and expr not in program.serial]
        dims = {program.row: 0} | dict.fromkeys(items, 1) | {axis: 1 + bool(items) + axis.attr for axis in lanes}
        blocks, width = _lane_blocks(program, lanes)
        if (growth := width // self.blocking.elements) > 1:  # Lanes stay in registers, in more warps.
            self.blocking = Blocking(width, 1, min(growth * self.blocking.warps, MOST_WARPS))
        depth = min(self.blocking.items, self.blocking.elements // width) if items else 1
        rows = min(128, self.blocking.elements // (width * depth))
        return dims, blocks | dict.fromkeys(items, depth) | {program.row: rows}

    @property
    def shares_rows(self) -> bool:
        """Whether several programs may be launched for the same rows."""
        return not self.program.steps and any(map(self._shared_axis, self.program.statements))

    def _shared_axis(self, statement: Statement) -> Expr | None:
        """The items whose blocks may be taken by different programs."""
        items = (axis for axis in statement.axes if axis.op == "item" and axis in self.dims)
        return next((axis for axis in items if has_any_order(statement, axis)), None)

    def nest(self) -> loops.Nest:
        self.programs()
        arrays = [*[_STATUS] * self._reports, _SAW_LONG_ROW, *self.more_arrays]
        parameters = [*self.parameters(), *(loops.Parameter(each, is_written=True) for each in arrays)]
        return loops.Nest(self.program.name, parameters, self.block, warps=self.blocking.warps)

    def programs(self) -> None:
        row = self.program.row
        with (
            self.inside(Parallel(Var("first_row"), self.value(row.extent, BlockScope()), self.blocks[row])) as grid,
            self.inside(Parallel(PART, _PARTS)) if self.shares_rows else contextlib.nullcontext(),
        ):
            scope = self.open_rows(grid.index)
            if items := self.program.own_items():
                self.note_long_rows(items, scope)
            if self.program.steps:
                self._take_steps(self.program.steps, scope)
            else:
                self.statements(scope)

    def _take_steps(self, steps: Steps, scope: BlockScope) -> None:
        axis, exprs = steps.axis, operands_of(self.program.stores)
        if steps.is_last is None:
            with self.loops([axis], exprs, scope) as inner:
                return self._one_step(steps, inner)
        limit = self.declare("limit", self.spread(self.live_extent(axis, scope), [self.program.row]))
        with (
            self.loops([axis], exprs, scope) as inner,
            self.inside(If(op("lt", step := inner.values[axis], op("largest", limit)))),
        ):
            is_running = inner.masks[axis] = self.let("mask", op("and", inner.masks[axis], op("lt", step, limit)))
            self._one_step(steps, inner)
            self.add(Update(limit, op("where", op("and", is_running, self.value(steps.is_last, inner)), step, limit)))

    def _one_step(self, steps: Steps, scope: BlockScope) -> None:
        for stage in steps.stages:
            self.run(stage, scope)
            self.add(loops.Do(op("barrier")))

    def note_long_rows(self, items: Sequence[Expr], scope: BlockScope) -> Value:
        """Tells the tuner if there are any, and gives their mask."""
        limits = {axis: LONG_ROW_ELEMENTS // max(self.program.item_elements(axis), NARROWEST) for axis in items}
        tests = [op("gt", self.value(axis.extent, scope), limit) for axis, limit in limits.items()]
        is_long = self.let("long", op("and", chained("or", tests), scope.masks[self.program.row]))
        self.add(loops.Store(_SAW_LONG_ROW, self.zeros([self.program.row], torch.int32), 1, mask=is_long))
        return is_long

    def open_rows(self, first: Value) -> BlockScope:
        scope = self.open(self.program.row, first, BlockScope())
        for axis in self.resident:
            scope = self.open(axis, 0, scope)
        return scope

    def statements(self, scope: BlockScope) -> None:
        self.run(self.program.statements, scope)

    def run(self, statements: Sequence[Statement], scope: BlockScope) -> None:
        unshared = []
        for group in self.sweeps(statements):
            if self.shares_rows and (axis := self._shared_axis(group[0])):
                self.sweep(group, scope, axis)
            else:
                unshared.append(group)
        with self.inside(If(op("eq", PART, 0))) if unshared and self.shares_rows else contextlib.nullcontext():
            for group in unshared:
                self.sweep(group, scope)

    def bounds(self, axis: Expr, stop: Value, exprs: Sequence[Expr], scope: BlockScope) -> tuple[Value, Value, int]:
        """This program's loop over the blocks of `axis`, which ends by `stop` and computes `exprs`."""
        return Const(0), stop, self.blocks.get(axis, 1)

    def unopened(self, axes: Iterable[Expr], scope: BlockScope) -> list[Expr]:
        """Lanes go outside, so that a reduction over items is not repeated for each block of items."""
        return sorted((axis for axis in axes if axis not in scope.axes), key=lambda axis: axis.op == "item")

    def sweep(self, statements: Sequence[Statement], scope: BlockScope, shared: Expr | None = None) -> None:
        first, exprs = statements[0], [expr for each in statements for expr in each.operands]
        axes = self.unopened(first.axes, scope)
        if isinstance(first, Store) and first.mode == "scan":
            with self.loops(axes[:-1], exprs, scope) as outer:
                return self._scan(first, axes[-1], outer)
        with self.loops(axes, exprs, scope, shared) as inner:
            for each in statements:
                if isinstance(each, Store):
                    self.store(each, self.value(each.value, inner), inner)
                else:
                    self._fail_unless(self.value(each.condition, inner), each.failure, each.axes, inner)

    def _scan(self, store: Store, item: Expr, scope: BlockScope) -> None:
        dtype, dim, combine = store.value.dtype, self.dims.get(item), store.combine
        shape = self.shape({self.program.row, *store.axes} - {item})
        neutral = op("broadcast", loops.Const(identity_of(combine, dtype), dtype), attr=shape)
        total = self.declare("total", neutral)
        with self.loops([item], store.operands, scope) as inner:
            mask = self.mask([item, *store.axes], (), inner)
            terms = self.let("v", op("where", mask, self.value(store.value, inner), neutral, dtype=dtype))
            partial = terms if dim is None else self._running(terms, combine, {*store.axes}, item)
            self.store(store, self.let("v", op(combine, total, partial, dtype=dtype)), inner)
            self.add(Update(total, terms if dim is None else op("fold", terms, attr=(combine, dim)), combine))

    def _running(self, terms: Value, combine: str, axes: set[Expr], item: Expr) -> Value:
        """Triton 3.6 cannot compile a scan of a tile that a reduction has left with a dimension of size 1."""
        shape, dim = self.shape({self.program.row, *axes}), self.dims[item]
        if shape[dim] == 1:
            return terms
        before, after = ([size for size in sizes if size > 1] for sizes in (shape[:dim], shape[dim:]))
        squeezed = op("reshape", terms, dtype=loops.dtype_of(terms), attr=(*before, *after))
        running = op("running", squeezed, dtype=squeezed.dtype, attr=(combine, len(before)))
        return self.let("v", op("reshape", running, dtype=running.dtype, attr=shape))

    def store(self, store: Store, value: Value, scope: BlockScope) -> None:
        axes = {self.program.row, *store.axes}
        offset, mask = (
            self.spread(self.offset(store.buffer, store.index, scope), axes),
            self.mask(axes, store.index, scope),
        )
        tile = op("broadcast", _converted(value, store.buffer.dtype), attr=self.shape(axes))
        self.add(loops.Store(self.array(store.buffer), offset, tile, "add" if store.mode == "add" else None, mask))

    @contextlib.contextmanager
    def loops(
        self, axes: Sequence[Expr], exprs: Sequence[Expr], scope: BlockScope, shared: Expr | None = None
    ) -> Iterator[BlockScope]:
        """The programs of a row take turns at the blocks of the `shared` axis."""
        if not axes:
            yield scope
            return
        axis = axes[0]
        self.hoist([axis, *exprs], axis, scope)
        longest = op("largest", self.live_extent(axis, scope)) if axis.op == "item" else self.value(axis.extent, scope)
        start, stop, step = self.bounds(axis, self.let("stop", longest), exprs, scope)
        steps = (op("mul", PART, step), stop, op("mul", _PARTS, step)) if axis is shared else (start, stop, step)
        with (
            self.inside(Loop(self.fresh("first"), *steps)) as loop,
            self.loops(axes[1:], exprs, self.open(axis, loop.index, scope), shared) as inner,
        ):
            yield inner

    def live_extent(self, item: Expr, scope: BlockScope) -> Value:
        """Rows that have failed a check may have any length, so they count as empty."""
        parents = item.axes - {item}
        passed = [check for check in scope.masks if not check.is_axis and check.axes <= parents]
        return op("where", self.mask(parents, passed, scope), self.value(item.extent, scope), 0)

    def open(self, axis: Expr, first: Value, scope: BlockScope) -> BlockScope:
        """The scope in which `axis` is a block from `first`. A reduction may open an axis that is already open."""
        places = op("add", first, self.places_along(axis, self.blocks[axis])) if axis in self.dims else first
        index = self.let({"row": "row", "item": "j", "lane": "d"}[axis.op], places)
        inside = self.is_inside(axis, first, index, scope)
        mask = chained("and", [inside, *self._masks(axis.axes - {axis} if axis.op == "item" else (), (), scope)])
        values, masks = (
            {expr: value for expr, value in known.items() if axis not in expr.axes}
            for known in (scope.values, scope.masks)
        )
        return BlockScope(scope.axes | {axis}, values | {axis: index}, masks | {axis: self.let("mask", mask)})

    def is_inside(self, axis: Expr, first: Value, index: Value, scope: BlockScope) -> Value:
        return op("lt", index, self.value(axis.extent, scope), dtype=torch.bool)

    def places_along(self, axis: Expr, count: int) -> Op:
        return op("tile", attr=(count, self.dims[axis], 1 + max(self.dims.values())))

    def hoist(self, exprs: Iterable[Expr], axis: Expr, scope: BlockScope) -> None:
        pending, seen = list(exprs)[::-1], set()
        while pending:
            if (expr := pending.pop()) not in seen:
                seen.add(expr)
                if expr.axes <= scope.axes - {axis}:
                    self.value(expr, scope)
                else:
                    pending += reversed(expr.args)

    def shape(self, axes: Iterable[Expr]) -> tuple[int, ...]:
        sizes = {self.dims[axis]: self.blocks[axis] for axis in axes if axis in self.dims}
        return tuple(sizes.get(dim, 1) for dim in range(1 + max(self.dims.values())))

    def zeros(self, axes: Iterable[Expr], dtype: torch.dtype = INDEX) -> Op:
        return op("zeros", dtype=dtype, attr=self.shape(axes))

    def spread(self, offset: Value, axes: Iterable[Expr]) -> Op:
        """An offset need not vary along all the axes of its access, but must have their shape."""
        return op("add", offset, self.zeros(axes))

    def _masks(self, axes: Iterable[Expr], index: Iterable[Expr], scope: BlockScope) -> list[Value]:
        wanted = {*axes, *(expr for expr in walk(index) if expr.op in ("check", "window"))}
        return [mask for expr, mask in scope.masks.items() if expr in wanted]

    def mask(self, axes: Iterable[Expr], index: Iterable[Expr], scope: BlockScope) -> Value:
        return chained("and", self._masks(axes, index, scope))

    def _fail_unless(self, condition: Value, failure: Failure, axes: Iterable[Expr], scope: BlockScope) -> None:
        axes = {self.program.row, *axes}
        failed = self.let("failed", chained("and", [op("eq", condition, 0), *self._masks(axes, (), scope)]))
        if self._reports:
            self.add(loops.Store(_STATUS, self.zeros(axes, torch.int32), self.program.code(failure), mask=failed))
        else:
            self.add(loops.Assert(op("eq", failed, 0), failure.message))

    def compute(self, expr: Expr, scope: BlockScope) -> Value:
        if expr.op == "reduce":
            return self.reduce(expr, scope)
        operands = [self.value(arg, scope) for arg in expr.args]
        if expr.op in ("check", "window"):
            start, count, bound = operands[:3] if expr.op == "window" else (operands[0], 1, operands[1])
            inside = [op("ge", start, 0), op("le", start, op("sub", bound, count))]
            if expr.op == "window":
                fits: Value = op("or", op("eq", count, 0), chained("and", [op("gt", count, 0), *inside]))
            else:
                fits = chained("and", inside)
            scope.masks[expr] = self.let("fits", fits)
            self._fail_unless(scope.masks[expr], expr.attr, expr.axes, scope)
            return start
        if expr.op == "load":
            offset, masks = (
                self.spread(self.offset(expr.attr, expr.args, scope), expr.axes),
                self._masks(expr.axes, expr.args, scope),
            )
            load = op(
                "load", self.array(expr.attr), offset, *[chained("and", masks)] * bool(masks), dtype=expr.attr.dtype
            )
            return self.let("v", _converted(load, expr.dtype))
        return self.let("v", self.pointwise(expr, scope))

    def pointwise(self, expr: Expr, scope: BlockScope) -> Op:
        """A correctly rounded division takes ten times as long, and gains nothing where an operand is not exact."""
        value = super().pointwise(expr, scope)
        return replace(value, attr="approximate") if expr.op == "div" and expr in self._inexact else value

    @functools.cached_property
    def _inexact(self) -> set[Expr]:
        found = self.approximations()
        for expr in self.program.exprs:
            found.update([expr] if expr.dtype.is_floating_point and not found.isdisjoint(expr.args) else ())
        return found

    def approximations(self) -> set[Expr]:
        return {expr for expr in self.program.exprs if expr.op == "exp"}

    def reduce(self, expr: Expr, scope: BlockScope) -> Value:
        (term, axis), empty = expr.args, identity(expr)
        total = self.declare("total", op("broadcast", empty, dtype=expr.dtype, attr=self.shape(expr.axes | {axis})))
        with self.loops([] if axis in self.resident else [axis], [term], scope) as inner:
            value = op("where", self.mask([axis], (), inner), self.value(term, inner), empty, dtype=expr.dtype)
            self.add(Update(total, self.let("v", value), expr.attr))
        return self.fold(expr, total) if axis in self.dims else total

    def fold(self, expr: Expr, total: Value) -> Value:
        """Reduces a tile of partial results of `expr` along its axis."""
        dim = self.dims[expr.args[1]]
        parts = [op("fold", total, dtype=expr.dtype, attr=(loops.IGNORING_NAN.get(expr.attr, expr.attr), dim))]
        parts += [op("fold", only_nan(total), attr=("add", dim))] if loses_nan(expr) else []
        return self.let("v", op("cast", chained("add", parts), dtype=expr.dtype))


def power_of_two(lane: Expr) -> int:
    return 1 << max(lane.extent.attr - 1, 0).bit_length() if lane.extent.op == "const" else DYNAMIC_BLOCK_LANES


def has_any_order(statement: Statement, item: Expr) -> bool:
    """Whether the blocks of `item` may run at once. Additions may, since they are atomic."""
    if not isinstance(statement, Store) or statement.mode == "add":
        return True
    is_apart = not statement.is_scatter or any(slope(place, item) not in (None, ZERO) for place in statement.index)
    return statement.mode == "set" and is_apart


def _lane_blocks(program: Program, lanes: list[Expr]) -> tuple[dict[Expr, int], int]:
    """The block of each lane, and the most elements that a value then has for one item."""
    blocks = {axis: power_of_two(axis) for axis in lanes}
    shapes = [[axis for axis in lanes if axis in expr.axes] for expr in program.exprs]
    shapes += [[axis for axis in lanes if axis in store.axes] for store in program.stores]

    def elements(shape: list[Expr]) -> int:
        return math.prod(blocks[axis] for axis in shape)

    while (width := max(map(elements, shapes))) > MOST_LANES:
        blocks[max(max(shapes, key=elements), key=blocks.__getitem__)] //= 2
    return blocks, width


def _converted(value: Value, dtype: torch.dtype) -> Value:
    """Flags lie in memory as bytes."""
    return value if loops.dtype_of(value) == dtype != torch.bool else op("cast", value, dtype=dtype)
