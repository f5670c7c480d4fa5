"""Finds the band of pairs outside which a mask leaves nothing to do.

    sum_j(where(j <= i, weight[i, j], 0) * value[j, d])

Far enough to either side of the diagonal, each comparison of `i` with `j` has one outcome. If that turns every term
into the identity of its reduction, the pairs on that side are skipped. Zero times NaN is not zero, so this holds only
for the rows whose operands are all finite.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch

from jagfuse.ir.reductions import identity_of
from jagfuse.lowering.loops import Value, op
from jagfuse.lowering.program import INDEX, ZERO, Expr, Program, add, cast, const, make, multiply, walk
from jagfuse.lowering.scheduling.scheduler import Scheduler, Span

# A span starts at a whole vector.
_ALIGNMENT = 16
_COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}
_EXACT: dict[str, Callable[..., Any]] = _COMPARISONS | {"and": operator.and_, "or": operator.or_, "neg": operator.neg}
_EXACT |= {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


@dataclass(frozen=True)
class Band:
    """If `is_finite`, only the pairs with a `j - i` between the two `edges` matter. An edge that is None is open."""

    edges: tuple[Expr | None, Expr | None]
    is_finite: Expr


def band_of(program: Program, inner: Expr, opened: Set[Expr]) -> Band | None:
    """The band is asked for at each place of the axes `opened`."""
    outer = inner.partner
    assert outer is not None
    pair = {outer, inner}
    terms = [expr for expr in program.exprs if expr.op == "reduce" and expr.args[1] in pair and expr.axes & pair]
    is_checked = any(expr.op in ("check", "window") and pair <= expr.axes for expr in program.exprs)
    if is_checked or not terms or any(pair <= set(each.axes) for each in program.statements):
        return None
    below, above = (_edge(terms, outer, inner, side) for side in (-1, 1))
    if below is None and above is None:
        return None
    loads = [expr for expr in walk(terms) if expr.op == "load" and expr.dtype.is_floating_point and expr.axes & pair]
    if any(pair <= load.axes for load in loads):
        return None
    nothing = functools.reduce(add, (_times_zero(load, opened) for load in loads), const(0, torch.float64))
    return Band((below, above), make("eq", nothing, nothing, dtype=torch.bool))


def span_within(
    scheduler: Scheduler, edges: Sequence[Value | None], block: Span, extent: Value, may_skip: Value
) -> Span:
    """The partners of a `block` of items. There always are some, so that a softmax of masked places alone stays NaN."""

    def clamped(value: Value, low: Value, high: Value) -> Value:
        raised = scheduler.let("v", op("larger", scheduler.let("v", value), low))
        return scheduler.let("v", op("smaller", raised, high))

    (below, above), (first, stop) = (edge and clamped(edge, op("neg", block[1]), extent) for edge in edges), block
    start: Value = 0
    if below:
        nearest = clamped(op("add", first, below), 0, op("larger", op("sub", extent, 1), 0))
        start = scheduler.let("first", op("where", may_skip, op("and", nearest, -_ALIGNMENT), 0))
    if above:
        farthest = clamped(op("add", stop, above), op("add", start, 1), extent)
        return start, scheduler.let("stop", op("where", may_skip, farthest, extent))
    return start, extent


def as_bound(expr: Expr, inner: Expr) -> tuple[Expr, bool] | None:
    """For a comparison that bounds the axis `inner`: the bound, and whether the axis then is the left operand."""
    if expr.op not in _COMPARISONS or expr.args[0].dtype != INDEX or not inner.partner:
        return None
    match _linear(add(expr.args[0], make("neg", expr.args[1])), inner.partner, inner):
        case (along_outer, 1 | -1 as along_inner, rest):
            others = add(multiply(inner.partner, const(along_outer)) if along_outer else ZERO, rest)
            return (make("neg", others), True) if along_inner > 0 else (others, False)
    return None


def _times_zero(load: Expr, opened: Set[Expr]) -> Expr:
    """Zero, or NaN if an element of `load` in this row is not finite."""
    total = make("mul", load, const(0, load.dtype), dtype=load.dtype)
    for axis in sorted(load.axes - opened, key=lambda axis: axis.attr if axis.op == "lane" else -1):
        total = make("reduce", total, axis, dtype=load.dtype, attr="add")
    return cast(total, torch.float64)


def _edge(terms: list[Expr], outer: Expr, inner: Expr, side: int) -> Expr | None:
    """The last `j - i` towards `side` at which one of the `terms` may count."""
    far: dict[Expr, Any] = {}
    edges = []
    for expr in walk(terms):
        if found := _far_outcome(expr, outer, inner, side):
            far[expr] = found[0]
            edges.append(found[1])
        elif (value := _folded(expr, [far.get(arg) for arg in expr.args])) is not None:
            far[expr] = value
    if not edges or any(far.get(term.args[0]) != identity_of(term.attr, term.dtype) for term in terms):
        return None
    return functools.reduce(functools.partial(make, "maximum" if side > 0 else "minimum"), edges)


def _far_outcome(expr: Expr, outer: Expr, inner: Expr, side: int) -> tuple[bool, Expr] | None:
    """For a comparison of `j - i` with a bound: its outcome on `side`, and the last `j - i` at which it may differ."""
    if expr.op not in _COMPARISONS or expr.args[0].dtype != INDEX:
        return None
    for place, distance in enumerate(expr.args):
        # Far from the diagonal, an absolute value is its operand, or the opposite.
        if distance.op == "abs" and (inside := _linear(distance.args[0], outer, inner)) and inside[1]:
            sides = list(expr.args)
            sides[place] = distance.args[0] if inside[1] * side > 0 else make("neg", distance.args[0])
            found = _far_outcome(make(expr.op, *sides, dtype=torch.bool), outer, inner, side)
            zero = make("neg", inside[2]) if inside[1] > 0 else inside[2]
            return found and (found[0], make("maximum" if side > 0 else "minimum", found[1], zero))
    match _linear(add(expr.args[0], make("neg", expr.args[1])), outer, inner):
        case (along_outer, along_inner, rest) if along_inner == -along_outer and abs(along_inner) == 1:
            return _COMPARISONS[expr.op](along_inner * side, 0), make("neg", rest) if along_inner > 0 else rest
    return None


def _linear(expr: Expr, outer: Expr, inner: Expr) -> tuple[int, int, Expr] | None:
    """`(a, b, c)` if `expr` is `a * i + b * j + c`, with a `c` that is the same for the whole row."""
    if expr in (outer, inner):
        return int(expr is outer), int(expr is inner), ZERO
    if expr.axes <= inner.axes - {inner}:
        return 0, 0, expr
    parts = [_linear(arg, outer, inner) for arg in expr.args] if expr.op in ("add", "neg") else [None]
    match parts:
        case [(a, b, c)]:
            return -a, -b, multiply(c, const(-1))
        case [(a, b, c), (d, e, f)]:
            return a + d, b + e, add(c, f)
    return None


def _folded(expr: Expr, operands: list[Any]) -> Any:
    """The constant that `expr` is, given those among its operands. None is any finite value, and NaN any value."""
    known = [each for each in operands if each is not None]
    is_finite = all(map(math.isfinite, known))
    match expr.op, operands:
        case "const", _:
            return expr.attr
        case "reduce", [term, _]:
            return term if term == 0 and expr.attr == "add" and expr.args[1].op == "lane" else None
        case "where", [condition, chosen, other] if condition is not None or chosen == other:
            return chosen if condition else other
        case "cast" | "round", [value] if value in (0, 1) or (value == -math.inf and expr.dtype.is_floating_point):
            return const(value, expr.dtype).attr
        case "and" | "mul", _ if 0 in known and is_finite:
            return const(0, expr.dtype).attr
        case "or", _ if expr.dtype == torch.bool and True in known:
            return True
        case name, _ if name in _EXACT and known == operands and {*known} <= {0, 1}:
            return _EXACT[name](*known)
        case "div", [0, divisor] if divisor != 0 and is_finite:
            return 0.0
        case "add" | "sub", [left, right] if _is_masked(left, right) or (expr.op == "add" and _is_masked(right, left)):
            return -math.inf
        case "mul" | "div", [value, factor] if _is_masked(value, factor) and factor and factor > 0:
            return value
        case "exp", [value] if value == -math.inf:
            return 0.0
    is_pole = expr.op in ("log", "div") and operands[-1] == 0
    return math.nan if expr.dtype.is_floating_point and (is_pole or not is_finite) else None


def _is_masked(value: Any, other: Any) -> bool:
    return value == -math.inf and (other is None or math.isfinite(other))
