"""Subscripts, slices and unpacking."""

import operator
from typing import Any

import numpy
import torch
from torch._dynamo.variables import (
    BuiltinVariable,
    ListIteratorVariable,
    ListVariable,
    SliceVariable,
    TupleVariable,
)
from torch._dynamo.variables.base import ValueMutationNew

from jagfuse.capture.tracing import arrays, groups, members, rows, values
from jagfuse.capture.tracing.context import Context
from jagfuse.capture.tracing.instructions.appends import fill_slot, is_own_list
from jagfuse.capture.tracing.instructions.table import NotOverRows, handles, is_rows, replace, top
from jagfuse.capture.tracing.packing import is_data_argument
from jagfuse.capture.tracing.rows import RowSequence
from jagfuse.capture.tracing.values import Value, call, example, plain, variable
from jagfuse.capture.tracing.variables import RowsVariable, wrap
from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.compat.targets import check_that
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.symbols import expression, same


@handles("BUILD_SLICE")
def _build_slice(context: Context, tx: Any, place: int) -> None:
    for depth in range(1, tx.instructions[place].arg + 1):
        bound = top(tx, depth)
        if context.scopes and values.is_tensor(bound):
            context.mark_row_loops(bound)
            tx.stack[-depth] = variable(call(body_ops.item, bound))
        elif not context.scopes and context.session.reads_scalars and values.is_integer(bound):
            tx.stack[-depth] = variable(_with_known_sign(bound))


def _with_known_sign(bound: Value) -> Value:
    """Inductor cannot slice by a number of unknown sign. If the guess is wrong, the frame runs as written."""
    bound = values.method(bound, "item") if values.is_tensor(bound) else bound
    if row_loop.is_data_dependent(example(bound)):
        is_negated = expression(example(bound)).could_extract_minus_sign()
        call(check_that, call(operator.lt if is_negated else operator.ge, bound, 0))
    return bound


def _as_index(numbers: RowsVariable) -> Value:
    """A list of bools is a mask, and a tuple indexes several dimensions."""
    tensor = rows.as_tensor(numbers.take())
    if (
        numbers.kind not in (list, range, numpy.ndarray)
        or example(tensor).is_floating_point()
        or example(tensor).dim() != 1
    ):
        numbers.refuse()
    return tensor if example(tensor).dtype == torch.bool else values.method(tensor, "long")


def _key(context: Context, tensor: Value, key: Value) -> Value:
    """A subscript, with a list of rows as the tensor of its numbers."""
    keys = [plain(each) for each in key.items] if type(key) is TupleVariable else [key]
    keys = [_as_index(each) if isinstance(each, RowsVariable) else each for each in keys]
    keys = [arrays.tensor_behind(each) if context.scopes and arrays.is_array(each) else each for each in keys]
    if keys and context.scopes and not values.is_parameter(tensor):
        for index in keys[0].items if isinstance(keys[0], SliceVariable) else keys[:1]:
            context.mark_row_loops(index)
        for loop in context.loops:
            loop.picks_slices |= any(values.symbols_in(each) - loop.symbols for each in keys)
    return variable(tuple(keys)) if type(key) is TupleVariable else variable(keys[0])


@handles("BINARY_SUBSCR")
def _subscript(context: Context, tx: Any, place: int) -> bool | None:
    if tx.stack[-1].is_realized():
        groups.note_subscript(context, top(tx))
    if not (context.scopes or context.has_lifted):
        return None
    container, key = top(tx, 2), top(tx)
    if context.scopes and arrays.holds_numbers(container) and (indices := arrays.integers(key)):
        return replace(tx, 2, _from_array(context, container, indices))
    if values.is_tensor(container):
        tx.stack[-1] = key = _key(context, container, key)
        return replace(tx, 2, call(body_ops.subscript, container, key)) if context.scopes else None
    if context.loops and is_own_list(container) and key == -1 and (last := context.last_item(container)) is not None:
        return replace(tx, 2, last)
    if isinstance(container, RowsVariable) and container.kind in (list, tuple, range, numpy.ndarray):
        return replace(tx, 2, _from_rows(context, container, key))
    if not context.scopes or not (
        values.is_tensor(key) or any(values.symbols_in(key) - loop.symbols for loop in context.loops)
    ):
        return None
    loop = next((each for each in reversed(context.loops) if values.symbols_in(key) - each.symbols), context.loops[-1])
    is_data = type(container) in (ListVariable, TupleVariable) and values.holds_data(container)
    if is_data and (content := context.as_rows(container, loop.is_row_loop)) is not None:
        return replace(tx, 2, _from_rows(context, context.lifted(content, list), key))
    is_chosen_by_data = values.is_tensor(key) or bool(values.symbols_in(key) - values.symbols_in(loop.handle))
    may_pick = loop.is_row_loop and (is_chosen_by_data or loop.site.where in context.session.routed)
    if may_pick and values.is_integer(key) and (options := members.options_in(container)):
        index = call(body_ops.item, key) if values.is_tensor(key) else key
        if not same(example(index), example(loop.handle)) or loop.count != len(options):
            index = rows.Stacked(call(torch.arange, len(options)), True).item(index)
        return replace(tx, 2, members.pick(options, index, [loop.site]))
    if not (loop.is_row_loop and (is_data or loop is not context.loops[-1])):
        raise NotOverRows(loop.site, loop.sources)
    if type(loop.count) is int and not is_data_argument(container, context.output.root_tx):
        context.session.handovers.forget(loop.site)  # It has a step for each of a model's settings, not for each row.
    raise Declined(
        "the loop picks from a Python container by a number that differs from row to row",
        "hold its items in one tensor",
    )


