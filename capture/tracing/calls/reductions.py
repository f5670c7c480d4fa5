"""Python's `sum`, `max`, `min`, `any` and `all` over rows."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from torch._dynamo.variables import ListVariable, TupleVariable

from jagfuse.capture.tracing import rows, values
from jagfuse.capture.tracing.calls.numbers import as_number, extreme_of
from jagfuse.capture.tracing.calls.producers import drained, require_small_sum
from jagfuse.capture.tracing.calls.table import Handler, handles
from jagfuse.capture.tracing.context import Context
from jagfuse.capture.tracing.rows import RowSequence, Stacked
from jagfuse.capture.tracing.values import Value, call, example, method, plain
from jagfuse.capture.tracing.variables import RowsVariable
from jagfuse.ir.diagnostics import Declined


def _reduces(builtin: Callable[..., Any]) -> Callable[[Handler], Handler]:
    """Registers `reduce(context, rows, *rest)`, for the calls of `builtin` whose first argument is rows."""

    def register(reduce: Handler) -> Handler:
        @handles(builtin)
        def handler(context: Context, *args: Value) -> Any:
            if not args:
                return NotImplemented
            if builtin in (max, min) and len(args) > 1:
                return extreme_of(context, builtin, args)
            if builtin in (max, min) and type(args[0]) in (ListVariable, TupleVariable) and args[0].source is None:
                return extreme_of(context, builtin, tuple(map(plain, args[0].items)))
            sequence = drained(context, args[0], may_stop=builtin in (any, all))
            if isinstance(sequence, RowsVariable):
                return reduce(context, _stacked(sequence.take()), *args[1:])
            if sequence is args[0]:
                return NotImplemented
            operands = [sequence, *map(values.variable, args[1:])]
            return values.variable(builtin).call_function(values.translator(), operands, {})

        return reduce

    return register


def _stacked(content: RowSequence) -> Stacked:
    content = content if isinstance(content, Stacked) else Stacked(rows.as_tensor(content), True)
    if content.listed and example(content.tensor).dim() != 1:
        raise Declined("the list does not hold numbers")
    return content


def _scalars(content: Stacked) -> Value:
    if example(content.tensor).dim() != 1:
        raise Declined("the list does not hold numbers")
    return content.tensor


@_reduces(sum)
def _sum(context: Context, content: Stacked, start: Value = 0) -> Value:
    tensor, dtype = content.tensor, example(content.tensor).dtype
    if not (values.is_number(start) or values.is_tensor(start)):
        raise Declined("`sum` starts from neither a number nor a tensor")
    if content.listed and not dtype.is_floating_point:
        require_small_sum(context, tensor)
    else:
        context.require_rows(content, "AssumptionFailed")  # The sum of none is `start` itself.
    context.require_of_rows(content, "any")
    if content.listed:
        total = as_number(context, method(tensor, "sum", 0))
    else:
        # Python adds to `start` one item at a time, so the two decide the dtype.
        like = method(tensor, "new_zeros", [1] * (example(tensor).dim() - 1))
        total = method(tensor, "sum", 0, dtype=example(call(operator.add, start, like)).dtype)
    return total if type(start) is int and not start else call(operator.add, start, total)


def _extreme(is_max: bool, context: Context, content: Stacked) -> Value:
    """The first of the items that tie. No item beats a NaN that comes first, and a later NaN beats none."""
    tensor = _scalars(content)
    context.require_rows(content, "ValueError")
    if not (example(tensor).is_floating_point() or content.flags):
        result = method(tensor, "amax" if is_max else "amin", 0)
    else:
        place = method(_ranked(is_max, method(tensor, "detach")), "argmax" if is_max else "argmin", 0, keepdim=True)
        context.require_of_rows(content, "all", place)
        result = method(method(tensor, "index_select", 0, place), "sum")
    if content.listed:
        return as_number(context, result)
    if example(tensor).requires_grad:  # A zero gradient times the NaN of an item that lost would be NaN.
        context.require(method(method(tensor, "isfinite"), "all"), "AssumptionFailed", "an item is NaN or infinite")
    context.ledger.note_alias(result, tensor)
    context.ledger.copies.watch([context.site()], example(result), is_list=False)
    if content.apart:
        context.ledger.reach.note_pick(example(result), example(tensor))
    return result


def _ranked(is_max: bool, tensor: Value) -> Value:
    if not example(tensor).is_floating_point():
        return method(tensor, "long")
    worst = -math.inf if is_max else math.inf
    is_nan = method(tensor, "isnan")
    return method(tensor, "masked_fill", call(operator.or_, is_nan, method(is_nan, "narrow", 0, 0, 1)), worst)


def _truth(name: str, context: Context, content: Stacked) -> Value:
    return as_number(context, method(call(operator.ne, _scalars(content), 0), name, 0))


_reduces(max)(functools.partial(_extreme, True))
_reduces(min)(functools.partial(_extreme, False))
_reduces(any)(functools.partial(_truth, "any"))
_reduces(all)(functools.partial(_truth, "all"))
