"""The bytecode instructions that mean something else for rows, or inside a lifted loop.

A handler returns True if it has carried the instruction out. Otherwise Dynamo does, on the stack as it is left.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables import (
    ListIteratorVariable,
    ListVariable,
    RangeVariable,
    SliceVariable,
    SymNodeVariable,
    TupleVariable,
)
from torch._dynamo.variables.base import ValueMutationNew

from jagfuse.capture import calls, rows, values
from jagfuse.capture.bytecode import flow_of
from jagfuse.capture.context import Context
from jagfuse.capture.rows import Range, Rows
from jagfuse.capture.scopes import Loop, State, Variables
from jagfuse.capture.values import Value, call, example, plain, variable
from jagfuse.capture.variables import RowsVariable, wrap
from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.symbols import expression, same

Handler = Callable[[Context, Any, int], bool | None]
HANDLERS: dict[str, Handler] = {}

SUMMARY = "the loop over rows became batched operators"
_ADD, _MULTIPLY, _IN_PLACE_ADD = 0, 5, 13  # arguments of BINARY_OP


class NotOverRows(Exception):
    """The innermost lifted loop has turned out to be a loop over layers, names or the like."""


def _handles(*opnames: str) -> Callable[[Handler], Handler]:
    return lambda handler: HANDLERS.update(dict.fromkeys(opnames, handler)) or handler


def _top(tx: Any, depth: int = 1) -> Value:
    return plain(tx.stack[-depth])


def _replace(tx: Any, count: int, *results: Value) -> bool:
    tx.stack[len(tx.stack) - count :] = map(variable, results)
    return True


def _is_rows(value: Any) -> bool:
    return value.is_realized() and isinstance(value.realize(), RowsVariable)


@_handles("GET_ITER")
def _get_iter(context: Context, tx: Any, place: int) -> bool | None:
    iterable = _top(tx)
    if isinstance(iterable, RowsVariable) and iterable.kind is iter:
        return True
    is_tiny = isinstance(iterable, RangeVariable) and not iterable.as_python_constant()
    if not context.may_lift() or is_tiny or (content := context.as_rows(iterable)) is None:
        return None
    return _replace(tx, 1, context.lifted(content, iter, [iterable]))


@_handles("FOR_ITER")
def _for_iter(context: Context, tx: Any, place: int) -> bool | None:
    if not _is_rows(tx.stack[-1]):
        return None
    iterator, flow = _top(tx), flow_of(tx)
    is_over = bool(context.loops) and context.loops[-1].tx is tx and context.loops[-1].end == place
    if is_over:
        _close(context)
    elif not context.may_lift() or (tx.f_code.co_flags & _GENERATOR and id(tx) not in context.drained):
        iterator.refuse()
    if is_over or values.holds(operator.le, count := iterator.rows.count(), 0):
        _replace(tx, 1, ListIteratorVariable([], mutation_type=ValueMutationNew()))
        return None
    content = iterator.take()
    counts_only = isinstance(content, Range) and not row_loop.is_data_dependent(example(count))
    target = tx.instructions[place + 1]
    if counts_only and target.opname == "STORE_FAST" and not flow.live(place + 2, [target.argval], place):
        raise NotOverRows(context.site(), iterator.sites)
    loop = context.open_loop(tx, context.site(), count, not counts_only, SUMMARY)
    loop.sources = iterator.sites
    context.enter_variables(loop, flow.loop(place + 1, place, flow.target(place)), place)
    tx.push(wrap(context.item(loop, content), iterator.sites))
    return True


_GENERATOR = 0x20


def _close(context: Context) -> None:
    loop = context.loops[-1]
    if context.body.draws_random_numbers():
        raise Declined(
            "the loop draws random numbers, which depend on the order of the rows", "draw them before the loop"
        )
    if not loop.is_row_loop and not (type(loop.count) is not int and loop.picks_slices):
        raise NotOverRows(loop.site, loop.sources)
    context.close_loop()


@_handles("COMPARE_OP")
def _compare(context: Context, tx: Any, place: int) -> bool | None:
    """A counted `while` loop: `while i < n`, with `i` one larger each time round."""
    if context.loops and (loop := context.loops[-1]).tx is tx and loop.end == place:
        return _end_while(context, tx, loop)
    if tx.instructions[place].argval != "<" or not (found := flow_of(tx).while_loop(place)) or not context.may_lift():
        return None
    (first, repeat, after), (start, bound) = found, (_top(tx, 2), _top(tx))
    shape, variables = flow_of(tx).loop(first, repeat, after), Variables(tx)
    names = [
        name for name in shape.carried if (value := variables.get(name)) and value.unwrap() is tx.stack[-2].unwrap()
    ]
    if len(names) != 1 or not all(values.is_integer(each) and values.is_number(each) for each in (start, bound)):
        return None
    if values.holds(operator.le, count := values.subtract(bound, start), 0):
        return None
    context.has_lifted = True
    loop = context.open_loop(tx, context.site(), values.at_least_zero(count), False, SUMMARY)
    loop.counter = (names[0], values.add(start, loop.handle), bound, after)
    context.enter_variables(loop, shape, repeat)
    loop.final_count = start
    _replace(tx, 2)
    tx.instruction_pointer = first
    return True


def _end_while(context: Context, tx: Any, loop: Loop) -> bool:
    assert loop.counter is not None
    name, counter, bound, after = loop.counter
    steps = values.is_number(_top(tx, 2)) and expression(example(_top(tx, 2))) - expression(example(counter)) == 1
    if not (steps and values.is_number(_top(tx)) and same(example(_top(tx)), example(bound))):
        raise Declined(
            "the `while` loop does not count up by one to a fixed bound", "write it as `for ... in range(...)`"
        )
    _replace(tx, 2)
    _close(context)
    Variables(tx).set(name, variable(values.add(loop.final_count, loop.count)))
    tx.instruction_pointer = after
    return True


def _condition(context: Context, value: Value) -> Value:
    """What to branch on, if the rows of a lifted loop may disagree about the truth of `value`."""
    if isinstance(value, RowsVariable) and value.kind in (list, tuple, range):
        value = value.rows.count()
    if values.is_tensor(value):
        return value
    if not isinstance(value, SymNodeVariable) or not row_loop.is_data_dependent(example(value)):
        return None
    value = calls.truth(value)
    # What a finished branch has taught the tracer need not hold for every row.
    decided = values.holds(lambda known: known, value) or values.holds(torch.sym_not, value)
    return None if decided and not context.has_closed_a_branch else value


_JUMPS = {
    f"{prefix}_IF_{truth}{suffix}": (truth == "TRUE", bool(suffix))
    for prefix, suffix in (("POP_JUMP", ""), ("POP_JUMP_FORWARD", ""), ("POP_JUMP_BACKWARD", ""), ("JUMP", "_OR_POP"))
    for truth in ("TRUE", "FALSE")
}


@_handles(*_JUMPS)
def _branch(context: Context, tx: Any, place: int) -> bool | None:
    jumps_if, keeps = _JUMPS[tx.instructions[place].opname]
    if not context.scopes or (condition := _condition(context, _top(tx))) is None:
        if _is_rows(tx.stack[-1]) and not keeps:
            _replace(tx, 1, call(operator.gt, calls.HANDLERS[len](context, _top(tx)), 0))
        return None
    flow, variables = flow_of(tx), Variables(tx).snapshot()
    states = {
        jumps_if: State(flow.target(place), tx.stack[: None if keeps else -1], variables, list(tx.block_stack)),
        not jumps_if: State(place + 1, tx.stack[:-1], variables, list(tx.block_stack)),
    }
    for truth, state in states.items():
        if flow.always_raises(states[not truth].place):
            call(row_loop.assume, condition, truth, _error_kind(tx), "the loop raises an exception for some row")
            tx.instruction_pointer, tx.stack[:] = state.place, state.stack
            return True
    context.fork(tx, condition, flow.join(place), states[True], states[False])
    return True


def _error_kind(tx: Any) -> str:
    """If the exception might be caught, the original code must run even on a GPU."""
    while tx is not None and tx.current_instruction.exn_tab_entry is None:
        tx = tx.parent
    return "AssertionError" if tx is None else "AssumptionFailed"


@_handles("UNARY_NOT")
def _not(context: Context, tx: Any, place: int) -> bool | None:
    if _is_rows(tx.stack[-1]):
        return _replace(tx, 1, call(operator.eq, calls.HANDLERS[len](context, _top(tx)), 0))
    if context.scopes and values.is_tensor(_top(tx)):
        return _replace(tx, 1, call(torch.sym_not, calls.truth(call(body_ops.item, _top(tx)))))
    return None


@_handles("BUILD_SLICE")
def _build_slice(context: Context, tx: Any, place: int) -> None:
    for depth in range(1, tx.instructions[place].arg + 1):
        bound = _top(tx, depth)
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
        call(torch._check, call(operator.lt if is_negated else operator.ge, bound, 0))
    return bound


def _key(context: Context, tensor: Value, key: Value) -> Value:
    """A subscript, with a list of rows as the tensor of its numbers."""
    keys = [plain(each) for each in key.items] if type(key) is TupleVariable else [key]
    keys = [
        values.method(rows.as_tensor(each.take()), "long") if isinstance(each, RowsVariable) else each for each in keys
    ]
    if keys and context.scopes and not values.is_parameter(tensor):
        for index in keys[0].items if isinstance(keys[0], SliceVariable) else keys[:1]:
            context.mark_row_loops(index)
        for loop in context.loops:
            loop.picks_slices |= any(values.symbols_in(each) - loop.symbols for each in keys)
    return variable(tuple(keys)) if type(key) is TupleVariable else variable(keys[0])


@_handles("BINARY_SUBSCR")
def _subscript(context: Context, tx: Any, place: int) -> bool | None:
    if not (context.scopes or context.has_lifted):
        return None
    container, key = _top(tx, 2), _top(tx)
    if values.is_tensor(container):
        tx.stack[-1] = key = _key(context, container, key)
        return _replace(tx, 2, call(body_ops.subscript, container, key)) if context.scopes else None
    if context.loops and is_own_list(container) and key == -1 and (last := context.last_item(container)) is not None:
        return _replace(tx, 2, last)
    if isinstance(container, RowsVariable) and container.kind in (list, tuple, range):
        return _replace(tx, 2, _from_rows(context, container, key))
    if not context.scopes or not (
        values.is_tensor(key) or any(values.symbols_in(key) - loop.symbols for loop in context.loops)
    ):
        return None
    loop = next((each for each in reversed(context.loops) if values.symbols_in(key) - each.symbols), context.loops[-1])
    is_data = type(container) in (ListVariable, TupleVariable) and values.holds_data(container)
    if is_data and (content := context.as_rows(container, loop.is_row_loop)) is not None:
        return _replace(tx, 2, _from_rows(context, context.lifted(content, list), key))
    if not (loop.is_row_loop and (is_data or loop is not context.loops[-1])):
        raise NotOverRows(loop.site, loop.sources)
    raise Declined(
        "the loop picks from a Python container by a number that differs from row to row",
        "hold its items in one tensor",
    )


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


def _checks_its_index(content: Rows) -> bool:
    return isinstance(content, rows.Records) and content.length is None


def _part(content: Rows, start: Value, stop: Value, step: Value) -> Rows:
    count = content.count()
    if step == -1 and start is None and stop is None:
        return content.part(values.subtract(count, 1), count, -1)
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


@_handles("STORE_SUBSCR")
def _store_subscript(context: Context, tx: Any, place: int) -> bool | None:
    if not (context.scopes or context.has_lifted) or not values.is_tensor(container := _top(tx, 2)):
        return None
    tx.stack[-1] = key = _key(context, container, _top(tx))
    if not context.scopes:
        return None
    call(body_ops.assign, container, key, _top(tx, 3))
    container.synchronize_attributes(tx)
    return _replace(tx, 3)


@_handles("UNPACK_SEQUENCE")
def _unpack(context: Context, tx: Any, place: int) -> bool | None:
    if not (context.scopes and _is_rows(tx.stack[-1])):
        return None
    sequence, wanted = _top(tx), tx.instructions[place].arg
    if not values.holds(operator.eq, (content := sequence.take()).count(), wanted):
        sequence.refuse()
    return _replace(tx, 1, *reversed([wrap(content.item(index), sequence.sites) for index in range(wanted)]))


@_handles("UNPACK_EX")
def _unpack_with_rest(context: Context, tx: Any, place: int) -> bool | None:
    """`first, *rest, last = rows`"""
    if not _is_rows(tx.stack[-1]):
        return None
    sequence, (after, before) = _top(tx), divmod(tx.instructions[place].arg, 256)
    if not values.holds(operator.ge, sequence.rows.count(), before + after):
        sequence.refuse()
    first, last = (
        [_from_rows(context, sequence, index) for index in span] for span in (range(before), range(-after, 0))
    )
    rest = sequence.derived(_part(sequence.take(), before, -after or None, None), list)
    return _replace(tx, 1, *reversed([*first, rest, *last]))


@_handles("STORE_DEREF")
def _store_cell(context: Context, tx: Any, place: int) -> bool | None:
    """A cell of the loop's own frame is a variable like any other."""
    name = tx.instructions[place].argval
    is_own = name in tx.f_code.co_cellvars or any(loop.tx is tx for loop in context.loops)
    if not (is_own and any(scope.tx is tx for scope in context.scopes)):
        return None
    Variables(tx).set(name, tx.pop())
    return True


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


