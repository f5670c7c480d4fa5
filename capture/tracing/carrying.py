"""The variables that a loop carries from one row to the next: their values after it, and their types on the way."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch._dynamo.variables import ListVariable, TupleVariable, VariableTracker

from jagfuse.capture.tracing import values
from jagfuse.capture.tracing.audit.doubts import MIXED_TYPES, UNKNOWN, Trait, type_of
from jagfuse.capture.tracing.audit.ledger import ledger
from jagfuse.capture.tracing.audit.trace import ancestors
from jagfuse.capture.tracing.body import Body
from jagfuse.capture.tracing.merging import is_identical
from jagfuse.capture.tracing.scopes import Loop
from jagfuse.capture.tracing.values import Value, call, example, method, node_of, plain, variable
from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.diagnostics import Declined


def parts_of(name: str, value: Value) -> dict[str, Value]:
    """A tuple, such as an LSTM's state, is carried as its items."""
    if type(plain(value)) is not TupleVariable:
        return {name: value}
    return {key: part for at, item in enumerate(value.items) for key, part in parts_of(f"{name}[{at}]", item).items()}


def holds_data(value: Value) -> bool:
    parts = parts_of("", value).values()
    return bool(parts) and all(values.is_tensor(each) or values.is_number(each) for each in parts)


def with_parts(name: str, value: Value, function: Callable[[str, Value], Value]) -> VariableTracker:
    """`value` with what `function` gives for each of its parts."""
    if type(plain(value)) is not TupleVariable:
        return variable(function(name, value))
    return variable(tuple(with_parts(f"{name}[{at}]", item, function) for at, item in enumerate(value.items)))


def carry_in(loop: Loop, name: str, initial: Value) -> Value:
    """The variable `name` as an iteration finds it."""
    start = loop.carried[name] = call(row_loop.carried, loop.handle, initial, name)
    loop.initial[name] = initial
    ledger().note_alias(start, initial)
    if ledger().doubts.differs(Trait.WIDE, initial):
        ledger().doubts.note(Trait.WIDE, start, UNKNOWN)
    return start


def carry_list_in(loop: Loop, name: str, target: Any) -> None:
    """Carries the items of a list, such as the state of each layer. Every name for the list sees them."""
    if type(target) is not ListVariable or not holds_data(items := variable(tuple(target.items))):
        raise Declined(f"the loop replaces items of `{name}`, which are not all tensors or numbers")
    target.items[:] = with_parts(name, items, functools.partial(carry_in, loop)).items  # type: ignore[attr-defined]
    loop.carried_lists[name] = target, loop.adopt(target)


def link(loop: Loop, ends: dict[str, Value]) -> None:
    """Says that the next iteration finds `ends`, and so not always what the body was traced with."""
    loop.gains = {(name, trait): ledger().doubts.flag(trait, end) for name, end in ends.items() for trait in Trait}
    for name, end in ends.items():
        _link(loop, name, end)


def _link(loop: Loop, name: str, end: Value) -> None:
    start, doubts = loop.carried[name], ledger().doubts
    if not (values.is_tensor(end) or values.is_number(end)):
        return
    ledger().note_alias(start, end)
    if (values.is_number(start) or values.is_number(end)) and type_of(example(start)) != type_of(example(end)):
        doubts.note(Trait.WIDE, start, UNKNOWN)
    if getattr(example(end), "requires_grad", False) and not getattr(example(start), "requires_grad", False):
        doubts.note(Trait.LEARNS, start, UNKNOWN)


def carry_out(body: Body, loop: Loop, name: str, ends: dict[str, Value]) -> Value:
    """The variable `name` after the loop. `ends` are all the carried variables as an iteration leaves them."""
    start, end, copies = loop.carried[name], ends[name], ledger().copies
    if name in loop.updated_in_place and values.is_tensor(end):
        is_held = any(is_identical(end, other) for key, other in ends.items() if key != name)
        if is_held or copies.is_listed(example(end)):
            raise changed_in_place(name)
    if getattr(example(start), "requires_grad", False) and not (body.is_ending or _is_updated(start, end)):
        message = "a variable that needs a gradient is used after a loop that did not run"
        call(row_loop.assume, call(operator.gt, loop.count, 0), True, "AssumptionFailed", message)
    result = body.result(row_loop.carry_out, loop.handle, start, end, loop.growing.get(name))
    body.note_copy(loop.site, result, end, is_list=False)
    for trait in Trait:
        _settle(body, loop, name, end, result, trait)
    return result


def _is_updated(start: Value, end: Value) -> bool:
    return hasattr(end, "proxy") and node_of(start) in ancestors(node_of(end), node_of(start))


def changed_in_place(name: str) -> Declined:
    reason = f"`{name}` becomes a tensor that each row changes in place, and something else holds it too"
    return Declined(reason, f"write `{name} = {name} + ...`")


def _settle(body: Body, loop: Loop, name: str, end: Value, result: Value, trait: Trait) -> None:
    """An accumulator has a trait from the first row on that gives it one. Outside all loops, that is required."""
    doubts, start, initial = ledger().doubts, loop.carried[name], loop.initial[name]
    flag, before = loop.gains[name, trait], doubts.flag(trait, initial)
    if trait is Trait.WIDE and type_of(example(initial)) != type_of(example(end)):
        before = False
    always_runs = body.is_ending or values.is_known(operator.gt, loop.count, 0)
    is_fold = _is_updated(start, end)
    if flag is before or (flag is True and always_runs) or (before is True and is_fold):
        flag = True if before is True else flag
    elif flag is False and always_runs:
        pass
    elif flag is UNKNOWN or before is not False or not (is_fold or flag is True):
        flag = UNKNOWN
    else:
        flags = body.result(row_loop.collect, flag, loop.handle, loop.steps)
        if body.is_ending:
            return body.require_later(loop.site, lambda: method(flags, "any"), f"in no row {trait.value}")
        flag = call(body_ops.item, method(flags, "any"))
    if not body.is_ending:
        doubts.note(trait, result, flag)
    elif trait is Trait.WIDE and flag is not True:
        raise Declined(*MIXED_TYPES)
