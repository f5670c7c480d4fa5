"""Ends an iteration that leaves a lifted loop, and takes up the way out once the loop is closed.

for t in range(n):                  for t in range(n):
    if x[t] > 0:                        if x[t] > 0: stop(loop, 1)
        return x[:t].sum()          if exit_of(loop) == 1:
return x.sum()                          return x[:t].sum()
                                    return x.sum()
"""

import operator
from dataclasses import replace
from typing import Any

from torch._dynamo.variables import ListIteratorVariable

from jagfuse.capture.tracing import values
from jagfuse.capture.tracing.bytecode import flow_of
from jagfuse.capture.tracing.control import Control
from jagfuse.capture.tracing.scopes import Branch, Loop, State, Variables
from jagfuse.capture.tracing.values import call, example, plain
from jagfuse.capture.tracing.variables import RowsVariable
from jagfuse.ir import row_loop
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.symbols import expression, same

_NOT_COUNTED = "the `while` loop does not count by one to a fixed bound", "write it as `for ... in range(...)`"


def follow(control: Control, tx: Any) -> None:
    """Runs before each instruction. Every path then ends an iteration with the stack that it began with."""
    if (loop := control.loop_of(tx)) is None or loop.shape is None:
        return
    if tx.instruction_pointer in loop.shape.repeats and not _meets_another_arm(control, tx):
        tx.instruction_pointer = loop.shape.repeats[tx.instruction_pointer]
    elif tx.instruction_pointer not in loop.shape.body:
        _stop(control, loop, tx)
    elif loop.counter and tx.instruction_pointer == loop.end and len(tx.stack) > loop.depth:
        bound, reached, counted = plain(tx.pop()), plain(tx.pop()), loop.counter.values
        expected = example(counted.start) + (example(loop.handle) + 1) * counted.step
        is_next = values.is_number(reached) and expression(example(reached)) == expression(expected).expand()
        if not (is_next and values.is_number(bound) and same(example(bound), example(loop.counter.bound))):
            raise Declined(*_NOT_COUNTED)


def _meets_another_arm(control: Control, tx: Any) -> bool:
    return isinstance(arm := control.scopes[-1], Branch) and arm.fork.join == tx.instruction_pointer


def _stop(control: Control, loop: Loop, tx: Any) -> None:
    assert loop.shape is not None
    place, is_outermost = tx.instruction_pointer, loop is control.loops[0]
    if place not in loop.shape.breaks | loop.shape.exits:
        raise Declined("the loop raises an exception in every row")
    if loop.is_first_row:
        raise Declined("the loop can stop early, and its first step starts a variable", "start that before the loop")
    if is_outermost and place in loop.shape.exits:
        raise Declined(
            "a row can end the function, or skip the loop's `else`", "use `break`, and decide after the loop"
        )
    if not all(isinstance(each, RowsVariable | ListIteratorVariable) for each in tx.stack[loop.depth :]):
        raise Declined("the loop can stop within a `with` block or an unrolled loop", "leave that first")
    loop.exits.setdefault(place, State(place, list(tx.stack), {}, list(tx.block_stack)))
    call(row_loop.stop, loop.handle, 1 + [*loop.exits].index(place))
    tx.instruction_pointer, tx.stack[loop.depth :] = loop.end, []


def resume(control: Control, loop: Loop) -> bool:
    """Forks for each way out of the closed `loop` that is no break, and says whether there is any."""
    assert loop.shape is not None
    ways = [(number, state) for number, state in enumerate(loop.exits.values(), 1) if state.place in loop.shape.exits]
    if not ways:
        return False
    tx, taken = loop.tx, call(row_loop.exit_of, loop.handle)
    variables = Variables(tx).snapshot()
    usual = State(tx.instruction_pointer, list(tx.stack), variables, list(tx.block_stack))
    if flow_of(tx).always_raises(loop.shape.after):
        for number in [0, *(number for number, place in enumerate(loop.exits, 1) if place in loop.shape.breaks)]:
            call(row_loop.assume, call(operator.ne, taken, number), True, "AssumptionFailed", "a loop runs to its end")
        usual = replace(ways.pop()[1], variables=variables)
        tx.instruction_pointer, tx.stack[:] = usual.place, usual.stack
    while ways:
        number, state = ways.pop()
        others = [each.place for _, each in ways]
        control.fork(tx, call(operator.ne, taken, number), usual, replace(state, variables=variables), others)
    return True