@_handles("LIST_APPEND")
def _list_append(context: Context, tx: Any, place: int) -> bool | None:
    target = _top(tx, tx.instructions[place].arg + 1)
    if not (context.scopes or isinstance(target, RowsVariable)):
        return None
    context.append(target, tx.pop())
    return True


@_handles("LIST_EXTEND")
def _list_extend(context: Context, tx: Any, place: int) -> bool | None:
    target = _top(tx, tx.instructions[place].arg + 1)
    return (
        (_is_rows(tx.stack[-1]) or isinstance(target, RowsVariable))
        and extend(context, target, _top(tx))
        and _replace(tx, 1)
    )


@_handles("YIELD_VALUE")
def _yield(context: Context, tx: Any, place: int) -> bool | None:
    if id(tx) not in context.drained:
        return None
    context.append(context.drained[id(tx)], tx.pop())
    return _replace(tx, 0, None)


@_handles("BINARY_OP")
def _binary(context: Context, tx: Any, place: int) -> bool | None:
    if not (context.scopes or context.has_lifted):
        return None
    kind, left, right = tx.instructions[place].arg, _top(tx, 2), _top(tx)
    if kind == _IN_PLACE_ADD and extend(context, left, right):
        context.count_read(left, -2)
        return _replace(tx, 1)
    if kind == _ADD and any(isinstance(each, RowsVariable) for each in (left, right)):
        kinds = {each.python_type() for each in (left, right) if not isinstance(each, int | float | str | type(None))}
        joined: Any = ListVariable([], mutation_type=ValueMutationNew())
        if kinds in ({list}, {tuple}) and extend(context, joined, left) and extend(context, joined, right):
            return _replace(tx, 2, joined.derived(joined.rows, kinds.pop()))
    if kind == _MULTIPLY and type(left) is ListVariable and len(left.items) == 1 and isinstance(right, SymNodeVariable):
        if context.scopes and values.is_number(left.items[0]) and context.may_lift():
            return _replace(
                tx, 2, context.lifted(rows.Repeated(plain(left.items[0]), values.at_least_zero(right)), list)
            )
    return None
