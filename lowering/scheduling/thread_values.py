"""Schedules the values of one row on a CPU.

Every reduction is a loop nest of its own, with a contiguous innermost loop for the compiler to vectorise. Reductions,
checked indices, and values that would be computed once for each lane are kept in small buffers. Wide values are
computed where they are used, and never stored.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from jagfuse.lowering import loops
from jagfuse.lowering.loops import Const, Do, If, Loop, Return, Update, Value, Var, chained, op
from jagfuse.lowering.program import (
    ZERO,
    Buffer,
    Expr,
    Failure,
    Program,
    walk,
)
from jagfuse.lowering.scheduling.plan import (
    MAX_STACK_ELEMENTS,
    Gather,
    Plan,
    gather_at,
    is_run_of,
    loop_order,
)
from jagfuse.lowering.scheduling.scheduler import Scheduler, Scope, Span, identity, loses_nan, only_nan

# Long sums go through partial sums of this many items, which keeps their rounding error near eager's.
SUM_CHUNK = 256
# How many items ahead a table's rows are requested. On a Zen 3, 16 beat 8 and 32 for rows of 256 bytes.
ITEMS_AHEAD = 16

_ALWAYS_KEPT = ("reduce", "check", "window")
SLOW = ("exp", "log", "erf", "sin", "cos")

Body = Callable[["ThreadScope"], None]


@dataclass(frozen=True)
class Kept:
    """A variable with an element for each point of `axes`."""

    var: Var
    axes: tuple[Expr, ...]
    rooms: tuple[Span, ...]
    """For each axis: the place of the first element, and how many there is room for."""

    @property
    def size(self) -> Value:
        return chained("mul", (room for _, room in self.rooms), 1)

    def stride(self, axis: Expr) -> Value:
        return chained("mul", (room for _, room in self.rooms[self.axes.index(axis) + 1 :]), 1)


@dataclass
class ThreadScope(Scope):
    kept: dict[Expr, Kept] = field(default_factory=dict)
    spans: dict[Expr, Span] = field(default_factory=dict)
    """The axes of which only a part is being worked on."""

    def inside(self, axis: Expr, index: Value) -> "ThreadScope":
        return ThreadScope(self.axes | {axis}, self.values | {axis: index}, dict(self.kept), dict(self.spans))

    def without(self, axis: Expr) -> "ThreadScope":
        """The scope for a reduction over `axis`, which may be open here for another purpose."""
        if axis not in self.axes:
            return self
        values = {expr: value for expr, value in self.values.items() if axis not in expr.axes}
        kept = {expr: each for expr, each in self.kept.items() if axis not in expr.axes or axis in each.axes}
        return ThreadScope(self.axes - {axis}, values, kept, dict(self.spans))

    def copy(self) -> "ThreadScope":
        return ThreadScope(self.axes, dict(self.values), dict(self.kept), dict(self.spans))


class ThreadValues(Scheduler[ThreadScope]):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.plan = Plan(program)
        self._slots = 0
        self.may_be_shared = False
        self._prefetched: set[Expr] = set()

    def span(self, axis: Expr, scope: ThreadScope) -> Span:
        """The part of `axis` that this thread runs over."""
        extent = self.value(axis.extent, scope)
        if not self.is_shared(axis):
            return 0, extent
        return self.let("first", op("first_of_share", extent)), self.let("stop", op("stop_of_share", extent))

    def span_to_fill(self, expr: Expr, axis: Expr, scope: ThreadScope) -> Span:
        """The innermost loop that fills the buffer of `expr`."""
        return self.span(axis, scope)

    def is_shared(self, axis: Expr) -> bool:
        return self.may_be_shared and axis in self.plan.split

    def fail_unless(self, condition: Value, failure: Failure) -> None:
        self.add(If(op("not", condition), [Return(self.program.code(failure))]))

    def loops(
        self,
        axes: Sequence[Expr],
        exprs: Sequence[Expr],
        scope: ThreadScope,
        body: Body,
        is_vector: bool = False,
        span: Span | None = None,
        kept: Expr | None = None,
    ) -> None:
        """Loops over `axes` around `body`, which uses `exprs`, and may fill the buffer of the expression `kept`.

        `span` is the first loop's, and `is_vector` the last's.
        """
        self.hoist(exprs, frozenset(axes), scope)
        if not axes:
            return body(scope)
        axis, index = axes[0], self.fresh("j" if axes[0].op == "item" else "d")
        is_innermost = len(axes) == 1 and axis not in self.program.serial
        span = span or (self.span_to_fill(kept, axis, scope) if kept and is_innermost else self.span(axis, scope))
        with self.inside(Loop(index, *span, is_vector=is_vector and is_innermost)) as loop:
            inner = scope.inside(axis, index)
            if axis.op == "item" and axes[1:]:
                self._prefetch_runs(axis, exprs, inner)
            self.loops(axes[1:], exprs, inner, body, is_vector, kept=kept)
        if loop.is_vector and loop.carried and axis.extent.op == "const":
            loop.width = _narrower_width(axis.extent.attr)

    def _prefetch_runs(self, item: Expr, exprs: Sequence[Expr], scope: ThreadScope) -> None:
        """The hardware follows a run of items only to the end of a page, so the next page is asked for."""
        for load in walk(exprs):
            if is_run_of(item, load) and load.args[0].axes <= scope.axes and load not in self._prefetched:
                self._prefetched.add(load)
                offset = self.offset(load.attr, (load.args[0], ZERO), scope)
                self.add(Do(op("prefetch_next_page", self.array(load.attr), offset)))

    def _prefetch_ahead(self, check: Expr, scope: ThreadScope) -> None:
        """In the first loop that reads a table, asks for a later item's row. That may belong to a later row."""
        tables = gather_at(check, self.program).tables
        if tables and check not in self._prefetched and (ahead := self.id_ahead(check, scope)) is not None:
            self._prefetched.add(check)
            self._prefetch(tables, ahead, scope)

    def id_ahead(self, index: Expr, scope: ThreadScope) -> Value | None:
        """What `index` will be some items from now, if it is read from a vector of ids. It is not checked."""
        gather = gather_at(index, self.program) if index.op == "check" else Gather([])
        if not (gather.ids and gather.place):
            return None
        ahead = op("add", self.value(gather.place, scope), ITEMS_AHEAD)
        place = op("minimum", ahead, op("sub", self.value(gather.ids.shape[0], scope), 1))
        return self.let("ahead", op("load", self.array(gather.ids), self.strided(gather.ids, 0, place)))

    def _prefetch(self, tables: Sequence[Buffer], row: Value, scope: ThreadScope) -> None:
        for table in tables:
            self.add(
                Do(op("prefetch", self.array(table), self.strided(table, 0, row), self.value(table.shape[1], scope)))
            )

    def hoist(self, exprs: Iterable[Expr], axes: frozenset[Expr], scope: ThreadScope) -> None:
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
            elif not free & self.program.serial and self.is_worth_keeping(expr, free, user_axes, scope):
                scope.kept[expr] = self.reduce(expr, scope) if expr.op == "reduce" else self.keep(expr, scope)
            else:
                inner = free | {expr.args[1]} if expr.op == "reduce" else free
                pending += [(arg, inner) for arg in reversed(expr.args)]

    def is_worth_keeping(
        self, expr: Expr, free: frozenset[Expr], user_axes: frozenset[Expr], scope: ThreadScope
    ) -> bool:
        if expr.op in _ALWAYS_KEPT:
            return True
        if not expr.dtype.is_floating_point or expr.op == "load":
            return False
        return free < user_axes or (expr.op in SLOW and all(axis.op == "item" for axis in free))

    def order(self, axes: Iterable[Expr], expr: Expr) -> list[Expr]:
        return loop_order(axes, expr)

    def keep(self, expr: Expr, scope: ThreadScope) -> Kept:
        axes = self.order(expr.axes - scope.axes, expr)
        self.hoist(expr.args, frozenset(axes), scope)
        kept = self.keep_room("t", expr.dtype, axes, scope)

        def body(inner: ThreadScope) -> None:
            inner.values[expr] = self.compute(expr, inner)
            self.update(kept, inner.values[expr], inner)
            if expr.op == "check" and (gather := gather_at(expr, self.program)).ids is None:
                self._prefetch(gather.tables, inner.values[expr], inner)

        self.loops(axes, expr.args, scope, body, is_vector=expr.op not in _ALWAYS_KEPT, kept=expr)
        return kept

    def keep_room(self, stem: str, dtype: torch.dtype, axes: Sequence[Expr], scope: ThreadScope) -> Kept:
        var = self.fresh(stem, dtype, is_array=bool(axes))
        rooms = tuple(self.room_along(axis, axis is axes[-1], scope) for axis in axes)
        extents = tuple(room for _, room in rooms)
        if not axes:
            self.add(loops.Declare(var))
        elif 0 < math.prod(each if isinstance(each, int) else 0 for each in extents) <= MAX_STACK_ELEMENTS:
            self.add(loops.Allocate(var, extents))
        else:
            self.add(loops.Allocate(var, extents, self._slots))
            self._slots += 1
        return Kept(var, tuple(axes), rooms)

    def room_along(self, axis: Expr, is_last: bool, scope: ThreadScope) -> Span:
        return 0, axis.extent.attr if axis.extent.op == "const" else self.value(axis.extent, scope)

    def count_of(self, extents: Iterable[Expr], scope: ThreadScope) -> Value:
        return chained("mul", (self.value(extent, scope) for extent in extents), 1)

    def place(self, kept: Kept, scope: ThreadScope) -> Value:
        places = (
            op("sub", scope.values[axis], first) if first else scope.values[axis]
            for axis, (first, _) in zip(kept.axes, kept.rooms, strict=True)
        )
        place = next(places)
        for (_, room), inner in zip(kept.rooms[1:], places, strict=True):
            place = op("add", op("mul", place, room), inner)
        return place

    def _element(self, kept: Kept, scope: ThreadScope) -> Value:
        return op("load", kept.var, self.place(kept, scope), dtype=kept.var.dtype) if kept.axes else kept.var

    def update(self, kept: Kept, value: Value, scope: ThreadScope, combine: str | None = None) -> None:
        if kept.axes:
            self.add(loops.Store(kept.var, self.place(kept, scope), value, combine))
        else:
            self.add(Update(kept.var, value, combine))

    def reduce(self, expr: Expr, scope: ThreadScope) -> Kept:
        scope = scope.without(expr.args[1])
        order = self.order((expr.axes - scope.axes) | {expr.args[1]}, expr)
        self.hoist(expr.args, frozenset(order), scope)
        result = self.keep_room("t", expr.dtype, [each for each in order if each is not expr.args[1]], scope)
        self.fold(expr, result, scope, starts=True)
        self.merge(expr, result)
        return result

    def start_reduction(self, expr: Expr, scope: ThreadScope) -> Kept:
        result = self.keep_room("t", expr.dtype, self.order(expr.axes - scope.axes, expr), scope)
        if result.axes:
            self.add(Do(op("clear", result.var, result.size, identity(expr))))
        else:
            self.update(result, identity(expr), scope)
        return result

    def fold(self, expr: Expr, result: Kept, scope: ThreadScope, starts: bool = False) -> None:
        """Takes the terms of the reduction `expr` into `result`, which it gives its first value if it `starts`."""
        axis = expr.args[1]
        order = self.order((expr.axes - scope.axes) | {axis}, expr)
        outer, inner = order[: order.index(axis)], order[order.index(axis) + 1 :]
        self.hoist(expr.args, frozenset(order), scope)

        def for_each_lane(here: ThreadScope, body: Body) -> None:
            self.loops(inner, (), here, body, is_vector=True)

        def sweep(here: ThreadScope) -> None:
            if starts:
                for_each_lane(here, lambda at: self.update(result, identity(expr), at))
            if expr.attr != "add" or not expr.dtype.is_floating_point or _is_short(axis):
                return self.accumulate(expr, result, inner, here)
            first, (start, stop), chunk = self.fresh("first"), self.span(axis, here), here.copy()
            with self.inside(Loop(first, start, stop, SUM_CHUNK)):
                part = self.keep_room("t", expr.dtype, inner, chunk)
                for_each_lane(chunk, lambda at: self.update(part, identity(expr), at))
                self.accumulate(expr, part, inner, chunk, (first, op("minimum", stop, op("add", first, SUM_CHUNK))))
                for_each_lane(chunk, lambda at: self.update(result, self._element(part, at), at, "add"))

        self.loops(outer, expr.args, scope, sweep)

    def combine(self, expr: Expr, result: Kept, scope: ThreadScope) -> None:
        """Takes one term of the reduction `expr` into `result`."""
        term = expr.args[0]
        self.loops(
            result.axes, [term], scope, lambda at: self.update(result, self.value(term, at), at, expr.attr), True
        )

    def merge(self, expr: Expr, result: Kept) -> None:
        if self.is_shared(expr.args[1]):
            self.add(Do(op("merge", result.var, result.size, dtype=expr.dtype, attr=expr.attr), may_fail=True))

    def accumulate(
        self, expr: Expr, into: Kept, inner: Sequence[Expr], scope: ThreadScope, span: Span | None = None
    ) -> None:
        term, axis = expr.args

        def update_lane(at: ThreadScope) -> None:
            self.update(into, self.value(term, at), at, expr.attr)

        if inner:
            return self.loops([axis, *inner], [term], scope, update_lane, True, span)
        total = self.declare("total", identity(expr))
        nans = [self.declare("nan", Const(0, expr.dtype))] if loses_nan(expr) else []

        def step(at: ThreadScope) -> None:
            self.add(Update(total, value := self.value(term, at), loops.IGNORING_NAN.get(expr.attr, expr.attr)))
            self.block += [Update(nan, only_nan(value), "add") for nan in nans]

        self.loops([axis], [term], scope, step, True, span)
        self.update(into, chained("add", [total, *nans]), scope, expr.attr)

    def compute(self, expr: Expr, scope: ThreadScope) -> Value:
        if expr in scope.kept:
            if expr.op == "check":
                self._prefetch_ahead(expr, scope)
            return self.let("v", self._element(scope.kept[expr], scope))
        if expr.op == "reduce":
            return self.reduce(expr, scope).var
        if expr.op in ("check", "window"):
            operands = [self.value(arg, scope) for arg in expr.args[: 2 if expr.op == "check" else 3]]
            self.fail_unless(op("fits", *operands), expr.attr)
            return operands[0]
        if expr.op == "load":
            offset = self.offset(expr.attr, expr.args, scope)
            return self.let("v", op("load", self.array(expr.attr), offset, dtype=expr.dtype))
        if expr.op == "prefix":
            return self.let("v", op("prefix", self.plan.prefixes.index(expr), scope.values[self.program.row]))
        return self.let("v", self.pointwise(expr, scope))


def _is_short(axis: Expr) -> bool:
    return axis.extent.op == "const" and axis.extent.attr <= 8 * SUM_CHUNK


def _narrower_width(count: int) -> int | None:
    """GCC ends a vectorised reduction one element at a time, so 40 elements take 10 steps by 16, and 5 by 8."""
    width = min((16, 8, 4), key=lambda width: sum(divmod(count, width)))
    return None if width == 16 else width
