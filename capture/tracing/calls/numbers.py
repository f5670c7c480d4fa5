"""Python's conversions, `max` and `min`, on numbers and 0-d tensors that differ from row to row."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables import SymNodeVariable

from jagfuse.capture.tracing import values
from jagfuse.capture.tracing.audit.dependence import IS_A_CHOICE
from jagfuse.capture.tracing.audit.doubts import UNKNOWN, type_of
from jagfuse.capture.tracing.calls.table import Handler, handles
from jagfuse.capture.tracing.context import Context
from jagfuse.capture.tracing.merging import note_choice
from jagfuse.capture.tracing.values import Value, call, example, method
from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.symbols import is_one


def as_number(context: Context, value: Value) -> Value:
    if not values.is_tensor(value):
        return value
    return call(body_ops.item, value) if context.body.is_open else method(value, "item")


def _is_a(kind: type, number: Value) -> bool:
    return row_loop.kind_of(example(number)) is kind


def may_be_nan(value: Value) -> bool:
    """Whether it is a Python float that was read from data."""
    return _is_a(float, value) and row_loop.is_data_dependent(example(value))


def compare(comparison: Callable[..., Any], left: Value, right: Value) -> Value:
    """As tensors: sympy takes floats for real numbers, so that `x != x` is false and `not x < y` is `x >= y`."""
    operands = [call(body_ops.tensor_of, each, torch.float64) for each in (left, right)]
    return call(body_ops.item, call(comparison, *operands))


def truth(number: Value) -> Value:
    return number if _is_a(bool, number) else call(operator.ne, number, 0)


@handles("item")
def read_item(context: Context, tensor: Value) -> Any:
    if not (context.body.is_open and values.is_tensor(tensor)):
        return NotImplemented
    context.require_one_type(tensor)
    return call(body_ops.item, tensor)


def _conversion(convert: Callable[[Value], Value]) -> Handler:
    def handler(context: Context, value: Value) -> Any:
        if not context.body.is_open or not (values.is_tensor(value) or isinstance(value, SymNodeVariable)):
            return NotImplemented
        result = convert(as_number(context, value))
        if (context.ledger.numpy_scalars.sites or not values.is_tensor(value)) and isinstance(result, SymNodeVariable):
            result = call(operator.and_, result, True) if _is_a(bool, result) else call(operator.mul, result, 1)
            values.node_of(result).meta[row_loop.IS_A_CONVERSION] = True
        return result

    return handler


def _as_int(number: Value) -> Value:
    if _is_a(bool, number):
        return call(body_ops.item, call(body_ops.tensor_of, number, torch.int64))
    if may_be_nan(number):
        size = method(call(body_ops.tensor_of, number, torch.float64), "abs")
        call(
            row_loop.assume, call(operator.lt, size, 2.0**63), True, "AssumptionFailed", "a float is no 64-bit integer"
        )
    return number if _is_a(int, number) else call(torch.sym_int, number)


def _as_index(number: Value) -> Value:
    if _is_a(float, number):
        raise Declined("a float is used as an index")
    return _as_int(number)


def _as_float(number: Value) -> Value:
    return call(operator.truediv, number, 1.0) if _is_a(float, number) else call(torch.sym_float, _as_int(number))


handles(int)(_conversion(_as_int))
handles(operator.index)(_conversion(_as_index))
handles(float)(_conversion(_as_float))
handles(bool)(_conversion(truth))
handles(math.isnan)(_conversion(lambda number: compare(operator.ne, number, number)))


def extreme_of(context: Context, builtin: Callable[..., Any], operands: tuple[Value, ...]) -> Any:
    """Python's `max` or `min` of several operands."""
    is_scalar = all(values.is_tensor(each) or values.is_number(each) for each in operands)
    is_exact = not any(values.is_tensor(each) or _is_a(float, each) for each in operands)
    if len(operands) < 2 or not is_scalar or is_exact or not any(hasattr(each, "proxy") for each in operands):
        return NotImplemented
    if context.body.is_open:
        return functools.reduce(functools.partial(_winner, context, builtin is max), operands)
    return _outside_loops(context, operator.gt if builtin is max else operator.lt, operands)


def _outside_loops(context: Context, beats: Callable[..., Any], operands: tuple[Value, ...]) -> Any:
    """Dynamo makes `torch.maximum` of it. That is corrected where stock Dynamo might have left the code to eager."""
    tensors = [example(each) for each in operands if values.is_tensor(each)]
    reads_data = context.session.reads_scalars and context.output.graph.find_nodes(op="call_method", target="item")
    if not tensors or not (context.has_lifted or reads_data or context.session.journal.declined):
        return NotImplemented
    if len(tensors) < len(operands) and reads_data and not context.has_lifted:
        raise Declined("the result of `max` or `min` may be a tensor or a number")
    is_float = {(each.dtype.is_floating_point, each.dim()) for each in tensors} == {(True, 0)}
    if not is_float or len({each.dtype for each in tensors}) > 1:
        return NotImplemented
    best, *others = (_as_tensor(each, tensors[0]) for each in operands)
    for other in others:
        best = call(torch.where, call(beats, other, best), other, best)
        values.node_of(best).meta[IS_A_CHOICE] = True
    return best


