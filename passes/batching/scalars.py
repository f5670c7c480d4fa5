"""Python numbers in a loop body. Each is a sympy formula, whose symbols may stand for a tensor on a level."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false

from jagfuse.ir.compat.symbolic import functions
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.jagged import ops
from jagfuse.ir.row_loop import SCALAR_DTYPES, kind_of
from jagfuse.ir.symbols import SYMBOLIC, expression, margins, operator_of
from jagfuse.ir.transfers import moved
from jagfuse.passes.batching.levels import Level, deepest
from jagfuse.passes.shared.emit import Emitter

_ON_TENSORS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    torch.sym_max: torch.maximum,
    torch.sym_min: torch.minimum,
    torch.sym_not: torch.logical_not,
    torch.sym_float: Tensor.double,
    torch.sym_int: Tensor.long,
    math.ceil: lambda number: number.ceil().long(),
    math.floor: lambda number: number.floor().long(),
    round: lambda number: number.round().long(),
    torch.sym_sqrt: torch.sqrt,
    operator.truediv: lambda left, right: left.double() / right,
}
# Lengths and positions are taken to be below this where it saves a check that their product fits 64 bits.
LENGTH_LIMIT = 2**31
INTEGER_LIMIT = 2**63
_GROWING = (operator.add, operator.mul, operator.pow)
_DIVISIONS = (operator.floordiv, operator.mod, operator.truediv)


@dataclass(frozen=True)
class Binding:
    level: Level
    tensor: Tensor


class Scalars:
    def __init__(self, root: Level, emitter: Emitter) -> None:
        self.root, self._emitter, self._sizes = root, emitter, emitter.editor.sizes
        self.level = root
        """The level of the innermost open loop or branch."""
        self.floor = root
        """The outermost level that work may move to: beyond it, the code might not have run at all."""
        self.loops: dict[sympy.Symbol, Level] = {}
        self.loop_counts: dict[sympy.Symbol, sympy.Expr] = {}
        self.counts: set[sympy.Basic] = set()
        """Sizes that are known not to be negative."""
        self.unbounded: set[sympy.Basic] = set()
        """The symbols that may be any 64-bit integer."""
        self._checks = True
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

    def is_known(self, expr: sympy.Basic) -> bool:
        """Whether every symbol in `expr` has a value, for each row or for all."""
        return all(symbol in self._bindings or self._sizes.has(symbol) for symbol in expr.free_symbols)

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
            if isinstance(value, int) and not -INTEGER_LIMIT <= value < INTEGER_LIMIT:
                raise Declined(f"the loop computes with {value}, which does not fit 64 bits")
            return torch.full((level.size,), value, dtype=SCALAR_DTYPES[kind_of(value)], device=level.device)
        elif isinstance(expr, sympy.Piecewise):
            tensor = self.on(expr.args[-1].args[0], own)
            for case in reversed(expr.args[:-1]):
                tensor = torch.where(self.on(case.args[1], own), self.on(case.args[0], own), tensor)
        else:
            tensor = self._apply(expr, [self.on(arg, own) for arg in expr.args], own)
        return level.lift(tensor, own)

    def _apply(self, expr: sympy.Basic, operands: list[Tensor], level: Level) -> Tensor:
        """Tensors wrap, or give NaN, where Python's numbers grow or raise. Those rows are left to Python."""
        python = operator_of(expr)

        def compute(values: list[Tensor]) -> Tensor:
            function = _ON_TENSORS.get(python, python)
            return function(*values) if len(values) == 1 else functools.reduce(function, values)

        def require(condition: Tensor, error: str, message: str) -> None:
            here = deepest([level, self.floor]) if self.floor.is_within(level) else level
            self.require(here.lift(condition, level), error, f"{message} in a batched loop")

        if python in _DIVISIONS and expr.args[1].free_symbols:
            require(operands[1] != 0, "ZeroDivisionError", "a number is divided by zero")
            # A CPU traps on an integer division by zero, and may get there before the check.
            operands[1] = torch.where(operands[1] == 0, 1, operands[1])
        result = compute(operands)
        is_root_of_a_count = self._is_count(expr.args[0]) and all(
            arg.is_Number and 0 <= arg <= 8 for arg in expr.args[1:]
        )
        if python in (operator.pow, torch.sym_sqrt) and result.is_floating_point() and not is_root_of_a_count:
            require(result.abs() < torch.inf, "AssumptionFailed", "a power of a number is not finite")
        elif python in (torch.sym_int, math.ceil, math.floor, round):
            require(operands[0].abs() < INTEGER_LIMIT, "AssumptionFailed", "a float does not fit an integer")
        elif python in (torch.sym_max, torch.sym_min) and result.is_floating_point():
            require(result == result, "AssumptionFailed", "Python orders NaN in its own way")
        elif python in _GROWING and not result.is_floating_point() and self.magnitude(expr) >= INTEGER_LIMIT:
            fits = compute([each.double() for each in operands]).abs() < float(INTEGER_LIMIT // 2)
            is_whole = operands[1] >= 0 if python is operator.pow else True
            require(fits & is_whole, "AssumptionFailed", "an integer does not fit 64 bits")
        return result

    def _is_count(self, expr: sympy.Basic) -> bool:
        return expr in self.counts or (isinstance(expr, functions.ToFloat) and expr.args[0] in self.counts)

    def magnitude(self, expr: sympy.Basic) -> float:
        """A bound on the absolute value of the integer `expr`."""
        if expr.is_Number:
            return abs(float(expr))
        running = (count for index, count in self.loop_counts.items() if self.level.is_within(self.loops[index]))
        if expr in self.counts or (expr.is_Symbol and expr not in self.unbounded) or expr in running:
            return LENGTH_LIMIT
        if expr.is_Symbol:
            return INTEGER_LIMIT
        bounds = [self.magnitude(arg) for arg in expr.args]
        if isinstance(expr, sympy.Pow | functions.PowByNatural):
            return bounds[0] ** bounds[1] if expr.args[1].is_Integer and 0 <= expr.args[1] <= 8 else math.inf
        if isinstance(expr, functions.Mod | functions.PythonMod):
            return bounds[1]
        if isinstance(expr, functions.TruncToInt | functions.CeilToInt | functions.FloorToInt | functions.RoundToInt):
            return INTEGER_LIMIT
        return math.prod(bounds) if expr.is_Mul else sum(bounds) if expr.is_Add else max(bounds, default=1)

    def require(self, condition: Tensor, error: str, message: str) -> None:
        if self._checks:
            ops.require(condition, error, message)

    @contextlib.contextmanager
    def unchecked(self) -> Iterator[None]:
        """For code that runs ahead of the branch which makes it valid, and will run in that branch too."""
        self._checks = False
        yield
        self._checks = True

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

    def is_never_negative(self, index: sympy.Expr) -> bool:
        """As `t + 1` and `n - 1 - t` are, in a loop to `n`."""
        least, _ = margins(index, index, self.loop_counts)
        return bool(least.is_Integer and least >= 0)

    def largest_in_its_loop(self, index: sympy.Expr, size: sympy.Expr) -> tuple[Level, sympy.Expr, sympy.Expr] | None:
        """If one check of `index` can stand for all the steps of a loop: that loop, its count and the largest index."""
        loop = self.checking_level(index, size)
        step = next((each for each in index.free_symbols if self.loops.get(each) is loop), None)
        if step is None or not self.is_never_negative(index):
            return None
        count = self.loop_counts[step]
        largest = -1 - margins(index, sympy.Integer(0), {step: count})[1]
        return None if self.scope([largest, size]) is loop else (loop, count, largest)

    def is_below(self, index: sympy.Expr, bound: sympy.Expr) -> bool:
        """Whether `0 <= index < bound` in every iteration. It may add guards on shapes."""
        if not self.is_fixed(bound):
            return False
        counts = {symbol: sympy.sympify(level.counts) for symbol, level in self.loops.items() if level.is_uniform}
        gaps = margins(index, bound, counts)
        if any(map(self.varies, gaps)):
            return False
        return all(guard_or_false(self.number(gap) >= 0) for gap in gaps)
