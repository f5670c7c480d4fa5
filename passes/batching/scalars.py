"""Python numbers in a loop body. Each is a sympy formula, whose symbols may stand for a tensor on a level."""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false

from jagfuse.ir.jagged import ops
from jagfuse.ir.row_loop import SCALAR_DTYPES, kind_of
from jagfuse.ir.symbols import SYMBOLIC, expression, margins, operator_of
from jagfuse.ir.transfers import moved
from jagfuse.passes.batching.levels import Level, deepest
from jagfuse.passes.emit import Emitter

_ON_TENSORS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    torch.sym_max: torch.maximum,
    torch.sym_min: torch.minimum,
    torch.sym_not: torch.logical_not,
    torch.sym_float: Tensor.double,
    torch.sym_int: Tensor.long,
    torch.sym_sqrt: torch.sqrt,
    operator.truediv: lambda left, right: left.double() / right,
}
_DIVISIONS = (operator.floordiv, operator.mod, operator.truediv)


@dataclass(frozen=True)
class Binding:
    level: Level
    tensor: Tensor


class Scalars:
    def __init__(self, root: Level, emitter: Emitter) -> None:
        self.root, self._emitter, self._sizes = root, emitter, emitter.sizes
        self.level = root
        """That of the innermost open loop or branch."""
        self.floor = root
        """The outermost level that work may move to: beyond it, the code might not have run at all."""
        self.loops: dict[sympy.Symbol, Level] = {}
        self.loop_counts: dict[sympy.Symbol, sympy.Expr] = {}
        self._bindings: dict[sympy.Basic, Binding] = {}
        self._names: dict[tuple[Level, int], sympy.Symbol] = {}
        self.meanings: dict[sympy.Basic, sympy.Basic] = {}
        """The tape's symbols, in terms of those that stand for tensors."""

    def name(self, level: Level, tensor: Tensor) -> sympy.Symbol:
        """The symbol that stands for `tensor`."""
        if (key := (level, id(tensor))) not in self._names:
            self._names[key] = sympy.Dummy("n", real=True, integer=not tensor.is_floating_point() or None)
            self._bindings[self._names[key]] = Binding(level, tensor)
        return self._names[key]

    def expr(self, number: Any) -> sympy.Expr:
        """The formula for a number on the tape."""
        return expression(number).xreplace(self.meanings) if isinstance(number, SYMBOLIC) else expression(number)

    def define(self, number: Any, meaning: sympy.Expr) -> sympy.Expr:
        """Learns that a number on the tape is `meaning`, and gives the formula to use for it.

        If tracing has assumed that it equals some size, that is checked.
        """
        traced = expression(number)
        if all(self._sizes.has(symbol) for symbol in traced.free_symbols):
            if self.varies(meaning):
                self.require_equal(meaning, traced)
                return traced
        elif traced not in self.meanings or not self.level.is_within(self.scope([self.meanings[traced]])):
            self.meanings[traced] = meaning
        return meaning

    def varies(self, expr: sympy.Basic) -> bool:
        """Whether `expr` is held in a tensor, and not in a Python or symbolic number."""
        return any(symbol in self._bindings for symbol in expr.free_symbols)

    def is_fixed(self, expr: sympy.Basic) -> bool:
        """Whether `expr` depends on shapes alone, so that a guard can decide questions about it."""
        return not self.varies(expr) and not free_unbacked_symbols(expr)

    def number(self, expr: sympy.Basic) -> Any:
        return self._sizes.value(expr)

    def scope(self, exprs: Iterable[sympy.Basic]) -> Level:
        symbols = [symbol for expr in exprs for symbol in expr.free_symbols if symbol in self._bindings]
        return deepest([self.root, *(self._bindings[symbol].level for symbol in symbols)])

    def on(self, expr: sympy.Basic, level: Level) -> Tensor:
        """`expr` for each element of `level`."""
        own = self.scope([expr])
        if expr in self._bindings:
            tensor = self._bindings[expr].tensor
        elif (held := self._emitter.read_from(expr)) is not None:
            tensor = moved(held, level.device).reshape(1).long()
        elif not self.varies(expr):
            value = self.number(expr)
            return torch.full((level.size,), value, dtype=SCALAR_DTYPES[kind_of(value)], device=level.device)
        elif isinstance(expr, sympy.Piecewise):
            tensor = self.on(expr.args[-1].args[0], own)
            for case in reversed(expr.args[:-1]):
                tensor = torch.where(self.on(case.args[1], own), self.on(case.args[0], own), tensor)
        else:
            function = operator_of(expr)
            operands = [self.on(arg, own) for arg in expr.args]
            if function in _DIVISIONS and expr.args[1].free_symbols:
                operands[1] = self.nonzero(operands[1], own)
            function = _ON_TENSORS.get(function, function)
            tensor = function(*operands) if len(operands) == 1 else functools.reduce(function, operands)
        return level.lift(tensor, own)

    def nonzero(self, divisor: Tensor, level: Level) -> Tensor:
        """A divisor that is safe to use before the check on it has run: a CPU traps on integer division by zero."""
        here = deepest([level, self.floor]) if self.floor.is_within(level) else level
        self.require(here.lift(divisor != 0, level), "RuntimeError", "ZeroDivisionError in a batched loop")
        return torch.where(divisor == 0, 1, divisor)

    def require(self, condition: Tensor, error: str, message: str) -> None:
        ops.require(condition, error, message)

    def checking_level(self, *exprs: sympy.Basic) -> Level:
        return deepest([self.scope(exprs), self.floor])

    def require_equal(self, left: sympy.Expr, right: sympy.Expr) -> None:
        """Sizes that must match. Eager may broadcast or raise if they do not, so eager is asked."""
        if left == right:
            return
        if self.is_fixed(left) and self.is_fixed(right) and guard_or_false(self.number(left) == self.number(right)):
            return
        level = self.checking_level(left, right)
        if (first := self.on(left, level)) is not (second := self.on(right, level)):
            self.require(first == second, "AssumptionFailed", "the sizes of two tensors differ in some row")

    def is_below(self, index: sympy.Expr, bound: sympy.Expr) -> bool:
        """Whether `0 <= index < bound` in every iteration. It may add guards on shapes."""
        if not self.is_fixed(bound):
            return False
        counts = {symbol: sympy.sympify(level.counts) for symbol, level in self.loops.items() if level.is_uniform}
        gaps = margins(index, bound, counts)
        if any(map(self.varies, gaps)):
            return False
        return all(guard_or_false(self.number(gap) >= 0) for gap in gaps)
