"""Loops and branches."""

import inspect
import math
import operator
from typing import Any

import torch
from torch._dynamo.variables import (
    ListIteratorVariable,
    RangeVariable,
    SymNodeVariable,
)
from torch._dynamo.variables.base import ValueMutationNew

from jagfuse.capture.entry.continuation import is_continuation
from jagfuse.capture.tracing import calls, exits, groups, loop_variables, values
from jagfuse.capture.tracing.bytecode import LoopShape, flow_of
from jagfuse.capture.tracing.calls import numbers
from jagfuse.capture.tracing.context import Context
from jagfuse.capture.tracing.handover import MAX_UNROLLED_ITEMS, MAX_UNROLLED_ROWS
from jagfuse.capture.tracing.instructions.table import NotOverRows, handles, is_rows, replace, top
from jagfuse.capture.tracing.rows import Range
from jagfuse.capture.tracing.scopes import Counter, Loop, State, Variables
from jagfuse.capture.tracing.statements import statements_of
from jagfuse.capture.tracing.values import Value, call, example
from jagfuse.capture.tracing.variables import RowsVariable, wrap
from jagfuse.ir import row_loop
from jagfuse.ir.diagnostics import Declined

# An inner loop of up to this many steps is unrolled, which leaves a product with each step's own weight to BLAS.
MAX_UNROLLED_STEPS = 32
SUMMARY = "the loop over rows became batched operators"
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


@handles("GET_ITER")
def _get_iter(context: Context, tx: Any, place: int) -> bool | None:
    iterable = top(tx)
    if isinstance(iterable, RowsVariable) and iterable.kind is iter:
        return True
    is_tiny = isinstance(iterable, RangeVariable) and not iterable.as_python_constant()
    if not context.may_lift() or is_tiny or (content := context.as_rows(iterable)) is None:
        return None
    return replace(tx, 1, context.lifted(content, iter, [iterable]))


@handles("FOR_ITER")
def _for_iter(context: Context, tx: Any, place: int) -> bool | None:
    if not is_rows(tx.stack[-1]):
        return None
    iterator, flow = top(tx), flow_of(tx)
    is_over = bool(context.loops) and context.loops[-1].tx is tx and context.loops[-1].end == place
    has_begun = is_over and context.loops[-1].is_first_row
    if is_over:
        closed, is_over = _close(context), not has_begun
    elif not context.may_lift() or (tx.f_code.co_flags & inspect.CO_GENERATOR and id(tx) not in context.drained):
        iterator.refuse()
    if is_over or values.holds(operator.le, count := iterator.rows.count(), 0):
        replace(tx, 1, ListIteratorVariable([], mutation_type=ValueMutationNew()))
        tx.instruction_pointer = place
        return is_over and exits.resume(context, closed)
    content = iterator.take()
    is_first_row = not has_begun and context.site() in context.session.peeled
    if is_first_row:
        context.require_rows(content, "AssumptionFailed")
        rest = content.part(1, values.at_least_zero(values.subtract(count, 1)), 1)
        replace(tx, 1, iterator.derived(rest))
    counts_only = not is_first_row and isinstance(content, Range) and not row_loop.is_data_dependent(example(count))
    target = tx.instructions[place + 1]
    shape = flow.loop(place + 1, place, flow.target(place))
    ignores_the_index = target.opname == "STORE_FAST" and not flow.live(place + 2, [target.argval], place)
    if counts_only and not context.scopes and (type(count) is not int or (ignores_the_index and not shape.carried)):
        # However its index is used, a loop to the size of a batch is over rows.
        limit = MAX_UNROLLED_ITEMS if type(count) is int else MAX_UNROLLED_ROWS
        counts_only = not context.session.handovers.follows_the_batch(context.site().where, example(count), limit)
    counts_only &= context.site().where not in context.session.routed
    if counts_only and ignores_the_index and not (context.scopes and _may_need_a_scan(shape, count)):
        raise NotOverRows(context.site(), iterator.sites)
    if not has_begun:
        context.note_loop(iterator.sites, count)
    loop = context.open_loop(tx, context.site(), 1 if is_first_row else count, not counts_only, SUMMARY)
    loop.sources, loop.is_first_row = iterator.sites, is_first_row
    loop.list_reads |= {id(source): math.inf for source, _ in iterator.reads}
    loop_variables.enter(context, loop, shape)
    tx.push(wrap(content.item(0) if is_first_row else context.item(loop, content), iterator.sites))
    return True


def _may_need_a_scan(shape: LoopShape, count: Value) -> bool:
    return bool(shape.breaks or shape.exits or (shape.carried and _is_long(count)))


def _is_long(count: Value) -> bool:
    return values.holds(operator.gt, count, MAX_UNROLLED_STEPS)


def _close(context: Context) -> Loop:
    loop = context.loops[-1]
    if context.body.draws_random_numbers():
        raise Declined(
            "the loop draws random numbers, which depend on the order of the rows", "draw them before the loop"
        )
    is_inner = len(context.loops) > 1
    loop.is_row_loop |= is_inner and bool(loop.exits)
    if not loop.is_row_loop and not (type(loop.count) is not int and loop.picks_slices):
        if not (is_inner and (loop.carried or loop.picks_slices) and _is_long(loop.count)):
            raise NotOverRows(loop.site, loop.sources)
        context.unrollable |= {loop.site, *loop.sources}
    context.close_loop()
    return loop


