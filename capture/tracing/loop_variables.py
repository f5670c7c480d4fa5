"""What the variables that a lifted loop assigns hold as an iteration begins, and after the loop."""

import functools
import operator
from typing import TYPE_CHECKING, Any

from torch._dynamo.variables import VariableTracker

from jagfuse.capture.tracing import carrying, values
from jagfuse.capture.tracing.bytecode import LoopShape
from jagfuse.capture.tracing.collect import ragged_dims
from jagfuse.capture.tracing.merging import is_identical
from jagfuse.capture.tracing.scopes import Loop, Variables
from jagfuse.capture.tracing.values import Value, call, plain, variable
from jagfuse.capture.tracing.variables import Opaque
from jagfuse.ir import row_loop
from jagfuse.ir.diagnostics import Declined

if TYPE_CHECKING:
    from jagfuse.capture.tracing.control import Control


def enter(control: "Control", loop: Loop, shape: LoopShape) -> None:
    """Each variable that the body assigns starts as what the row before may have left."""
    loop.shape, loop.end, loop.depth, variables = shape, shape.test, len(loop.tx.stack), Variables(loop.tx)
    if loop.is_first_row:
        loop.at_start = variables.snapshot()
        return
    # Past the first row, `if total is None: total = x` is no longer run, and `total += x` is.
    in_place = shape.updated_in_place | (shape.also_in_place if loop.site in control.session.peeled else set())
    for name in shape.stored:
        value = variables.get(name)
        if name in shape.carried and (value is None or plain(value) is None):
            loop.lacks_a_start = True
        if name not in shape.carried or value is None:
            variables.set(name, Opaque([loop.site], f"`{name}` may be read before the row has assigned it"))
        elif loop.counter and name == loop.counter.name:
            if shape.breaks or shape.exits:
                carrying.carry_in(loop, name, value)
            variables.set(name, variable(loop.counter.values.item(loop.handle)))
        elif values.is_number(value):
            variables.set(name, carrying.carry_in(loop, name, value))
        elif name not in in_place and carrying.holds_data(value):
            variables.set(name, carrying.with_parts(name, value, functools.partial(carrying.carry_in, loop)))
        else:
            loop.before[name] = value
    for name in sorted(name for site, name in control.session.carried_lists if site == loop.site):
        carrying.carry_list_in(loop, name, variables.get(name))


def after(control: "Control", loop: Loop, name: str, value: Value, finals: dict[str, Value]) -> VariableTracker:
    """The variable `name` after the loop. An iteration leaves it `value`, and the carried ones `finals`."""
    assert loop.shape is not None
    lost = Opaque([loop.site], f"`{name}` is used after the loop, and holds neither a tensor nor a number")
    if loop.counter and name == loop.counter.name and name not in loop.carried:
        return variable(loop.counter.values.item(loop.count))
    if name in loop.at_start and is_identical(value, loop.at_start[name]):
        return value
    if name in loop.before:
        if not is_identical(value, loop.before[name]):
            raise Declined(f"`{name}` is carried from one row to the next, and is neither a tensor nor a number")
        return loop.before[name]
    if name in loop.carried_names:
        return carry_out(control, loop, name, value, finals)
    needed = loop.shape.used_after | (loop.shape.carried if loop.is_first_row else set())
    must_have_run = name in needed or name in loop.tx.f_code.co_freevars
    if not (must_have_run or name in loop.shape.used_at_exits):
        return lost
    if not isinstance(plain(value), VariableTracker):
        if must_have_run and control.scopes and not values.is_known(operator.gt, loop.count, 0):
            ran = call(operator.gt, loop.count, 0)
            call(row_loop.assume, ran, True, "AssumptionFailed", "a variable is used after a loop that did not run")
        return value
    if not carrying.holds_data(value):
        return lost
    return carrying.with_parts(name, value, lambda _, part: _last(control, loop, part, must_have_run))


def carry_out(control: "Control", loop: Loop, name: str, value: Value, finals: dict[str, Value]) -> Any:
    if not carrying.holds_data(value):
        raise Declined(f"`{name}` is carried from one row to the next, and changes its type")
    return carrying.with_parts(name, value, lambda key, _: carrying.carry_out(control.body, loop, key, finals))


def _last(control: "Control", loop: Loop, value: Value, must_have_run: bool) -> Value:
    control.require_one_type(value)
    result = control.body.result(row_loop.last, loop.handle, value, ragged_dims(value, loop), must_have_run)
    control.body.note_copy(loop.site, result, value, is_list=False)
    return result
