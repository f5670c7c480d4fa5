"""Renders a row kernel as C++.

Threads take rows. Within a row, every reduction is a loop nest of its own with a contiguous innermost loop
for the compiler to vectorise. Reductions, checked indices, and values that would be computed once for each
lane are kept in small buffers. Wide values are computed where they are used, and never stored.
"""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from jagfuse.ir.jagged import identity
from jagfuse.lowering.program import ZERO, Expr, Output, Program, Requirement, Store, const, run_of, walk
from jagfuse.lowering.render import INFIX, Renderer, Scope

# Long sums go through partial sums of this many items, which keeps their rounding error near eager's.
SUM_CHUNK = 256
MAX_STACK_ELEMENTS = 1024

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
        self._prefixes = [expr for expr in program.exprs if expr.op == "prefix"]
        self._slots = 0
        # Rows may run at once if each writes under its own index, or in runs that prove to be in order.
        scattered = [store for store in program.stores if store.is_scatter and not any(map(_is_own_row, store.index))]
        self._runs = {store: run for store in scattered if (run := _run_written(store, program)) is not None}
        self._is_serial = len(self._runs) < len(scattered)
        self._gapless = [store for store in self._runs if self._could_cover(store)]
        self.fills = {store.buffer for store in self._gapless}

    def render(self) -> str:
        self.line('#include "row_kernel.h"')
        self.line()
        self.line(f"using Survey = jf::Survey<{len(self._prefixes)}, {len(self._runs)}>;")
        self._function("survey_row", "Survey&", self._survey)
        self._function("run_row", "const Survey&", self._row)
        self.line()
        with self.block(f'extern "C" int {self.program.name}(const int64_t* arguments, int threads) {{', "}"):
            self._unpack()
            rows = self.value(self.program.row.extent, _Scope())
            self.line("Survey survey;")
            self.line(f"if (int status = survey.take<survey_row>(arguments, {rows})) return status;")
            for store in self._gapless:
                name, count = self.program.names[store.buffer], self._product(store.buffer.shape, _Scope())
                self.line(f"if (!{self._covers(store)}) jf::zero({name}, {count}, threads);")
            threads = "1" if self._is_serial else "survey.in_order() ? threads : 1"
            self.line(f"return jf::for_rows<run_row>(arguments, survey, {rows}, {threads});")
        return self.text()

    def _function(self, name: str, survey: str, body: Body) -> None:
        self.line()
        parameters = f"const int64_t* arguments, {survey} survey, int64_t row, jf::Scratch& scratch"
        with self.block(f"static inline int {name}({parameters}) {{", "}"):
            if body != self._survey or self._prefixes or self._runs:
                self._unpack()
            body(_Scope().inside(self.program.row, "row"))
            self.line("return 0;")

    def _unpack(self) -> None:
        for place, (name, dtype) in enumerate(self.program.parameters()):
            if dtype is None:
                self.line(f"const int64_t {name} = arguments[{place}];")
            else:
                element = ("const " if name.startswith("in") else "") + _stored_type(dtype)
                self.line(f"auto* {name} = reinterpret_cast<{element}*>(arguments[{place}]);")

    def _survey(self, scope: _Scope) -> None:
        for place, prefix in enumerate(self._prefixes):
            self.line(f"survey.extend({place}, row, {self.value(prefix.args[0], scope)});")
        for place, run in enumerate(self._runs.values()):
            self.line(f"survey.runs[{place}].add({self.value(run, scope)}, {self.value(run.args[1], scope)});")

    def _row(self, scope: _Scope) -> None:
        for statements in self.sweeps():
            first = statements[0]
            stores = [each for each in statements if isinstance(each, Store)]
            if isinstance(first, Requirement):
                self._require(first, scope)
            elif first.mode == "scan":
                self._scan(first, scope)
            elif first in self._gapless:
                with self.block(f"if ({self._covers(first)}) {{", "}"):
                    self._store(stores, "set", scope.copy())
                with self.block("else {", "}"):
                    self._store(stores, "add", scope.copy())
            else:
                self._store(stores, first.mode, scope)

    def _could_cover(self, store: Store) -> bool:
        """Whether the runs that `store` adds to zeros may turn out to be all of its buffer."""
        zeros = [Output(store.buffer, const(0, dtype)) for dtype in (torch.int64, torch.float64)]
        whole = all(place is ZERO or place.op == "lane" for place in store.index[1:])
        return store.mode == "add" and whole and any(output in zeros for output in self.program.outputs)

    def _covers(self, store: Store) -> str:
        return f"survey.runs[{list(self._runs).index(store)}].cover({self.value(store.buffer.shape[0], _Scope())})"

    def _store(self, stores: Sequence[Store], mode: str, scope: _Scope) -> None:
        def body(inner: _Scope) -> None:
            for store in stores:
                self.line(
                    f"{self._place(store, inner)} {'+=' if mode == 'add' else '='} {self.value(store.value, inner)};"
                )

        axes = stores[0].axes
        # Two items of a row may be sent to one place, and then their order matters.
        distinct = not (axes and stores[0].is_scatter) or any(axes[-1] in (at, run_of(at)[1]) for at in stores[0].index)
        self._nest(axes, [expr for store in stores for expr in store.operands], scope, body, "" if distinct else None)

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
        first, stop = span or ("0", self.value(axis.extent, scope))
        if len(axes) == 1 and simd is not None and axis not in self.program.serial:
            self.line(f"#pragma omp simd {simd}".rstrip())
        with self.block(f"for (int64_t {name} = {first}; {name} < {stop}; ++{name}) {{", "}"):
            self._nest(axes[1:], exprs, scope.inside(axis, name), body, simd)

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
        axes = _ordered(expr.axes - scope.axes, expr)
        self._hoist(expr.args, frozenset(axes), scope)
        kept = self._declare(expr.dtype, axes, scope)

        def body(inner: _Scope) -> None:
            inner.names[expr] = self.compute(expr, inner)
            self.line(f"{self._element(kept, inner)} = {inner.names[expr]};")
            self._prefetch(expr, inner)

        self._nest(axes, expr.args, scope, body, None if expr.op in _ALWAYS_KEPT else "")
        scope.kept[expr] = kept

    def _prefetch(self, index: Expr, scope: _Scope) -> None:
        """Asks for the rows of a table as their ids are checked, so that the cache misses overlap."""
        tables = {load.attr for load in self.program.exprs if load.op == "load" and load.args[:1] == (index,)}
        for table in sorted(tables, key=self.program.inputs.index) if index.op == "check" else ():
            if len(table.shape) == 2 and table.unit_dim == 1:
                start = f"{self.program.names[table]} + {self.offset(table, (index, ZERO), scope)}"
                self.line(f"jf::prefetch({start}, {self.value(table.shape[1], scope)});")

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
        order = _ordered((expr.axes - scope.axes) | {axis}, expr)
        self._hoist(expr.args, frozenset(order), scope)
        result = self._declare(expr.dtype, [each for each in order if each is not axis], scope)
        outer, inner = order[: order.index(axis)], order[order.index(axis) + 1 :]

        def sweep(here: _Scope) -> None:
            self._assign(result, "=", lambda _: self._identity(expr), inner, here)
            if expr.attr != "sum" or not expr.dtype.is_floating_point or _is_short(axis):
                return self._accumulate(expr, result, inner, here)
            first, stop = self.fresh("first"), self.value(axis.extent, here)
            with self.block(f"for (int64_t {first} = 0; {first} < {stop}; {first} += {SUM_CHUNK}) {{", "}"):
                chunk = here.copy()
                part = self._declare(expr.dtype, inner, chunk)
                self._assign(part, "=", lambda _: "0", inner, chunk)
                self._accumulate(expr, part, inner, chunk, (first, f"jf::minimum({stop}, {first} + {SUM_CHUNK})"))
                self._assign(result, "+=", lambda at: self._element(part, at), inner, chunk)

        self._nest(outer, expr.args, scope, sweep)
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
        text, name = self._formula(expr, scope), self.fresh("v")
        self.line(f"const {TYPES[expr.dtype]} {name} = {text};")
        return name

    def _formula(self, expr: Expr, scope: _Scope) -> str:
        if expr in scope.kept:
            return self._element(scope.kept[expr], scope)
        if expr.op == "load":
            return f"{self.program.names[expr.attr]}[{self.offset(expr.attr, expr.args, scope)}]"
        if expr.op == "prefix":
            return f"survey.prefix({self._prefixes.index(expr)}, row)"
        operands = [self.value(arg, scope) for arg in expr.args]
        if expr.op in _OPERATORS:
            return f" {_OPERATORS[expr.op]} ".join(operands)
        if expr.op == "where":
            return "{} ? {} : {}".format(*operands)
        if expr.op == "neg":
            return f"-({operands[0]})"
        if expr.op in ("cast", "round"):
            return f"static_cast<{TYPES[expr.attr or expr.dtype]}>({operands[0]})"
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


def _ordered(axes: Iterable[Expr], expr: Expr) -> list[Expr]:
    """Items go outside, and the lane along which most loads are contiguous goes inside."""
    loads = [each for each in walk([expr]) if each.op == "load" and each.attr.unit_dim is not None]
    contiguous = collections.Counter(axis for load in loads for axis in load.args[load.attr.unit_dim].axes)
    return sorted(
        axes, key=lambda axis: (1, contiguous[axis], axis.attr) if axis.op == "lane" else (0, 0, len(axis.axes))
    )


def _is_own_row(index: Expr) -> bool:
    """Whether `index` is the row's own number plus a constant."""
    if index.op == "add":
        return any(_is_own_row(arg) and not other.axes for arg, other in (index.args, index.args[::-1]))
    return index.op == "row" or (index.op == "check" and _is_own_row(index.args[0]))


def _run_written(store: Store, program: Program) -> Expr | None:
    """The window of the first dimension that a row writes, if it writes just one."""
    start, _ = run_of(store.index[0])
    return start if start.op == "window" and start.axes <= {program.row} else None
