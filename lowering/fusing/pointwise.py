"""ATen's pointwise operators in terms of the few primitives that the loop IR has."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from jagfuse.ir.symbols import fake
from jagfuse.lowering.program import Expr, add, cast, const, make, multiply

aten = torch.ops.aten

# Taylor coefficients of tanh(x) / x in x², and how far from zero they beat the formula in exp.
_TANH_SERIES = (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925)
_TANH_SERIES_RANGE = {torch.float32: 0.3, torch.float64: 0.05}
POWERS = (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4)


def _primitive(op: str, dtype: torch.dtype | None = None) -> Callable[..., Expr]:
    def build(first: Expr, *rest: Expr | float) -> Expr:
        operands = [each if isinstance(each, Expr) else const(each, first.dtype) for each in rest]
        return make(op, first, *operands, dtype=dtype or first.dtype)

    return build


sub, div, neg, absolute, exp, log, sqrt = map(_primitive, ("sub", "div", "neg", "abs", "exp", "log", "sqrt"))
lt, le, eq, ne = (_primitive(op, torch.bool) for op in ("lt", "le", "eq", "ne"))
maximum, minimum, both, either = map(_primitive, ("maximum", "minimum", "and", "or"))


def where(condition: Expr, chosen: Expr, other: Expr) -> Expr:
    return make("where", condition, chosen, other, dtype=chosen.dtype)


def _reciprocal(x: Expr) -> Expr:
    return div(const(1, x.dtype), x)


def _plus(x: Expr, number: float) -> Expr:
    return add(x, const(number, x.dtype))


def _tanh(x: Expr) -> Expr:
    series = const(_TANH_SERIES[-1], x.dtype)
    for coefficient in _TANH_SERIES[-2::-1]:
        series = _plus(multiply(series, multiply(x, x)), coefficient)
    far = _plus(div(const(-2, x.dtype), _plus(exp(add(x, x)), 1)), 1)
    return where(lt(absolute(x), _TANH_SERIES_RANGE[x.dtype]), multiply(x, series), far)


def _log1p(x: Expr) -> Expr:
    """Scales by the ratio of `x` to what survived of it in `1 + x`."""
    total = _plus(x, 1)
    exact = either(eq(total, 1), eq(total, torch.inf))
    return where(exact, x, multiply(log(total), div(x, _plus(total, -1))))


def _power(x: Expr, exponent: Expr) -> Expr:
    if exponent.attr < 0:
        return _reciprocal(_power(x, const(-exponent.attr, x.dtype)))
    if exponent.attr == 0.5:
        return sqrt(x)
    result = const(1, x.dtype)
    for _ in range(int(exponent.attr)):
        result = multiply(result, x)
    return result


def _sign(x: Expr) -> Expr:
    return sub(cast(lt(const(0, x.dtype), x), x.dtype), cast(lt(x, 0), x.dtype))


def _clamp(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _remainder(x: Expr, divisor: Expr) -> Expr:
    rest = make("modulo", x, divisor, dtype=x.dtype)
    return where(lt(rest, 0), add(rest, divisor), rest)


def _floor_divide(x: Expr, divisor: Expr) -> Expr:
    is_rounded_up = lt(make("modulo", x, divisor, dtype=x.dtype), 0)
    return sub(make("quotient", x, divisor, dtype=x.dtype), cast(is_rounded_up, x.dtype))


def _subtract(left: Expr, right: Expr) -> Expr:
    return sub(left, right) if left.dtype != torch.int64 else add(left, neg(right))


# Operands are cast to the result's type.
_ARITHMETIC: dict[Any, Callable[..., Expr]] = {
    aten.add: add,
    aten.sub: _subtract,
    aten.mul: multiply,
    aten.div: div,
    aten.neg: neg,
    aten.abs: absolute,
    aten.sign: _sign,
    aten.reciprocal: _reciprocal,
    aten.pow: _power,
    aten.maximum: maximum,
    aten.minimum: minimum,
    aten.clamp: _clamp,
    aten.clamp_min: maximum,
    aten.clamp_max: minimum,
    aten.relu: lambda x: maximum(x, 0),
    aten.exp: exp,
    aten.log: log,
    aten.log1p: _log1p,
    aten.sqrt: sqrt,
    aten.rsqrt: lambda x: _reciprocal(sqrt(x)),
    aten.sigmoid: lambda x: _reciprocal(_plus(exp(neg(x)), 1)),
    aten.tanh: _tanh,
    aten.erf: _primitive("erf"),
    aten.sin: _primitive("sin"),
    aten.cos: _primitive("cos"),
    aten.floor: lambda x: _primitive("floor")(x) if x.dtype.is_floating_point else x,
}
# A CPU traps on some other divisors.
_BY_A_POSITIVE_INTEGER = {aten.remainder: _remainder, aten.floor_divide: _floor_divide}
_BITWISE: dict[Any, Callable[..., Expr]] = {
    aten.bitwise_and: both,
    aten.bitwise_or: either,
    aten.logical_and: both,
    aten.logical_or: either,
    aten.logical_not: lambda x: eq(x, False),
}
_ON_BOOLEANS: dict[Any, Callable[..., Expr]] = _BITWISE | {
    aten.bitwise_not: _BITWISE[aten.logical_not],
    aten.bitwise_xor: ne,
    aten.logical_xor: ne,
    aten.add: either,
    aten.mul: both,
}
# Operands are cast to their common type.
_COMPARISONS: dict[Any, Callable[..., Expr]] = {
    aten.lt: lt,
    aten.le: le,
    aten.gt: lambda left, right: lt(right, left),
    aten.ge: lambda left, right: le(right, left),
    aten.eq: eq,
    aten.ne: ne,
    aten.isnan: lambda x: ne(x, x),
    aten.isinf: lambda x: eq(absolute(cast(x, torch.float64)), torch.inf),
}


def formula(node: fx.Node) -> Callable[..., Expr] | None:
    """The function that computes an element of `node` from its operands' elements, if there is one."""
    op, dtype = getattr(node.target, "overloadpacket", None), fake(node).dtype
    divides = aten.floor_divide if op is aten.div and node.kwargs.get("rounding_mode") == "floor" else op
    if divides in _BY_A_POSITIVE_INTEGER and dtype == torch.int64 and _is_a_positive_integer(node.args[1]):
        return lambda *operands: _BY_A_POSITIVE_INTEGER[divides](*(cast(each, dtype) for each in operands))
    if any(value is not None for value in node.kwargs.values()):
        return None
    if node.target is aten.where.self:
        return lambda condition, chosen, other: where(condition, cast(chosen, dtype), cast(other, dtype))
    if op is aten.pow and not (isinstance(node.args[1], int | float) and node.args[1] in POWERS):
        return None
    if op is aten.div and fake(node).is_cuda and isinstance(divisor := node.args[1], int | float) and divisor:
        return lambda dividend, _: multiply(cast(dividend, dtype), const(1 / divisor, dtype))  # As eager does there.
    if op in _COMPARISONS:
        return _compared(node, _COMPARISONS[op])
    function = (_ON_BOOLEANS if dtype == torch.bool else _ARITHMETIC | _BITWISE).get(op)
    if function is None:
        return None
    return lambda *operands: function(*(each and cast(each, dtype) for each in operands))


def _is_a_positive_integer(operand: Any) -> bool:
    while getattr(getattr(operand, "target", None), "is_view", False):
        operand = operand.args[0]
    number = operand.args[1] if getattr(operand, "target", None) is aten.full.default else operand
    return type(number) is int and number > 0


def _compared(node: fx.Node, function: Callable[..., Expr]) -> Callable[..., Expr]:
    examples = [_stand_in(fake(arg)) for arg in (node.args[0], node.args[-1])]
    common = torch.result_type(*examples)
    common = torch.int32 if common == torch.bool else common

    def convert(operand: Expr) -> Expr:
        # Eager rounds a Python number to half precision before it compares.
        converted = cast(operand, common)
        inexact = converted.dtype != common and operand.dtype != converted.dtype
        return make("round", converted, dtype=converted.dtype, attr=common) if inexact else converted

    return lambda *operands: function(*map(convert, operands))


def _stand_in(value: Any) -> Any:
    return 0 if isinstance(value, torch.SymInt) else value