def _winner(context: Context, is_max: bool, first: Value, second: Value) -> Value:
    """`second` if it beats `first`, and so `first` if they tie or either is NaN."""
    tensors = [example(each) for each in (first, second) if values.is_tensor(each)]
    if len({(each.dtype, each.dim()) for each in tensors}) > 1 or not all(is_one(each.numel()) for each in tensors):
        raise Declined("`max` or `min` is given tensors of different kinds, or of several elements")
    starts = [context.initial_value(each) for each in (first, second)]
    is_fold = any(start is not None for start in starts)
    if is_fold and any(each.requires_grad for each in tensors):
        is_fold = _forbid_ties(context, is_max, *((first, second) if starts[0] is not None else (second, first)))
    beats = operator.gt if is_max else operator.lt
    if is_fold:
        # Only a maximum can be carried, and that differs from Python's where there is a NaN.
        for operand, start in zip((first, second), starts, strict=True):
            _require_a_number(operand if start is None else start)
    if tensors or any(map(may_be_nan, (first, second))):
        left, right = (_as_tensor(each, *tensors) for each in (first, second))
        if is_fold:
            result = call(torch.maximum if is_max else torch.minimum, left, right)
        else:
            choose = (
                _by_branches if any(each.requires_grad for each in tensors) else functools.partial(call, torch.where)
            )
            result = choose(call(beats, right, left), right, left)
        context.ledger.note_alias(result, first, second)
        result = result if tensors else call(body_ops.item, result)
    else:
        result = call(torch.sym_max if is_max else torch.sym_min, first, second)
    rivals = [each if start is None else start for each, start in zip((first, second), starts, strict=True)]
    note_choice(result, first, second, lambda *flags: _chosen(beats, rivals, *flags))
    return result


def _by_branches(condition: Value, chosen: Value, other: Value) -> Value:
    """As `torch.where`, but what is not chosen gets no gradient, and not one of zeros."""
    arms = []
    for expected in (True, False):
        arms.append(call(row_loop.when, condition, expected))
        call(row_loop.close, arms[-1])
    return call(row_loop.either, arms[0], chosen, arms[1], other)


def _forbid_ties(context: Context, is_max: bool, best: Value, rival: Value) -> bool:
    """A carried maximum shares its gradient among ties, so there must be none. Says whether that can be checked."""
    loop, name = context.carriers(best)[-1]
    if loop is not context.loops[0] or not values.is_tensor(rival):
        return False

    def check(rivals: Value) -> None:
        tensor = rivals.rows.tensor
        first = method(_as_tensor(loop.initial[name], example(tensor)), "detach")
        every = call(torch.cat, [method(first, "flatten"), method(tensor, "flatten")])
        winners = method(call(operator.eq, every, method(every, "amax" if is_max else "amin")), "sum")
        context.require(call(operator.eq, winners, 1), "AssumptionFailed", "rows tie for `max` or `min`")

    context.append(loop.hidden_list(name, check), method(rival, "detach"))
    return True


def _chosen(beats: Callable[..., Any], rivals: list[Value], of_first: Value, of_second: Value) -> Value:
    """The flag of the winner. A carried rival stands here as it began: once it is beaten, it stays beaten."""
    if {id(of_first), id(of_second)} != {id(True), id(False)}:
        return UNKNOWN
    first, second = map(_as_tensor, rivals)
    wins = call(beats, second, first)
    return call(body_ops.item, wins if of_second else call(torch.logical_not, wins))


def _as_tensor(operand: Value, other: torch.Tensor | None = None, *_: Any) -> Value:
    """A number in the dtype of the `other` operand, or else in one that holds any."""
    if values.is_tensor(operand) or other is None:
        return operand if values.is_tensor(operand) else call(body_ops.tensor_of, operand, torch.float64)
    is_finer = _is_a(float, operand) and not other.is_floating_point()
    if is_finer or (type_of(other) not in (torch.int64, torch.int32) and not other.is_floating_point()):
        raise Declined("`max` or `min` is given a number that the tensor beside it cannot hold")
    return call(body_ops.tensor_of, operand, other.dtype, other.device)


def _require_a_number(value: Value) -> None:
    if may_be_nan(value) or (values.is_tensor(value) and example(value).is_floating_point()):
        tensor = _as_tensor(value)
        call(row_loop.assume, call(operator.eq, tensor, tensor), True, "AssumptionFailed", "`max` or `min` meets a NaN")