@handles("COMPARE_OP")
def _compare(context: Context, tx: Any, place: int) -> bool | None:
    """Python floats, and a counted `while` loop: `while i < n` or `while i >= 0`, with `i` moving by one."""
    if context.loops and (loop := context.loops[-1]).tx is tx and loop.shape and loop.end == place:
        tx.instruction_pointer = loop.shape.after
        exits.resume(context, _close(context))
        return True
    if (
        context.scopes
        and all(map(values.is_number, pair := (top(tx, 2), top(tx))))
        and any(map(numbers.may_be_nan, pair))
    ):
        return replace(tx, 2, numbers.compare(_COMPARISONS[tx.instructions[place].argval], *pair))
    sign = tx.instructions[place].argval
    if sign[0] not in "<>" or not (found := flow_of(tx).while_loop(place)) or not context.may_lift():
        return None
    (first, repeat, after), (start, bound) = found, (top(tx, 2), top(tx))
    shape, variables = flow_of(tx).loop(first, repeat, after), Variables(tx)
    names = [
        name for name in shape.carried if (value := variables.get(name)) and value.unwrap() is tx.stack[-2].unwrap()
    ]
    if len(names) != 1 or not all(values.is_integer(each) and values.is_number(each) for each in (start, bound)):
        return None
    step = 1 if sign[0] == "<" else -1
    count = values.add(values.subtract(*(bound, start)[::step]), int(sign[-1] == "="))
    if values.holds(operator.le, count, 0):
        return None
    context.has_lifted = True
    context.note_loop((), count)
    loop = context.open_loop(tx, context.site(), values.at_least_zero(count), False, SUMMARY)
    loop.counter = Counter(names[0], Range(start, loop.count, step), bound)
    replace(tx, 2)
    loop_variables.enter(context, loop, shape)
    tx.instruction_pointer = first
    return True


def _condition(context: Context, value: Value) -> Value:
    """What to branch on, if the rows of a lifted loop may disagree about the truth of `value`."""
    if isinstance(value, RowsVariable) and value.kind in (list, tuple, range):
        value = value.rows.count()
    if values.is_tensor(value):
        return value
    if not isinstance(value, SymNodeVariable) or not row_loop.is_data_dependent(example(value)):
        return None
    value = numbers.truth(value)
    # What a finished branch has taught the tracer need not hold for every row.
    decided = values.holds(lambda known: known, value) or values.holds(torch.sym_not, value)
    return None if decided and not context.has_closed_a_branch else value


_JUMPS = {
    f"{prefix}_IF_{truth}{suffix}": (truth == "TRUE", bool(suffix))
    for prefix, suffix in (("POP_JUMP", ""), ("POP_JUMP_FORWARD", ""), ("POP_JUMP_BACKWARD", ""), ("JUMP", "_OR_POP"))
    for truth in ("TRUE", "FALSE")
}


@handles(*_JUMPS)
def _branch(context: Context, tx: Any, place: int) -> bool | None:
    jumps_if, keeps = _JUMPS[tx.instructions[place].opname]
    if not context.scopes and tx.stack[-1].is_realized():
        groups.note_test(context, top(tx))
    if not context.scopes or (condition := _condition(context, top(tx))) is None:
        if is_rows(tx.stack[-1]) and not keeps:
            replace(tx, 1, call(operator.gt, calls.HANDLERS[len](context, top(tx)), 0))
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
    context.fork(tx, condition, states[True], states[False])
    return True


def _error_kind(tx: Any) -> str:
    """If the exception might be caught, the original code must run even on a GPU."""
    while tx is not None and tx.current_instruction.exn_tab_entry is None:
        tx = tx.parent
    return "AssertionError" if tx is None else "AssumptionFailed"


@handles("UNARY_NOT")
def _not(context: Context, tx: Any, place: int) -> bool | None:
    if is_rows(tx.stack[-1]):
        return replace(tx, 1, call(operator.eq, calls.HANDLERS[len](context, top(tx)), 0))
    if context.scopes and (values.is_tensor(top(tx)) or isinstance(top(tx), SymNodeVariable)):
        return replace(tx, 1, call(torch.sym_not, numbers.truth(numbers.as_number(context, top(tx)))))
    return None


@handles("LOAD_FAST", "LOAD_FAST_CHECK")
def _load_list(context: Context, tx: Any, place: int) -> None:
    """What ran as Python may have left a list with an item for each row. Only a loop has a use for it packed."""
    if tx.parent is None and not context.scopes and is_continuation(tx.f_code):
        items = tx.f_locals.get(tx.instructions[place].argval)
        if type(items) in (list, tuple) and not statements_of(tx).loops_in_statement(place):
            context.hand_over_if_long(len(items), MAX_UNROLLED_ITEMS if type(items) is tuple else 0)


@handles("STORE_DEREF")
def _store_cell(context: Context, tx: Any, place: int) -> bool | None:
    """A cell of the loop's own frame is a variable like any other."""
    name = tx.instructions[place].argval
    is_own = name in tx.f_code.co_cellvars or any(loop.tx is tx for loop in context.loops)
    if not (is_own and any(scope.tx is tx for scope in context.scopes)):
        return None
    Variables(tx).set(name, tx.pop())
    return True
