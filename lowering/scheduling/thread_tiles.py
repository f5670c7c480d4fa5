"""Schedules a kernel with pairs or products for a CPU.

A row is swept a block of items at a time. For each block, a reduction or a factor is a small buffer with a row for
each item, and a product is one call of `include/product.h`. One sweep serves every statement and reduction that is
ready for it, so attention's three gradients share their scores. Threads take turns at the blocks of a long row.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import torch

from jagfuse.kernels.native import OUT_OF_MEMORY
from jagfuse.lowering import loops
from jagfuse.lowering.loops import Const, Do, If, Loop, Return, Update, Value, chained, op
from jagfuse.lowering.program import Expr, Program, Requirement, cast, walk
from jagfuse.lowering.scheduling.bands import Band, as_bound, band_of, span_within
from jagfuse.lowering.scheduling.scheduler import Span, identity
from jagfuse.lowering.scheduling.thread_values import SLOW, Kept, ThreadScope
from jagfuse.lowering.scheduling.threads import ThreadScheduler
from jagfuse.lowering.scheduling.tiling import Product, Statement, Tiling, operands_of, slope, twins_in

# Eight tiles of the six rows that the registers hold.
BLOCK = 48
# Under a mask, a smaller block computes less above the diagonal, which matters up to this length.
MASKED_BLOCK, MASKED_ROW = 24, 512
# A row with this many multiplications takes some hundreds of microseconds.
LONG_ROW_WORK = 2**22
# A pair costs about this many multiplications, however few it has.
MIN_WORK = 16
# Pairs make much work of few elements.
PAIRED_GRAIN = 1024
# A tile of this many pairs would take some hundreds of gigabytes.
MAX_PARTNERS = 2**30

_MAY_FAULT = ("load", "check", "window", "reduce", "quotient", "modulo")


class ThreadTiles(ThreadScheduler):
    def __init__(self, program: Program, tiling: Tiling) -> None:
        super().__init__(program)
        self._tiling = tiling
        self._bands = {axis: band for axis in tiling.partners if (band := band_of(program, axis, tiling.outer))}
        self._twins = twins_in(program)
        self._factors = {factor for each in tiling.products.values() for factor in (each.left, each.right)}
        has_known_cost = all(axis.extent.axes <= {program.row} for axis in tiling.blocked + tiling.partners)
        shared = tiling.blocked if self.plan.can_split and tiling.blocks_write_apart and has_known_cost else []
        self.plan.split = {axis: LONG_ROW_WORK // max(tiling.work_per_step(axis), MIN_WORK) for axis in shared}

    def nest(self) -> loops.Nest:
        nest = super().nest()
        return replace(nest, grain=PAIRED_GRAIN) if self._tiling.partners else nest

    def row(self, scope: ThreadScope) -> None:
        requirements = self.program.requirements
        quick = [each for each in requirements if not any(expr.op == "item" for expr in walk(each.operands))]
        self.run(quick, scope)
        for axis, limit in self.plan.split.items():
            extent = self.value(axis.extent, scope)
            partners = [self.value(each.extent, scope) for each in self._tiling.partners if each.partner is axis]
            is_long = op("should_defer", chained("mul", [extent, *partners[:1]]), limit)
            self.add(If(op("and", op("gt", extent, 2 * BLOCK), is_long), [Return(op("deferred"))]))
        self.may_be_shared = True
        self.run([each for each in requirements if each not in quick], scope)
        self.loops(self._tiling.heads, (), scope, lambda inner: self.run(self.program.stores, inner))

    def run(self, statements: Sequence[Statement], scope: ThreadScope, terms: Sequence[Expr] = ()) -> None:
        """Runs `statements`, and computes the reductions over items that `terms` need."""
        due: dict[Expr | None, list[Statement]] = {}
        for each in statements:
            due.setdefault(self._tiling.next_axis(each, scope.axes), []).append(each)
        last = due.pop(None, [])
        while (pending := self._pending([*terms, *operands_of(chain(last, *due.values()))], scope)) or due:
            ready = [expr for expr, is_ready in pending.items() if is_ready]
            axis = ready[0].args[1] if ready else next(iter(due))
            assert axis is not None
            is_due = axis in due and not self._pending(operands_of(due[axis]), scope)
            self._sweep(axis, [each for each in ready if each.args[1] is axis], due.pop(axis) if is_due else [], scope)
        self._in_open_loops(last, scope)

    def _pending(self, exprs: Iterable[Expr], scope: ThreadScope) -> dict[Expr, bool]:
        return self._tiling.pending_reductions(exprs, {*scope.values, *scope.kept})

    def _in_open_loops(self, statements: Sequence[Statement], scope: ThreadScope) -> None:
        for group in self.sweeps(statements):
            opened = [replace(each, axes=self._unopened(each, scope)) for each in group]
            if isinstance(opened[0], Requirement):
                self.require(opened[0], scope)
            else:
                self.store(opened, scope, group[0])  # type: ignore[arg-type]

    def _unopened(self, statement: Statement, scope: ThreadScope) -> tuple[Expr, ...]:
        axes = [axis for axis in statement.axes if axis not in scope.axes]
        is_ordered = isinstance(statement, Requirement) or (statement.is_scatter and statement.mode == "set")
        return tuple(axes if is_ordered else self._tiling.order(axes, statement.value))  # type: ignore[union-attr]

    def _sweep(
        self, axis: Expr, reductions: Sequence[Expr], statements: Sequence[Statement], scope: ThreadScope
    ) -> None:
        """One loop over `axis`, for all of `reductions` and `statements`."""
        terms = [expr.args[0] for expr in reductions]
        for term in terms:
            self.hoist([term], term.axes - scope.axes | {axis}, scope)
        for each in statements:
            self.hoist(each.operands, frozenset(each.axes) - scope.axes, scope)
        totals = {expr: self.start_reduction(expr, scope) for expr in reductions}

        def one_place(inner: ThreadScope) -> None:
            self.run(statements, inner, terms)
            for expr, total in totals.items():
                self.combine(expr, total, inner)

        if axis in self.program.serial:
            self.loops([axis], (), scope, one_place)
        else:
            with self._blocks(axis, [*terms, *operands_of(statements)], scope) as block:
                for expr, total in totals.items():
                    self.fold(expr, total, block)
                self._in_open_loops(statements, block)
        for expr, total in totals.items():
            self.merge(expr, total)
            scope.kept[expr] = total

    @contextlib.contextmanager
    def _blocks(self, axis: Expr, exprs: Sequence[Expr], scope: ThreadScope) -> Iterator[ThreadScope]:
        """The loop over the blocks of `axis`. Where `exprs` have a band, each block meets only the partners in it."""
        extent = self.value(axis.extent, scope)
        for inner in (each for each in self._tiling.partners if each.partner is axis):
            self.add(If(op("ge", self.value(inner.extent, scope), MAX_PARTNERS), [Return(OUT_OF_MEMORY)]))
            if any(as_bound(expr, inner) for expr in walk(exprs)):
                scope.kept[cast(inner, torch.int32)] = self.keep(cast(inner, torch.int32), scope)
        banded = [each for each in walk(exprs, scope.values) if each in self._bands and each.partner is axis]
        may_skip = {each: self._may_skip(self._bands[each], extent, scope) for each in banded}
        rank, size = (op("rank_in_team"), op("team_size")) if self.is_shared(axis) else (0, 1)
        step = self.let("block", op("where", op("gt", extent, MASKED_ROW), BLOCK, MASKED_BLOCK)) if banded else BLOCK
        with self.inside(Loop(first := self.fresh("first"), op("mul", rank, step), extent, op("mul", size, step))):
            block = scope.copy()
            span = block.spans[axis] = first, self.let("stop", op("minimum", op("add", first, step), extent))
            for each in banded:
                edges = [self.value(edge, block) if edge else None for edge in self._bands[each].edges]
                block.spans[each] = span_within(self, edges, span, self.value(each.extent, block), may_skip[each])
            yield block

    def _may_skip(self, band: Band, extent: Value, scope: ThreadScope) -> Value:
        may_skip = self.declare("may_skip", Const(False, torch.bool))
        with self.inside(If(op("gt", extent, MASKED_BLOCK))):
            bands, self._bands = self._bands, {}
            self.add(Update(may_skip, self.value(band.is_finite, scope.copy())))
            self._bands = bands
        return may_skip

    def span(self, axis: Expr, scope: ThreadScope) -> Span:
        return scope.spans.get(axis) or (0, self.value(axis.extent, scope))

    def order(self, axes: Iterable[Expr], expr: Expr) -> list[Expr]:
        return self._tiling.order(axes, expr)

    def room_along(self, axis: Expr, is_last: bool, scope: ThreadScope) -> Span:
        first, extent = (scope.spans[axis][0], BLOCK) if axis in self._tiling.blocked else (0, None)
        room = extent or (axis.extent.attr if axis.extent.op == "const" else self.value(axis.extent, scope))
        if not is_last:
            return first, room
        # A constant is worked out as `jf::pitch` would, so that a small buffer can lie on the stack.
        return first, (room + 15) & -16 | 16 if isinstance(room, int) else op("pitch", room)

    def is_worth_keeping(
        self, expr: Expr, free: frozenset[Expr], user_axes: frozenset[Expr], scope: ThreadScope
    ) -> bool:
        if free & ({*self._tiling.heads, *self._tiling.blocked} - scope.spans.keys()):
            return False
        if expr in self._factors and expr.op != "reduce":
            return not self._lies_in_memory(expr)
        if expr.op == "load":  # The innermost loop over pairs then reads nothing but buffers, which have a margin.
            return free < user_axes and len(free) == 1 and next(iter(free)) in self._tiling.partners
        return super().is_worth_keeping(expr, free, user_axes, scope) or (expr.op in SLOW and len(free) == 2)

    def span_to_fill(self, expr: Expr, axis: Expr, scope: ThreadScope) -> Span:
        first, stop = self.span(axis, scope)
        if not self._may_overrun(expr, axis, scope):
            return first, stop
        return first, op("add", first, op("whole_vectors", op("sub", stop, first)))

    def _may_overrun(self, expr: Expr, axis: Expr, scope: ThreadScope) -> bool:
        """A buffer's rows end in a margin, so a loop that reads nothing else needs no scalar tail."""
        steps = [each for each in walk([expr], {*scope.values, *scope.kept}) if axis in each.axes]
        read = [expr, *(arg for each in steps for arg in each.args)]
        buffers = [scope.kept[each] for each in read if each in scope.kept and axis in each.axes]
        return not any(each.op in _MAY_FAULT for each in steps) and all(each.axes[-1] is axis for each in buffers)

    def accumulate(
        self, expr: Expr, into: Kept, inner: Sequence[Expr], scope: ThreadScope, span: Span | None = None
    ) -> None:
        """Rows of pairs are short, and OpenMP's own reductions end in a slow loop. This keeps a vector of sums."""
        term, axis = expr.args
        self.hoist([term], frozenset([axis, *inner]), scope)
        if inner or not axis.partner or not self._may_overrun(term, axis, scope):
            return super().accumulate(expr, into, inner, scope, span)
        start, stop = span or self.span(axis, scope)
        width, sums = op("vector_width"), self.fresh("sums", expr.dtype, is_array=True)
        self.block += [loops.Allocate(sums, (width,)), Do(op("clear", sums, width, identity(expr)))]
        with self.inside(Loop(first := self.fresh("first"), start, stop, width)):
            left = self.let("left", _narrow(op("smaller", op("sub", stop, first), width)))
            with self.inside(Loop(lane := self.fresh("d"), 0, width, is_vector=True)):
                value = self.value(term, scope.inside(axis, self.let("j", op("add", first, lane))))
                counted = op("where", op("lt", _narrow(lane), left), value, identity(expr), dtype=expr.dtype)
                self.add(loops.Store(sums, lane, counted, expr.attr))
        self.update(into, op("across", sums, dtype=expr.dtype, attr=expr.attr), scope, expr.attr)

    def compute(self, expr: Expr, scope: ThreadScope) -> Value:
        """A mask compares places in 32 bits, of which twice as many fit a vector."""
        inner = next((axis for axis in expr.axes if axis.partner), None)
        if not (inner and expr not in scope.kept and (found := as_bound(expr, inner))):
            return super().compute(expr, scope)
        bound, is_left = found
        limit = op("smaller", op("larger", self.value(bound, scope), -1), MAX_PARTNERS)
        sides = self.value(cast(inner, torch.int32), scope), _narrow(limit)
        return self.let("v", op(expr.op, *sides[:: 1 if is_left else -1], dtype=torch.bool))

    def keep(self, expr: Expr, scope: ThreadScope) -> Kept:
        return self._twin(expr, scope) or super().keep(expr, scope)

    def _twin(self, expr: Expr, scope: ThreadScope) -> Kept | None:
        """A buffer that holds `expr` already, under other names for its lanes."""
        number, lanes = self._twins.get(expr, (None, []))
        for other, kept in scope.kept.items():
            if number is not None and self._twins.get(other, (None,))[0] == number:
                names = dict(zip(self._twins[other][1], lanes, strict=True))
                if all(old is new or (old in kept.axes and new not in scope.axes) for old, new in names.items()):
                    return replace(kept, axes=tuple(names.get(axis, axis) for axis in kept.axes))
        return None

    def reduce(self, expr: Expr, scope: ThreadScope) -> Kept:
        if twin := self._twin(expr, scope):
            return twin
        if expr.args[1] in self._tiling.blocked:
            self._sweep(expr.args[1], [expr], [], scope)
            return scope.kept[expr]
        if not self._is_product(expr, scope):
            return super().reduce(expr, scope)
        self.hoist(expr.args, expr.args[0].axes - scope.axes | {expr.args[1]}, scope)
        result = self.keep_room("t", expr.dtype, self.order(expr.axes - scope.axes, expr), scope)
        self._multiply(self._tiling.products[expr], result, False, scope)
        return result

    def fold(self, expr: Expr, result: Kept, scope: ThreadScope, starts: bool = False) -> None:
        if not self._is_product(expr, scope):
            return super().fold(expr, result, scope, starts)
        self.hoist(expr.args, expr.args[0].axes - scope.axes, scope)
        self._multiply(self._tiling.products[expr], result, True, scope)

    def _is_product(self, expr: Expr, scope: ThreadScope) -> bool:
        product = self._tiling.products.get(expr)
        return product is not None and not {product.rows, product.columns, product.depth} & scope.axes

    def _lies_in_memory(self, factor: Expr) -> bool:
        """Whether a product can read `factor` where it is. Only the right one may be of a narrower type."""
        products = [each for each in self._tiling.products.values() if factor in (each.left, each.right)]
        if factor.op != "load" or any(each.left is factor and factor.attr.dtype != factor.dtype for each in products):
            return False
        if any(axis.partner for axis in factor.axes):  # Every block reads it, so it is best copied together once.
            return False
        if factor.attr.members and not factor.args[0].axes <= self.program.serial:
            return False
        return all(slope(place, axis) for place in factor.args for axis in factor.axes - self.program.serial)

    def _multiply(self, product: Product, result: Kept, adds: bool, scope: ThreadScope) -> None:
        sides = product.rows, product.columns, product.depth

        def body(inner: ThreadScope) -> None:
            corner, counts = inner, []
            for axis in sides:
                first, stop = self.span(axis, inner)
                corner = corner.inside(axis, first)
                counts.append(op("sub", stop, first) if first else stop)
            left = self._matrix(product.left, product.rows, product.depth, corner)
            right = self._matrix(product.right, product.depth, product.columns, corner)
            into = op("add", result.var, self.place(result, corner))
            self.add(Do(op("multiply", into, result.stride(product.rows), left, right, *counts, int(adds))))

        self.loops([axis for axis in result.axes if axis not in sides], (), scope, body)

    def _matrix(self, factor: Expr, rows: Expr, columns: Expr, corner: ThreadScope) -> Value:
        if kept := corner.kept.get(factor):
            return op("matrix", op("add", kept.var, self.place(kept, corner)), kept.stride(rows), kept.stride(columns))

        def stride(axis: Expr) -> Value:
            steps = [(dim, slope(place, axis)) for dim, place in enumerate(factor.args) if axis in place.axes]
            terms = (self.strided(factor.attr, dim, self.value(step, corner)) for dim, step in steps if step)
            return chained("add", terms)

        start = op("add", self.array(factor.attr), self.offset(factor.attr, factor.args, corner))
        return op("matrix", start, stride(rows), stride(columns))


def _narrow(value: Value) -> Value:
    return op("cast", value, dtype=torch.int32)
