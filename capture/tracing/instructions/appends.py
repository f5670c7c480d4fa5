"""The ways of adding to a list."""

from typing import Any

from torch._dynamo.variables import (
    ListVariable,
    SymNodeVariable,
    TupleVariable,
)
from torch._dynamo.variables.base import ValueMutationNew
from torch.fx.experimental.symbolic_shapes import guard_or_false

from jagfuse.capture.tracing import calls, rows, values
from jagfuse.capture.tracing.bytecode import flow_of
from jagfuse.capture.tracing.context import Context
from jagfuse.capture.tracing.instructions.table import handles, is_rows, replace, top
from jagfuse.capture.tracing.scopes import Variables
from jagfuse.capture.tracing.values import Value, example, plain
from jagfuse.capture.tracing.variables import RowsVariable
from jagfuse.ir import body_ops
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.symbols import same

_ADD, _MATRIX_MULTIPLY, _MULTIPLY, _IN_PLACE_ADD = 0, 4, 5, 13  # arguments of BINARY_OP
_NOT_ONE_SLOT_EACH = "the loop assigns to a list, but not just once to each row's own place", "append to an empty list"


def is_own_list(value: Value) -> bool:
    """Whether the trace made the list, so that it can become rows."""
    is_list = type(value) is ListVariable or (isinstance(value, RowsVariable) and value.kind is list)
    return is_list and value.source is None


def extend(context: Context, target: Value, addition: Value) -> bool:
    """`target.extend(addition)`, unless Dynamo can do that itself."""
    if not is_own_list(target):
        return False
    addition = calls.drained(context, addition)
    if isinstance(addition, RowsVariable):
        context.append(target, addition.take(), addition.sites)
    elif type(addition) in (ListVariable, TupleVariable):
        for item in addition.items:
            context.append(target, item)
    else:
        return False
    return True


def fill_slot(context: Context, target: Value, index: Value, item: Value) -> bool:
    """`target[index] = item`. If every row fills its own slot once, the list is as good as appended to."""
    loop = context.loops[-1]
    if type(index) is int and type(target) is ListVariable:
        _carry_items(context, target)
    length = target.length() if isinstance(target, RowsVariable) else len(target.items)
    step = example(loop.handle)
    is_forwards, is_backwards = (
        values.is_number(index) and same(example(index), place) for place in (step, example(loop.count) - 1 - step)
    )
    if not ((is_forwards or is_backwards) and guard_or_false(length == example(loop.count))):
        raise Declined(*_NOT_ONE_SLOT_EACH)

    def finish(filled: RowsVariable) -> None:
        is_read = loop.list_reads.get(id(target), 0) > 0 or id(target) in loop.appends
        if is_read or not context.owns(target) or not same(filled.length(), example(loop.count)):
            raise Declined(*_NOT_ONE_SLOT_EACH)
        (target.parts if isinstance(target, RowsVariable) else target.items).clear()
        context.append(target, filled.rows if is_forwards else filled.rows.reversed(), [loop.site])

    context.count_read(target, -1)
    context.append(loop.hidden_list(f"slots of {id(target), is_forwards}", finish, target.mutation_type.scope), item)
    return True


def _carry_items(context: Context, target: Value) -> None:
    """Starts the trace again with the items of `target` carried by the loops that it outlives."""
    found = {
        (loop.site, name)
        for loop in context.loops
        for name, value in Variables(loop.tx).snapshot().items()
        if value is target and loop.shape and name not in loop.shape.stored and not loop.has_made(target)
    }
    if new := dict(found).items() - context.session.carried_lists:
        context.session.carried_lists |= new
        context.session.restart(context.output)


def insert_first(context: Context, target: Value, item: Value) -> None:
    """`target.insert(0, item)`. The loop collects the items as usual, and they are then turned round."""
    loop = context.loops[-1]

    def finish(inserted: RowsVariable) -> None:
        is_used = loop.list_reads.get(id(target), 0) > 0 or id(target) in loop.appends
        if is_used or not context.owns(target) or type(target) is not ListVariable:
            raise Declined("the loop inserts into a list that is not its own alone", "append, and reverse afterwards")
        later, target.items = target.items, []
        for entry in (inserted.rows.reversed(), *later):
            context.append(target, entry, [loop.site])

    context.count_read(target, -1)
    context.append(loop.hidden_list(f"front of {id(target)}", finish, target.mutation_type.scope), item)


@handles("LIST_APPEND")
def _list_append(context: Context, tx: Any, place: int) -> bool | None:
    target = top(tx, tx.instructions[place].arg + 1)
    if not (context.scopes or isinstance(target, RowsVariable)):
        return None
    context.append(target, tx.pop())
    return True


@handles("LIST_EXTEND")
def _list_extend(context: Context, tx: Any, place: int) -> bool | None:
    target = top(tx, tx.instructions[place].arg + 1)
    return (
        (is_rows(tx.stack[-1]) or isinstance(target, RowsVariable))
        and extend(context, target, top(tx))
        and replace(tx, 1)
    )


@handles("YIELD_VALUE")
def _yield(context: Context, tx: Any, place: int) -> bool | None:
    if id(tx) not in context.drained:
        return None
    context.append(context.drained[id(tx)], tx.pop())
    return replace(tx, 0, None)


@handles("BINARY_OP")
def _binary(context: Context, tx: Any, place: int) -> bool | None:
    if not (context.scopes or context.has_lifted or _repeats_a_list(tx, place)):
        return None
    kind, left, right = tx.instructions[place].arg, top(tx, 2), top(tx)
    if (
        context.scopes
        and flow_of(tx).is_in_place_operator(place)
        and values.is_number(left)
        and values.is_tensor(right)
    ):
        context.note_update_in_place(tx, left)
    # Not in place: a stretched operand is a copy, which would hide that it overlaps the target.
    if context.scopes and _MATRIX_MULTIPLY != kind < _IN_PLACE_ADD and all(map(values.is_tensor, (left, right))):
        _stretch(tx, 1, left)
        _stretch(tx, 2, right)
    if kind == _IN_PLACE_ADD and extend(context, left, right):
        context.count_read(left, -2)
        return replace(tx, 1)
    if kind == _ADD and any(isinstance(each, RowsVariable) for each in (left, right)):
        kinds = {each.python_type() for each in (left, right) if not isinstance(each, int | float | str | type(None))}
        joined: Any = ListVariable([], mutation_type=ValueMutationNew())
        if kinds in ({list}, {tuple}) and extend(context, joined, left) and extend(context, joined, right):
            return replace(tx, 2, joined.derived(joined.rows, kinds.pop()))
    if _repeats_a_list(tx, place) and context.may_lift():
        return replace(tx, 2, context.lifted(rows.Repeated(plain(left.items[0]), values.at_least_zero(right)), list))
    return None


def _repeats_a_list(tx: Any, place: int) -> bool:
    """As in `[0] * count` or `[None] * count`, with a count that is not a constant."""
    left, right = tx.stack[-2:]
    if tx.instructions[place].arg != _MULTIPLY or type(left) is not ListVariable or len(left.items) != 1:
        return False
    return isinstance(plain(right), SymNodeVariable) and (
        values.is_number(item := plain(left.items[0])) or item is None
    )


def _stretch(tx: Any, depth: int, other: Value) -> None:
    if any(map(body_ops.is_at_most_one, values.example(operand := top(tx, depth)).shape)):
        tx.stack[-depth] = values.call(body_ops.stretched, operand, other)
