"""Renders a row kernel as C++.

Threads take rows. Within a row, every reduction is a loop nest of its own with a contiguous innermost loop
for the compiler to vectorise. Reductions, checked indices, and values that would be computed once for each
lane are kept in small buffers. Wide values are computed where they are used, and never stored.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from jagfuse.ir.jagged import identity
from jagfuse.lowering.cpp_plan import (
    MAX_STACK_ELEMENTS,
    STREAMED_BYTES,
    Plan,
    gather_at,
    is_run_of,
    loop_order,
    may_stream,
)
from jagfuse.lowering.program import ZERO, Buffer, Expr, Program, Requirement, Store, const, run_of, walk
from jagfuse.lowering.render import INFIX, Renderer, Scope

# Long sums go through partial sums of this many items, which keeps their rounding error near eager's.
SUM_CHUNK = 256
# How many items ahead a table's rows are requested. On a Zen 3, 16 beat 8 and 32 for rows of 256 bytes.
ITEMS_AHEAD = 16

TYPES = {
    torch.float16: "jf::Half",
    torch.bfloat16: "jf::BFloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "bool",
    **{getattr(torch, name): f"{name}_t" for name in ("uint8", "int8", "int16", "int32", "int64")},
}
_OPERATORS = INFIX | {"quotient": "/", "modulo": "%", "flat": "+"}
_ALWAYS_KEPT = ("reduce", "check", "window")
_SLOW = ("exp", "log", "erf", "sin", "cos")

Body = Callable[["_Scope"], None]


@dataclass
class _Scope(Scope):
    kept: dict[Expr, "_Kept"] = field(default_factory=dict)

    def inside(self, axis: Expr, name: str) -> "_Scope":
        return _Scope(self.axes | {axis}, self.names | {axis: name}, dict(self.kept))

    def copy(self) -> "_Scope":
        return _Scope(self.axes, dict(self.names), dict(self.kept))


@dataclass(frozen=True)
class _Kept:
    """A variable with an element for each point of `axes`."""

    name: str
    axes: tuple[Expr, ...]


class CppRenderer(Renderer):
    indent = "  "

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._plan = Plan(program)
        self._slots = 0
        self._is_in_row = False
        self._prefetched: set[Expr] = set()
        self.fills = {store.buffer for store in self._plan.gapless}

    def render(self) -> str:
        plan, row = self._plan, self.program.row
        self.line('#include "row_kernel.h"')
        self.line()
        self.line(f"using Survey = jf::Survey<{len(plan.prefixes)}, {len(plan.runs)}, {len(plan.totals)}>;")
        totals = {expr: f"{TYPES[expr.dtype]}(survey.totals[{place}])" for place, expr in enumerate(plan.totals)}
        if surveys := bool(plan.prefixes or plan.runs):
            with self._function("static inline int survey_row", "Survey& survey, int64_t row, jf::Scratch& scratch"):
                self._survey(_Scope(names=dict(totals)).inside(row, "row"))
                self.line("return 0;")
        parameters = "const Survey& survey, int64_t row, jf::Scratch& scratch, const jf::Share& share"
        with self._function("JF_OUTLINE int run_row", parameters):
            self._row(_Scope(names=dict(totals)).inside(row, "row"))
            self.line("return 0;")
        with self._function(f'extern "C" int {self.program.name}', "int threads"):
            self._entry(surveys)
        return self.text()

    def _entry(self, surveys: bool) -> None:
        plan, scope = self._plan, _Scope()
        rows = self.value(self.program.row.extent, scope)
        self.line("Survey survey;")
        if plan.totals:
            self.line("jf::Scratch scratch;")
        for place, total in enumerate(plan.totals):
            self.line(f"survey.totals[{place}] = {self.value(total, scope)};")
        if surveys:
            self.line(f"if (int status = survey.take<survey_row>(arguments, {rows})) return status;")
        for store in plan.gapless:
            name, count = self.program.names[store.buffer], self._product(store.buffer.shape, scope)
            self.line(f"if (!{self._covers(store)}) jf::zero({name}, {count}, threads);")
        threads = "1" if plan.is_serial else "survey.in_order() ? threads : 1"
        splits = "true" if plan.split else "false"
        self.line(f"return jf::for_rows<run_row, {splits}>(arguments, survey, {rows}, {threads});")

    @contextlib.contextmanager
    def _function(self, head: str, parameters: str) -> Iterator[None]:
        self.line()
        with self.block(f"{head}(const int64_t* arguments, {parameters}) {{", "}"):
            self._unpack()
            yield

    def _unpack(self) -> None:
        for place, (name, dtype) in enumerate(self.program.parameters()):
            if dtype is None:
                self.line(f"const int64_t {name} = arguments[{place}];")
            else:
                element = ("const " if name.startswith("in") else "") + _stored_type(dtype)
                self.line(f"auto* {name} = reinterpret_cast<{element}*>(arguments[{place}]);")

    def _survey(self, scope: _Scope) -> None:
        for place, prefix in enumerate(self._plan.prefixes):
            self.line(f"survey.extend({place}, row, {self.value(prefix.args[0], scope)});")
        for place, run in enumerate(self._plan.runs.values()):
            self.line(f"survey.runs[{place}].add({self.value(run, scope)}, {self.value(run.args[1], scope)});")

    def _row(self, scope: _Scope) -> None:
        for statements in self.sweeps():
            first = statements[0]
            stores = [each for each in statements if isinstance(each, Store)]
            if not self._is_in_row and (stores or any(expr.op == "item" for expr in walk(first.operands))):
                self._defer_if_long(scope)
            if isinstance(first, Requirement):
                self._require(first, scope)
            elif first.mode == "scan":
                self._scan(first, scope)
            elif first in self._plan.gapless:
                with self.block(f"if ({self._covers(first)}) {{", "}"):
                    self._store(stores, "set", scope.copy())
                with self.block("else {", "}"):
                    self._store(stores, "add", scope.copy())
            else:
                self._store(stores, first.mode, scope)
        self._is_in_row = False

    def _defer_if_long(self, scope: _Scope) -> None:
        """From here on, the row's items may be shared among threads."""
        for axis, limit in self._plan.split.items():
            self.line(f"if (share.may_defer && {self.value(axis.extent, scope)} > {limit}) return jf::kDeferred;")
        self._is_in_row = True

    def _span(self, axis: Expr, scope: _Scope) -> tuple[str, str]:
        """The part of `axis` that this thread runs over."""
        extent = self.value(axis.extent, scope)
        if not self._is_shared(axis):
            return "0", extent
        first, stop = self.fresh("first"), self.fresh("stop")
        self.line(f"const int64_t {first} = share.first({extent}), {stop} = share.stop({extent});")
        return first, stop

    def _is_shared(self, axis: Expr) -> bool:
        return self._is_in_row and axis in self._plan.split

    def _covers(self, store: Store) -> str:
        place = list(self._plan.runs).index(store)
        return f"survey.runs[{place}].cover({self.value(store.buffer.shape[0], _Scope())})"

    def _store(self, stores: Sequence[Store], mode: str, scope: _Scope) -> None:
        axes, exprs = stores[0].axes, [expr for store in stores for expr in store.operands]
        if self._plan.split and not any(map(self._is_shared, axes)):
            # Every thread takes part in the reductions, and then one writes.
            self._hoist(exprs, frozenset(axes), scope)
            with self.block("if (share.leads()) {", "}"):
                return self._write(stores, mode, exprs, scope.copy())
        self._write(stores, mode, exprs, scope)

    def _write(self, stores: Sequence[Store], mode: str, exprs: Sequence[Expr], scope: _Scope) -> None:
        def body(inner: _Scope) -> None:
            for store in stores:
                self.line(
                    f"{self._place(store, inner)} {'+=' if mode == 'add' else '='} {self.value(store.value, inner)};"
                )

        axes = stores[0].axes
        if mode == "set" and all(map(may_stream, stores)):
            self._hoist(exprs, frozenset(axes), scope)
            return self._nest(axes[:-1], exprs, scope, lambda outer: self._write_lines(stores, exprs, outer))
        # Two items of a row may be sent to one place, and then their order matters.
        distinct = not (axes and stores[0].is_scatter) or any(axes[-1] in (at, run_of(at)[1]) for at in stores[0].index)
        self._nest(axes, exprs, scope, body, "" if distinct else None)

    def _write_lines(self, stores: Sequence[Store], exprs: Sequence[Expr], scope: _Scope) -> None:
        """Gathers the last dimension on the stack, from where a large result can be written past the caches."""
        lane, lines = stores[0].axes[-1], {store: self.fresh("line") for store in stores}
        for store, line in lines.items():
            self.line(f"alignas(64) {_stored_type(store.buffer.dtype)} {line}[{lane.extent.attr}];")

        def body(inner: _Scope) -> None:
            for store, line in lines.items():
                self.line(f"{line}[{inner.names[lane]}] = {self.value(store.value, inner)};")

        self._nest([lane], exprs, scope, body, "")
        for store, line in lines.items():
            buffer, elements = store.buffer, STREAMED_BYTES // store.buffer.dtype.itemsize
            start = f"{self.program.names[buffer]} + {self.offset(buffer, (*store.index[:-1], ZERO), scope)}"
            self.line(f"jf::write_lines({start}, {line}, {self._product(buffer.shape, scope)} >= {elements});")

    def _place(self, store: Store, scope: _Scope) -> str:
        return f"{self.program.names[store.buffer]}[{self.offset(store.buffer, store.index, scope)}]"

    def _scan(self, store: Store, scope: _Scope) -> None:
        item = [axis for axis in store.axes if axis.op == "item"][-1]
        total = self.fresh("total")

        def step(inner: _Scope) -> None:
            self.line(f"{total} += {self.value(store.value, inner)};")
            self.line(f"{self._place(store, inner)} = {total};")

        def line_of_items(outer: _Scope) -> None:
            self.line(f"{'double' if store.value.dtype.is_floating_point else 'int64_t'} {total} = 0;")
            self._nest([item], store.operands, outer, step)

        self._nest([axis for axis in store.axes if axis is not item], store.operands, scope, line_of_items)

    def _require(self, requirement: Requirement, scope: _Scope) -> None:
        def body(inner: _Scope) -> None:
            self.line(
                f"if (!{self.value(requirement.condition, inner)}) return {self.program.code(requirement.failure)};"
            )

        self._nest(requirement.axes, requirement.operands, scope, body)

    def _nest(
        self,
        axes: Sequence[Expr],
        exprs: Sequence[Expr],
        scope: _Scope,
        body: Body,
        simd: str | None = None,
        span: tuple[str, str] | None = None,
    ) -> None:
        """Loops over `axes` around `body`, which uses `exprs`. `simd` has the innermost loop's clauses."""
        self._hoist(exprs, frozenset(axes), scope)
        if not axes:
            return body(scope)
        axis, name = axes[0], self.fresh("j" if axes[0].op == "item" else "d")
        first, stop = span or self._span(axis, scope)
        if len(axes) == 1 and simd is not None and axis not in self.program.serial:
            self.line(f"#pragma omp simd {simd}".rstrip())
        with self.block(f"for (int64_t {name} = {first}; {name} < {stop}; ++{name}) {{", "}"):
            inner = scope.inside(axis, name)
            if axis.op == "item" and axes[1:]:
                self._prefetch_runs(axis, exprs, inner)
            self._nest(axes[1:], exprs, inner, body, simd)

    def _prefetch_runs(self, item: Expr, exprs: Sequence[Expr], scope: _Scope) -> None:
        """The hardware follows a run of items only to the end of a page, so the next page is asked for."""
        for load in walk(exprs):
            if is_run_of(item, load) and load.args[0].axes <= scope.axes and load not in self._prefetched:
                self._prefetched.add(load)
                offset = self.offset(load.attr, (load.args[0], ZERO), scope)
                self.line(f"jf::prefetch_next_page({self.program.names[load.attr]}, {offset});")

    def _hoist(self, exprs: Iterable[Expr], axes: frozenset[Expr], scope: _Scope) -> None:
        """Computes now whatever part of `exprs` should not wait for the loops over `axes`."""
        pending, seen = [(expr, axes) for expr in reversed(list(exprs))], set()
        while pending:
            expr, user_axes = pending.pop()
            free = expr.axes - scope.axes
            if expr in scope.names or (expr, user_axes) in seen:
                continue
            seen.add((expr, user_axes))
            if not free:
                self.value(expr, scope)
            elif expr in scope.kept:
                continue
            elif not free & self.program.serial and _is_worth_keeping(expr, free, user_axes):
                self._keep(expr, scope)
            else:
                inner = free | {expr.args[1]} if expr.op == "reduce" else free
                pending += [(arg, inner) for arg in reversed(expr.args)]

    def _keep(self, expr: Expr, scope: _Scope) -> None:
        if expr.op == "reduce":
            scope.kept[expr] = self._reduce(expr, scope)
            return
        axes = loop_order(expr.axes - scope.axes, expr)
        self._hoist(expr.args, frozenset(axes), scope)
        kept = self._declare(expr.dtype, axes, scope)

        def body(inner: _Scope) -> None:
            inner.names[expr] = self.compute(expr, inner)
            self.line(f"{self._element(kept, inner)} = {inner.names[expr]};")
            if expr.op == "check" and (gather := gather_at(expr, self.program)).ids is None:
                self._prefetch(gather.tables, inner.names[expr], inner)

        self._nest(axes, expr.args, scope, body, None if expr.op in _ALWAYS_KEPT else "")
        scope.kept[expr] = kept

    def _prefetch_ahead(self, check: Expr, scope: _Scope) -> None:
        """In the first loop that reads a table, asks for a later item's row. That may belong to a later row."""
        gather = gather_at(check, self.program)
        if gather.ids and gather.place and gather.tables and check not in self._prefetched:
            self._prefetched.add(check)
            place = f"{self.value(gather.place, scope)} + {ITEMS_AHEAD}"
            place = f"jf::minimum({place}, {self.value(gather.ids.shape[0], scope)} - 1)"
            step = self.program.strides(gather.ids)[0] or 1
            self._prefetch(gather.tables, f"{self.program.names[gather.ids]}[{place} * {step}]", scope)

    def _prefetch(self, tables: Sequence[Buffer], row: str, scope: _Scope) -> None:
        for table in tables:
            offset = f"{row} * {self.program.strides(table)[0]}"
            self.line(f"jf::prefetch({self.program.names[table]}, {offset}, {self.value(table.shape[1], scope)});")

    def _declare(self, dtype: torch.dtype, axes: Sequence[Expr], scope: _Scope) -> _Kept:
        name, extents = self.fresh("t"), [axis.extent for axis in axes]
        if not axes:
            self.line(f"{TYPES[dtype]} {name};")
        elif (
            all(each.op == "const" for each in extents) and 0 < math.prod(e.attr for e in extents) <= MAX_STACK_ELEMENTS
        ):
            self.line(f"alignas(64) {TYPES[dtype]} {name}[{self._product(extents, scope)}];")
        else:
            counts = ", ".join(self.value(extent, scope) for extent in extents)
            self.line(f"auto* {name} = scratch.get<{TYPES[dtype]}>({self._slots}, {{{counts}}});")
            self.line(f"if (!{name}) return jf::kOutOfMemory;")
            self._slots += 1
        return _Kept(name, tuple(axes))

    def _product(self, extents: Iterable[Expr], scope: _Scope) -> str:
        return " * ".join(self.value(extent, scope) for extent in extents)

    def _element(self, kept: _Kept, scope: _Scope) -> str:
        if not kept.axes:
            return kept.name
        place = scope.names[kept.axes[0]]
        for axis in kept.axes[1:]:
            place = f"({place}) * {self.value(axis.extent, scope)} + {scope.names[axis]}"
        return f"{kept.name}[{place}]"

    def _reduce(self, expr: Expr, scope: _Scope) -> _Kept:
        axis = expr.args[1]
        order = loop_order((expr.axes - scope.axes) | {axis}, expr)
        self._hoist(expr.args, frozenset(order), scope)
        result = self._declare(expr.dtype, [each for each in order if each is not axis], scope)
        outer, inner = order[: order.index(axis)], order[order.index(axis) + 1 :]

        def sweep(here: _Scope) -> None:
            self._assign(result, "=", lambda _: self._identity(expr), inner, here)
            if expr.attr != "sum" or not expr.dtype.is_floating_point or _is_short(axis):
                return self._accumulate(expr, result, inner, here)
            first, (start, stop) = self.fresh("first"), self._span(axis, here)
            with self.block(f"for (int64_t {first} = {start}; {first} < {stop}; {first} += {SUM_CHUNK}) {{", "}"):
                chunk = here.copy()
                part = self._declare(expr.dtype, inner, chunk)
                self._assign(part, "=", lambda _: "0", inner, chunk)
                self._accumulate(expr, part, inner, chunk, (first, f"jf::minimum({stop}, {first} + {SUM_CHUNK})"))
                self._assign(result, "+=", lambda at: self._element(part, at), inner, chunk)

        self._nest(outer, expr.args, scope, sweep)
        if self._is_shared(axis):
            values = result.name if result.axes else f"&{result.name}"
            count = self._product([each.extent for each in result.axes], scope) or 1
            combine = f"jf::{'sum' if expr.attr == 'sum' else expr.attr + 'imum'}<{TYPES[expr.dtype]}>"
            self.line(f"if (int status = share.merge({values}, {count}, {combine})) return status;")
        return result

    def _identity(self, reduction: Expr) -> str:
        return self.literal(const(identity(reduction.attr, reduction.dtype), reduction.dtype))

    def _assign(
        self, kept: _Kept, operator: str, value: Callable[[_Scope], str], axes: Sequence[Expr], scope: _Scope
    ) -> None:
        self._nest(axes, (), scope, lambda at: self.line(f"{self._element(kept, at)} {operator} {value(at)};"), "")

    def _accumulate(
        self, expr: Expr, into: _Kept, inner: Sequence[Expr], scope: _Scope, span: tuple[str, str] | None = None
    ) -> None:
        term, axis = expr.args

        def combine(place: str, value: str) -> None:
            self.line(
                f"{place} += {value};" if expr.attr == "sum" else f"{place} = jf::{expr.attr}imum({place}, {value});"
            )

        if inner:
            update: Body = lambda at: combine(self._element(into, at), self.value(term, at))  # noqa: E731
            return self._nest([axis, *inner], [term], scope, update, "", span)
        # OpenMP's own max and min lose NaN, so it is looked for beside them.
        total, nan = self.fresh("total"), self.fresh("nan")
        tracks_nan = expr.attr != "sum" and expr.dtype.is_floating_point
        self.line(f"{TYPES[expr.dtype]} {total} = {self._identity(expr)}{f', {nan} = 0' * tracks_nan};")

        def step(at: _Scope) -> None:
            value = self.value(term, at)
            order = ">" if expr.attr == "max" else "<"
            self.line(
                f"{total} += {value};"
                if expr.attr == "sum"
                else f"{total} = {value} {order} {total} ? {value} : {total};"
            )
            if tracks_nan:
                self.line(f"{nan} += {value} != {value} ? {value} : 0;")

        clauses = (
            f"reduction({'+' if expr.attr == 'sum' else expr.attr} : {total})" + f" reduction(+ : {nan})" * tracks_nan
        )
        self._nest([axis], [term], scope, step, clauses, span)
        combine(self._element(into, scope), f"{total} + {nan}" if tracks_nan else total)

    def compute(self, expr: Expr, scope: Scope) -> str:
        assert isinstance(scope, _Scope)
        if expr.op == "reduce" and expr not in scope.kept:
            return self._reduce(expr, scope).name
        if expr.op in ("check", "window") and expr not in scope.kept:
            operands = [self.value(arg, scope) for arg in expr.args[: 2 if expr.op == "check" else 3]]
            self.line(f"if (!jf::fits({', '.join(operands)})) return {self.program.code(expr.attr)};")
            return operands[0]
        if expr.op == "check":
            self._prefetch_ahead(expr, scope)
        text, name = self._formula(expr, scope), self.fresh("v")
        self.line(f"const {TYPES[expr.dtype]} {name} = {text};")
        return name

    def _formula(self, expr: Expr, scope: _Scope) -> str:
        if expr in scope.kept:
            return self._element(scope.kept[expr], scope)
        if expr.op == "load":
            return f"{self.program.names[expr.attr]}[{self.offset(expr.attr, expr.args, scope)}]"
        if expr.op == "prefix":
            return f"survey.prefix({self._plan.prefixes.index(expr)}, row)"
        operands = [self.value(arg, scope) for arg in expr.args]
        if expr.op in _OPERATORS:
            return f" {_OPERATORS[expr.op]} ".join(operands)
        if expr.op == "where":
            return "{} ? {} : {}".format(*operands)
        if expr.op == "neg":
            return f"-({operands[0]})"
        if expr.op == "cast" and expr.args[0].dtype == torch.bool:  # GCC cannot vectorise the conversion.
            return f"{operands[0]} ? {TYPES[expr.dtype]}(1) : {TYPES[expr.dtype]}(0)"
        if expr.op == "cast":
            return f"static_cast<{TYPES[expr.dtype]}>({operands[0]})"
        if expr.op == "round":
            return f"{TYPES[expr.attr]}::rounded({operands[0]})"
        return f"jf::{expr.op}<{TYPES[expr.dtype]}>({', '.join(operands)})"

    def literal(self, constant: Expr) -> str:
        value, kind = constant.attr, TYPES[constant.dtype]
        if isinstance(value, float) and not math.isfinite(value):
            return f"jf::kNaN<{kind}>" if math.isnan(value) else f"{'-' * (value < 0)}jf::kInfinity<{kind}>"
        text = "INT64_MIN" if value == -(2**63) and isinstance(value, int) else repr(value).lower()
        return f"{kind}({text})"


def _stored_type(dtype: torch.dtype) -> str:
    return "uint8_t" if dtype == torch.bool else TYPES[dtype]


def _is_short(axis: Expr) -> bool:
    return axis.extent.op == "const" and axis.extent.attr <= 8 * SUM_CHUNK


def _is_worth_keeping(expr: Expr, free: frozenset[Expr], user_axes: frozenset[Expr]) -> bool:
    if expr.op in _ALWAYS_KEPT:
        return True
    if not expr.dtype.is_floating_point or expr.op == "load":
        return False
    return free < user_axes or (expr.op in _SLOW and all(axis.op == "item" for axis in free))
