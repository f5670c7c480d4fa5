"""Fake values on FX nodes, and the way back from a symbolic size to a node that computes it."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from jagfuse.ir.compat.symbolic import functions
from jagfuse.ir.compat.tensors import nested_values, storage_id
from jagfuse.ir.diagnostics import Declined

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_OPERATORS: dict[type, Callable[..., Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.pow,
    sympy.Eq: operator.eq,
    sympy.Ne: operator.ne,
    sympy.Lt: operator.lt,
    sympy.Le: operator.le,
    sympy.Gt: operator.gt,
    sympy.Ge: operator.ge,
    sympy.And: operator.and_,
    sympy.Or: operator.or_,
    sympy.Not: torch.sym_not,
    sympy.Abs: operator.abs,
    sympy.Max: torch.sym_max,
    sympy.Min: torch.sym_min,
    functions.Max: torch.sym_max,
    functions.Min: torch.sym_min,
    functions.FloorDiv: operator.floordiv,
    functions.CleanDiv: operator.floordiv,
    functions.Mod: operator.mod,
    functions.PythonMod: operator.mod,
    functions.PowByNatural: operator.pow,
    functions.FloatPow: operator.pow,
    functions.FloatTrueDiv: operator.truediv,
    functions.IntTrueDiv: operator.truediv,
    functions.ToFloat: torch.sym_float,
    functions.TruncToInt: torch.sym_int,
    functions.CeilToInt: math.ceil,
    functions.FloorToInt: math.floor,
    functions.RoundToInt: round,
    functions.OpaqueUnaryFn_sqrt: torch.sym_sqrt,
}


def fake(value: Any) -> Any:
    """The fake value of a node, from Dynamo or from an ATen trace. Constants stand for themselves."""
    if isinstance(value, fx.Node):
        return value.meta.get("example_value", value.meta.get("val"))
    return value


def fake_mode_of(nodes: Iterable[fx.Node]) -> Any:
    values = (
        nested_values(each) if getattr(each, "layout", None) == torch.jagged else each for each in map(fake, nodes)
    )
    return next(value.fake_mode for value in values if hasattr(value, "fake_mode"))


def fake_result(like: Any, shape: Sequence[Any], dtype: torch.dtype, requires_grad: bool) -> torch.Tensor:
    """A contiguous fake tensor on the device of `like` that, like any result, is not a leaf."""
    with like.fake_mode, torch.enable_grad():
        return torch.empty(shape, dtype=dtype, device=like.device, requires_grad=requires_grad).clone()


def memory(value: Any) -> int | None:
    """Equal for fake tensors that share a storage, while one of them is alive."""
    return storage_id(value) if isinstance(value, torch.Tensor) and value.layout == torch.strided else None


def expression(value: Any) -> sympy.Expr:
    if isinstance(value, SYMBOLIC):
        return value.node.expr
    return sympy.Integer(value) if type(value) is int else sympy.sympify(value)


def same(left: Any, right: Any) -> bool:
    """Whether two sizes are known to be equal, without adding a guard."""
    return expression(left) == expression(right) or statically_known_true(left == right)


def same_sizes(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Adds no guard: sizes that merely happen to agree in this call are not the same."""
    return len(left) == len(right) and statically_known_true(sym_eq(tuple(left), tuple(right)))


def is_one(size: Any) -> bool:
    return expression(size) == 1


def margins(index: sympy.Expr, size: sympy.Expr, counts: Mapping[sympy.Symbol, sympy.Expr]) -> list[sympy.Expr]:
    """The least room that `index` leaves at each end of `range(size)`, over loops that are given outermost first.

    The index of a loop stays in the result unless the room is linear in it.
    """
    gaps = [sympy.expand(index), sympy.expand(size - index - 1)]
    for symbol, count in reversed(list(counts.items())):
        for place, gap in enumerate(gaps):
            if (slope := gap.coeff(symbol)).is_Integer and symbol not in (gap - slope * symbol).free_symbols:
                gaps[place] = sympy.expand(gap.xreplace({symbol: count - 1 if slope < 0 else sympy.Integer(0)}))
    return gaps


def constant(expr: sympy.Basic) -> bool | int | float:
    return bool(expr) if expr.is_Boolean else int(expr) if expr.is_Integer else float(expr)


def operator_of(expr: sympy.Basic) -> Callable[..., Any]:
    if type(expr) not in _OPERATORS:
        raise Declined(f"the scalar function {type(expr).__name__} has no batching rule")
    return _OPERATORS[type(expr)]


def _sizes(value: Any) -> Iterator[tuple[int | None, Any]]:
    if isinstance(value, SYMBOLIC):
        yield None, value
    elif isinstance(value, torch.Tensor) and not value.is_nested:
        yield from ((dim, size) for dim, size in enumerate(value.shape) if isinstance(size, torch.SymInt))


class Sizes:
    """Finds or builds the node for a symbolic expression, over the nodes that it was shown."""

    def __init__(self, add: Callable[[Any, Sequence[Any], Any], fx.Node]) -> None:
        """`add` makes a node from a function, its arguments and its value."""
        self._add = add
        self._sources: dict[sympy.Basic, tuple[fx.Node, int | None, Any]] = {}

    def learn(self, node: fx.Node, formulas: bool = True) -> None:
        """Without `formulas`, only the sizes that are bare symbols count."""
        for dim, size in _sizes(fake(node)):
            if formulas or expression(size).is_Symbol:
                self._sources.setdefault(expression(size), (node, dim, size))

    def has(self, symbol: sympy.Basic) -> bool:
        return symbol in self._sources

    def source(self, expr: sympy.Basic) -> fx.Node | None:
        return self._sources[expr][0] if expr in self._sources else None

    def value(self, expr: sympy.Basic) -> Any:
        """`expr` as a Python or symbolic number."""
        if not expr.free_symbols:
            return constant(expr)
        if expr in self._sources:
            return self._sources[expr][2]
        return self._fold(expr, self.value, lambda function, *operands: function(*operands))

    def node(self, expr: sympy.Basic) -> Any:
        if not expr.free_symbols:
            return constant(expr)
        if expr not in self._sources:
            node = self._fold(expr, self.node, self._call)
            self._sources[expr] = (node, None, fake(node))
        node, dim, size = self._sources[expr]
        if dim is not None:
            node = self._add(torch.ops.aten.sym_size.int, (node, dim), size)
            self._sources[expr] = (node, None, size)
        return node

    def _call(self, function: Callable[..., Any], *operands: Any) -> fx.Node:
        return self._add(function, operands, function(*map(fake, operands)))

    @staticmethod
    def _fold(expr: sympy.Basic, operand: Callable[..., Any], apply: Callable[..., Any]) -> Any:
        if expr.is_Symbol:
            raise Declined(f"the size {expr} is not available in the graph")
        step, operands = functools.partial(apply, operator_of(expr)), [operand(arg) for arg in expr.args]
        return step(*operands) if len(operands) == 1 else functools.reduce(step, operands)
