"""Schedules a row kernel for a CPU.

Threads take rows. Within a row, every reduction is a loop nest of its own with a contiguous innermost loop
for the compiler to vectorise. Reductions, checked indices, and values that would be computed once for each
lane are kept in small buffers. Wide values are computed where they are used, and never stored.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from jagfuse.ir.reductions import identity_of
from jagfuse.lowering import loops
from jagfuse.lowering.loops import Const, Do, If, Loop, Return, Update, Value, Var, chained, op
from jagfuse.lowering.program import (
    INDEX,
    ZERO,
    Buffer,
    Expr,
    Failure,
    Output,
    Program,
    Requirement,
    Store,
    run_of,
    walk,
)
from jagfuse.lowering.scheduling.plan import (
    MAX_STACK_ELEMENTS,
    STREAMED_BYTES,
    Plan,
    gather_at,
    is_run_of,
    loop_order,
    may_stream,
)
from jagfuse.lowering.scheduling.scheduler import Scheduler, Scope, identity, loses_nan, only_nan

# Long sums go through partial sums of this many items, which keeps their rounding error near eager's.
SUM_CHUNK = 256
# How many items ahead a table's rows are requested. On a Zen 3, 16 beat 8 and 32 for rows of 256 bytes.
ITEMS_AHEAD = 16

_ALWAYS_KEPT = ("reduce", "check", "window")
_SLOW = ("exp", "log", "erf", "sin", "cos")

Body = Callable[["_Scope"], None]
Span = tuple[Value, Value]


@dataclass(frozen=True)
class _Kept:
    """A variable with an element for each point of `axes`."""

    var: Var
    axes: tuple[Expr, ...]


@dataclass
class _Scope(Scope):
    kept: dict[Expr, _Kept] = field(default_factory=dict)

    def inside(self, axis: Expr, index: Var) -> "_Scope":
        return _Scope(self.axes | {axis}, self.values | {axis: index}, dict(self.kept))

    def copy(self) -> "_Scope":
        return _Scope(self.axes, dict(self.values), dict(self.kept))


class ThreadScheduler(Scheduler[_Scope]):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._plan = Plan(program)
        self._slots = 0
        self._may_be_shared = False
        self._prefetched: set[Expr] = set()

    def nest(self) -> loops.Nest:
        plan, row, scope = self._plan, self.program.row, _Scope()
        rows, index = self.value(row.extent, scope), Var("row")
        known = _Scope(values={expr: op("total", at, dtype=expr.dtype) for at, expr in enumerate(plan.totals)})
        for place, total in enumerate(plan.totals):
            self.add(Do(op("set_total", place, self.value(total, scope))))
        if plan.prefixes or plan.runs:
            with self.inside(loops.Survey(index, rows)):
                self._survey(known.inside(row, index))
        for output in self.program.outputs:
            self._start(output, scope)
        is_safe = Const(False, torch.bool) if plan.is_serial else op("runs_in_order")
        with self.inside(loops.Parallel(index, rows, only_if=is_safe, shares_steps=bool(plan.split))):
            self._row(known.inside(row, index))
        survey = len(plan.prefixes), len(plan.runs), len(plan.totals)
        return loops.Nest(self.program.name, self.parameters(), self.block, survey)

    def _start(self, output: Output, scope: _Scope) -> None:
        """Gives a result its first value, unless the survey has shown that the rows will write all of it."""
        if isinstance(output.initial, Expr):
            count = self._product(output.buffer.shape, scope)
            fill = Do(op("fill", self.array(output.buffer), count, self.value(output.initial, scope)))
            store = next((each for each in self._plan.gapless if each.buffer == output.buffer), None)
            self.add(If(op("not", self._covers(store)), [fill]) if store else fill)

    def _survey(self, scope: _Scope) -> None:
        for place, prefix in enumerate(self._plan.prefixes):
            self.add(Do(op("extend_prefix", place, scope.values[self.program.row], self.value(prefix.args[0], scope))))
        for place, run in enumerate(self._plan.runs.values()):
            self.add(Do(op("add_run", place, self.value(run, scope), self.value(run.args[1], scope))))

    def _row(self, scope: _Scope) -> None:
        for statements in self.sweeps():
            first = statements[0]
            stores = [each for each in statements if isinstance(each, Store)]
            if not self._may_be_shared and (stores or any(expr.op == "item" for expr in walk(first.operands))):
                self._defer_if_long(scope)
            if isinstance(first, Requirement):
                self._require(first, scope)
            elif first.mode == "scan":
                self._scan(first, scope)
            elif first in self._plan.gapless:
                with self.inside(If(self._covers(first))) as branch:
                    self._store(stores, "set", scope.copy())
                with self.filling(branch.otherwise):
                    self._store(stores, "add", scope.copy())
            else:
                self._store(stores, first.mode, scope)

    def _defer_if_long(self, scope: _Scope) -> None:
        """From here on, the row's items may be shared among threads."""
        for axis, limit in self._plan.split.items():
            self.add(If(op("should_defer", self.value(axis.extent, scope), limit), [Return(op("deferred"))]))
        self._may_be_shared = True

    def _span(self, axis: Expr, scope: _Scope) -> Span:
        """The part of `axis` that this thread runs over."""
        extent = self.value(axis.extent, scope)
        if not self._is_shared(axis):
            return 0, extent
        return self.let("first", op("first_of_share", extent)), self.let("stop", op("stop_of_share", extent))

    def _is_shared(self, axis: Expr) -> bool:
        return self._may_be_shared and axis in self._plan.split

    def _covers(self, store: Store) -> Value:
        return op("runs_cover", list(self._plan.runs).index(store), self.value(store.buffer.shape[0], _Scope()))

    def _store(self, stores: Sequence[Store], mode: str, scope: _Scope) -> None:
        axes, exprs = stores[0].axes, [expr for store in stores for expr in store.operands]
        if self._plan.split and not any(map(self._is_shared, axes)):
            # Every thread takes part in the reductions, and then one writes.
            self._hoist(exprs, frozenset(axes), scope)
            with self.inside(If(op("leads"))):
                return self._write(stores, mode, exprs, scope.copy())
        self._write(stores, mode, exprs, scope)

    def _write(self, stores: Sequence[Store], mode: str, exprs: Sequence[Expr], scope: _Scope) -> None:
        def body(inner: _Scope) -> None:
            for store in stores:
                offset, value = self.offset(store.buffer, store.index, inner), self.value(store.value, inner)
                self.add(loops.Store(self.array(store.buffer), offset, value, "add" if mode == "add" else None))

        axes = stores[0].axes
        if mode == "set" and all(map(may_stream, stores)):
            self._hoist(exprs, frozenset(axes), scope)
            return self._nest(axes[:-1], exprs, scope, lambda outer: self._write_lines(stores, exprs, outer))
        # Two items of a row may be sent to one place, and then their order matters.
        distinct = not (axes and stores[0].is_scatter) or any(axes[-1] in (at, run_of(at)[1]) for at in stores[0].index)
        self._nest(axes, exprs, scope, body, is_vector=distinct)

    def _write_lines(self, stores: Sequence[Store], exprs: Sequence[Expr], scope: _Scope) -> None:
        """Gathers the last dimension on the stack, from where a large result can be written past the caches."""
        lane = stores[0].axes[-1]
        lines = {store: self._keep_room("line", store.buffer.dtype, [lane], scope) for store in stores}

        def body(inner: _Scope) -> None:
            for store, line in lines.items():
                self._update(line, self.value(store.value, inner), inner)

        self._nest([lane], exprs, scope, body, is_vector=True)
        for store, line in lines.items():
            buffer = store.buffer
            start = op("add", self.array(buffer), self.offset(buffer, (*store.index[:-1], ZERO), scope))
            is_large = op("ge", self._product(buffer.shape, scope), STREAMED_BYTES // buffer.dtype.itemsize)
            self.add(Do(op("write_lines", start, line.var, is_large)))

    def _scan(self, store: Store, scope: _Scope) -> None:
        item = [axis for axis in store.axes if axis.op == "item"][-1]

        def line_of_items(outer: _Scope) -> None:
            def step(inner: _Scope) -> None:
                self.add(Update(total, self.value(store.value, inner), store.combine))
                self.add(loops.Store(self.array(store.buffer), self.offset(store.buffer, store.index, inner), total))

            dtype = torch.float64 if store.value.dtype.is_floating_point else INDEX
            total = self.declare("total", Const(identity_of(store.combine, dtype), dtype))
            self._nest([item], store.operands, outer, step)

        self._nest([axis for axis in store.axes if axis is not item], store.operands, scope, line_of_items)

    def _require(self, requirement: Requirement, scope: _Scope) -> None:
        def body(inner: _Scope) -> None:
            self._fail_unless(self.value(requirement.condition, inner), requirement.failure)

        self._nest(requirement.axes, requirement.operands, scope, body)

    def _fail_unless(self, condition: Value, failure: Failure) -> None:
        self.add(If(op("not", condition), [Return(self.program.code(failure))]))

    def _nest(
        self,
        axes: Sequence[Expr],
        exprs: Sequence[Expr],
        scope: _Scope,
        body: Body,
        is_vector: bool = False,
        span: Span | None = None,
    ) -> None:
        """Loops over `axes` around `body`, which uses `exprs`. `span` is the first one's, `is_vector` the last's."""
        self._hoist(exprs, frozenset(axes), scope)
        if not axes:
            return body(scope)
        axis, index = axes[0], self.fresh("j" if axes[0].op == "item" else "d")
        is_innermost = len(axes) == 1 and axis not in self.program.serial
        with self.inside(Loop(index, *(span or self._span(axis, scope)), is_vector=is_vector and is_innermost)):
            inner = scope.inside(axis, index)
            if axis.op == "item" and axes[1:]:
                self._prefetch_runs(axis, exprs, inner)
            self._nest(axes[1:], exprs, inner, body, is_vector)

    def _prefetch_runs(self, item: Expr, exprs: Sequence[Expr], scope: _Scope) -> None:
        """The hardware follows a run of items only to the end of a page, so the next page is asked for."""
        for load in walk(exprs):
            if is_run_of(item, load) and load.args[0].axes <= scope.axes and load not in self._prefetched:
                self._prefetched.add(load)
                offset = self.offset(load.attr, (load.args[0], ZERO), scope)
                self.add(Do(op("prefetch_next_page", self.array(load.attr), offset)))

    def _prefetch_ahead(self, check: Expr, scope: _Scope) -> None:
        """In the first loop that reads a table, asks for a later item's row. That may belong to a later row."""
        gather = gather_at(check, self.program)
        if gather.ids and gather.place and gather.tables and check not in self._prefetched:
            self._prefetched.add(check)
            ahead = op("add", self.value(gather.place, scope), ITEMS_AHEAD)
            place = op("minimum", ahead, op("sub", self.value(gather.ids.shape[0], scope), 1))
            self._prefetch(gather.tables, op("load", self.array(gather.ids), self.strided(gather.ids, 0, place)), scope)

    def _prefetch(self, tables: Sequence[Buffer], row: Value, scope: _Scope) -> None:
        for table in tables:
            self.add(
                Do(op("prefetch", self.array(table), self.strided(table, 0, row), self.value(table.shape[1], scope)))
            )

    def _hoist(self, exprs: Iterable[Expr], axes: frozenset[Expr], scope: _Scope) -> None:
        """Computes now whatever part of `exprs` should not wait for the loops over `axes`."""
        pending, seen = [(expr, axes) for expr in reversed(list(exprs))], set()
        while pending:
            expr, user_axes = pending.pop()
            free = expr.axes - scope.axes
            if expr in scope.values or (expr, user_axes) in seen:
                continue
            seen.add((expr, user_axes))
            if not free:
                self.value(expr, scope)
            elif expr in scope.kept:
                continue
            elif not free & self.program.serial and _is_worth_keeping(expr, free, user_axes):
                scope.kept[expr] = self._reduce(expr, scope) if expr.op == "reduce" else self._keep(expr, scope)
            else:
                inner = free | {expr.args[1]} if expr.op == "reduce" else free
                pending += [(arg, inner) for arg in reversed(expr.args)]

    def _keep(self, expr: Expr, scope: _Scope) -> _Kept:
        axes = loop_order(expr.axes - scope.axes, expr)
        self._hoist(expr.args, frozenset(axes), scope)
        kept = self._keep_room("t", expr.dtype, axes, scope)

        def body(inner: _Scope) -> None:
            inner.values[expr] = self.compute(expr, inner)
            self._update(kept, inner.values[expr], inner)
            if expr.op == "check" and (gather := gather_at(expr, self.program)).ids is None:
                self._prefetch(gather.tables, inner.values[expr], inner)

        self._nest(axes, expr.args, scope, body, is_vector=expr.op not in _ALWAYS_KEPT)
        return kept

    def _keep_room(self, stem: str, dtype: torch.dtype, axes: Sequence[Expr], scope: _Scope) -> _Kept:
        var, extents = self.fresh(stem, dtype, is_array=bool(axes)), [axis.extent for axis in axes]
        elements = math.prod(each.attr if each.op == "const" else 0 for each in extents)
        if not axes:
            self.add(loops.Declare(var))
        elif 0 < elements <= MAX_STACK_ELEMENTS:
            self.add(loops.Allocate(var, tuple(each.attr for each in extents)))
        else:
            self.add(loops.Allocate(var, tuple(self.value(each, scope) for each in extents), self._slots))
            self._slots += 1
        return _Kept(var, tuple(axes))

    def _product(self, extents: Iterable[Expr], scope: _Scope) -> Value:
        return chained("mul", (self.value(extent, scope) for extent in extents), 1)

    def _place(self, kept: _Kept, scope: _Scope) -> Value:
        place = scope.values[kept.axes[0]]
        for axis in kept.axes[1:]:
            place = op("add", op("mul", place, self.value(axis.extent, scope)), scope.values[axis])
        return place

    def _element(self, kept: _Kept, scope: _Scope) -> Value:
        return op("load", kept.var, self._place(kept, scope), dtype=kept.var.dtype) if kept.axes else kept.var

    def _update(self, kept: _Kept, value: Value, scope: _Scope, combine: str | None = None) -> None:
        if kept.axes:
            self.add(loops.Store(kept.var, self._place(kept, scope), value, combine))
        else:
            self.add(Update(kept.var, value, combine))

    def _reduce(self, expr: Expr, scope: _Scope) -> _Kept:
        axis = expr.args[1]
        order = loop_order((expr.axes - scope.axes) | {axis}, expr)
        self._hoist(expr.args, frozenset(order), scope)
        result = self._keep_room("t", expr.dtype, [each for each in order if each is not axis], scope)
        outer, inner = order[: order.index(axis)], order[order.index(axis) + 1 :]

        def for_each_lane(here: _Scope, body: Body) -> None:
            self._nest(inner, (), here, body, is_vector=True)

        def sweep(here: _Scope) -> None:
            for_each_lane(here, lambda at: self._update(result, identity(expr), at))
            if expr.attr != "add" or not expr.dtype.is_floating_point or _is_short(axis):
                return self._accumulate(expr, result, inner, here)
            first, (start, stop), chunk = self.fresh("first"), self._span(axis, here), here.copy()
            with self.inside(Loop(first, start, stop, SUM_CHUNK)):
                part = self._keep_room("t", expr.dtype, inner, chunk)
                for_each_lane(chunk, lambda at: self._update(part, identity(expr), at))
                self._accumulate(expr, part, inner, chunk, (first, op("minimum", stop, op("add", first, SUM_CHUNK))))
                for_each_lane(chunk, lambda at: self._update(result, self._element(part, at), at, "add"))

        self._nest(outer, expr.args, scope, sweep)
        if self._is_shared(axis):
            count = self._product([each.extent for each in result.axes], scope)
            self.add(Do(op("merge", result.var, count, dtype=expr.dtype, attr=expr.attr), may_fail=True))
        return result

    def _accumulate(
        self, expr: Expr, into: _Kept, inner: Sequence[Expr], scope: _Scope, span: Span | None = None
    ) -> None:
        term, axis = expr.args

        def update_lane(at: _Scope) -> None:
            self._update(into, self.value(term, at), at, expr.attr)

        if inner:
            return self._nest([axis, *inner], [term], scope, update_lane, True, span)
        total = self.declare("total", identity(expr))
        nans = [self.declare("nan", Const(0, expr.dtype))] if loses_nan(expr) else []

        def step(at: _Scope) -> None:
            self.add(Update(total, value := self.value(term, at), loops.IGNORING_NAN.get(expr.attr, expr.attr)))
            self.block += [Update(nan, only_nan(value), "add") for nan in nans]

        self._nest([axis], [term], scope, step, True, span)
        self._update(into, chained("add", [total, *nans]), scope, expr.attr)

    def compute(self, expr: Expr, scope: _Scope) -> Value:
        if expr in scope.kept:
            if expr.op == "check":
                self._prefetch_ahead(expr, scope)
            return self.let("v", self._element(scope.kept[expr], scope))
        if expr.op == "reduce":
            return self._reduce(expr, scope).var
        if expr.op in ("check", "window"):
            operands = [self.value(arg, scope) for arg in expr.args[: 2 if expr.op == "check" else 3]]
            self._fail_unless(op("fits", *operands), expr.attr)
            return operands[0]
        if expr.op == "load":
            offset = self.offset(expr.attr, expr.args, scope)
            return self.let("v", op("load", self.array(expr.attr), offset, dtype=expr.dtype))
        if expr.op == "prefix":
            return self.let("v", op("prefix", self._plan.prefixes.index(expr), scope.values[self.program.row]))
        return self.let("v", self.pointwise(expr, scope))


def _is_short(axis: Expr) -> bool:
    return axis.extent.op == "const" and axis.extent.attr <= 8 * SUM_CHUNK


def _is_worth_keeping(expr: Expr, free: frozenset[Expr], user_axes: frozenset[Expr]) -> bool:
    if expr.op in _ALWAYS_KEPT:
        return True
    if not expr.dtype.is_floating_point or expr.op == "load":
        return False
    return free < user_axes or (expr.op in _SLOW and all(axis.op == "item" for axis in free))