def _from_array(context: Context, array: Value, indices: list[Value]) -> Value:
    if len(indices) > example(array).dim():
        raise Declined("an array is given too many indices")
    context.mark_row_loops(indices[0])
    item: Any = arrays.ArrayRows(arrays.tensor_behind(array), context.loops[-1].site)
    for index in indices:
        item = item.item(index)
    return wrap(item, [context.loops[-1].site])


def _from_rows(context: Context, sequence: RowsVariable, key: Value) -> Value:
    content = sequence.rows
    if isinstance(key, SliceVariable):
        return sequence.derived(_part(content, *map(plain, key.items)))
    if not values.is_integer(key):
        sequence.refuse()
    if context.scopes:
        context.mark_row_loops(key)
        index = call(body_ops.item, key) if values.is_tensor(key) else key
        if not isinstance(content, rows.Stacked | rows.Pieces | rows.Splits) and not _checks_its_index(content):
            index = rows.Stacked(call(torch.arange, content.count()), True).item(index)
        return wrap(context.item(context.loops[-1], content, index), sequence.sites)
    if type(key) is not int or not values.holds(operator.lt, max(key, -key - 1), content.count()):
        sequence.refuse()
    return wrap(content.item_at(values.add(content.count(), key) if key < 0 else key), sequence.sites)


def _checks_its_index(content: RowSequence) -> bool:
    return isinstance(content, rows.Records) and content.length is None


def _part(content: RowSequence, start: Value, stop: Value, step: Value) -> RowSequence:
    count = content.count()
    if step == -1 and start is None and stop is None:
        return content.reversed()
    if step not in (None, 1) or not all(bound is None or values.is_number(bound) for bound in (start, stop)):
        raise Declined("a list of rows is sliced with a step")

    def clamped(bound: Value) -> Value:
        if values.holds(operator.lt, bound, 0):
            return values.at_least_zero(values.add(count, bound))
        if not values.holds(operator.ge, bound, 0):
            raise Declined("a list of rows is sliced by a number whose sign is not known")
        return values.smaller(bound, count)

    first, last = 0 if start is None else clamped(start), count if stop is None else clamped(stop)
    return content.part(first, values.at_least_zero(values.subtract(last, first)), 1)


@handles("STORE_SUBSCR")
def _store_subscript(context: Context, tx: Any, place: int) -> bool | None:
    if not (context.scopes or context.has_lifted):
        return None
    container = top(tx, 2)
    if context.scopes and is_own_list(container) and not context.owns(container):
        return fill_slot(context, container, top(tx), tx.stack[-3]) and replace(tx, 3)
    if context.scopes and arrays.is_array(container) and (value := arrays.assignable(container, top(tx), top(tx, 3))):
        container, tx.stack[-3] = arrays.tensor_behind(container), value
    if not values.is_tensor(container):
        return None
    tx.stack[-1] = key = _key(context, container, top(tx))
    if not context.scopes:
        return None
    groups.note_subscript(context, key)
    call(body_ops.assign, container, key, top(tx, 3))
    container.synchronize_attributes(tx)
    return replace(tx, 3)


@handles("CALL_FUNCTION_EX")
def _unzip(context: Context, tx: Any, place: int) -> bool | None:
    """`inputs, targets = zip(*samples)`"""
    if tx.instructions[place].arg or not context.may_lift():
        return None
    # The function has a NULL beside it, on one side or the other as Python's version has it.
    if not any(type(each := top(tx, depth)) is BuiltinVariable and each.fn is zip for depth in (2, 3)):
        return None
    if type(samples := top(tx)) in (ListVariable, TupleVariable) and samples.source is not None:
        context.as_rows(samples)
    if not isinstance(samples, RowsVariable) or not isinstance(content := samples.rows, rows.Records):
        return None
    if content.length is not None or content.kind not in (tuple, list):
        return None
    context.require_rows(samples.take(), "AssumptionFailed")
    columns: list[Any] = [samples.derived(column, tuple) for column in content.columns()]
    return replace(tx, 3, ListIteratorVariable(columns, mutation_type=ValueMutationNew()))


@handles("UNPACK_SEQUENCE")
def _unpack(context: Context, tx: Any, place: int) -> bool | None:
    if not (context.scopes and is_rows(tx.stack[-1])):
        return None
    sequence, wanted = top(tx), tx.instructions[place].arg
    if not values.holds(operator.eq, (content := sequence.take()).count(), wanted):
        sequence.refuse()
    return replace(tx, 1, *reversed([wrap(content.item(index), sequence.sites) for index in range(wanted)]))


@handles("UNPACK_EX")
def _unpack_with_rest(context: Context, tx: Any, place: int) -> bool | None:
    """`first, *rest, last = rows`"""
    if not is_rows(tx.stack[-1]):
        return None
    sequence, (after, before) = top(tx), divmod(tx.instructions[place].arg, 256)
    if not values.holds(operator.ge, sequence.rows.count(), before + after):
        sequence.refuse()
    first, last = (
        [_from_rows(context, sequence, index) for index in span] for span in (range(before), range(-after, 0))
    )
    rest = sequence.derived(_part(sequence.take(), before, -after or None, None), list)
    return replace(tx, 1, *reversed([*first, rest, *last]))
