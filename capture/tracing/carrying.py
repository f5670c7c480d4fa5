"""The variables that a loop carries from one row to the next: their values after it, and their types on the way."""

import operator

from jagfuse.capture.tracing import values
from jagfuse.capture.tracing.audit.doubts import MIXED_TYPES, UNKNOWN, Trait, type_of
from jagfuse.capture.tracing.audit.ledger import ledger
from jagfuse.capture.tracing.audit.trace import ancestors
from jagfuse.capture.tracing.body import Body
from jagfuse.capture.tracing.merging import is_identical
from jagfuse.capture.tracing.scopes import Loop
from jagfuse.capture.tracing.values import Value, call, example, method, node_of
from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.diagnostics import Declined


def carry_in(loop: Loop, name: str, initial: Value) -> Value:
    """The variable `name` as an iteration finds it."""
    start = loop.carried[name] = call(row_loop.carried, loop.handle, initial, name)
    loop.initial[name] = initial
    ledger().note_alias(start, initial)
    if ledger().doubts.differs(Trait.WIDE, initial):
        ledger().doubts.note(Trait.WIDE, start, UNKNOWN)
    return start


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
        if values.is_number(start) and _is_read_aside(start, end):
            raise Declined(f"`{name}` is read while it grows from a number into a tensor", "start it as a tensor")
        doubts.note(Trait.LEARNS, start, UNKNOWN)


def _is_read_aside(start: Value, end: Value) -> bool:
    """Whether `start` is used for more than computing `end`."""
    chain = {
        node for node in ancestors(node_of(end), node_of(start)) if node_of(start) in ancestors(node, node_of(start))
    }
    return not all(chain.issuperset(node.users) for node in chain - {node_of(end)}) or not chain


def carry_out(body: Body, loop: Loop, name: str, ends: dict[str, Value]) -> Value:
    """The variable `name` after the loop. `ends` are all the carried variables as an iteration leaves them."""
    start, end, copies = loop.carried[name], ends[name], ledger().copies
    if name in loop.updated_in_place and values.is_tensor(end):
        is_held = any(is_identical(end, other) for key, other in ends.items() if key != name)
        if is_held or copies.is_listed(example(end)):
            raise changed_in_place(name)
    result = body.result(row_loop.carry_out, loop.handle, start, end, loop.growing.get(name))
    body.note_copy(loop.site, result, end, is_list=False)
    for trait in Trait:
        _settle(body, loop, name, end, result, trait)
    return result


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
    is_fold = hasattr(end, "proxy") and node_of(start) in ancestors(node_of(end), node_of(start))
    if flag is before or (flag is True and always_runs) or (before is True and is_fold):
        flag = True if before is True else flag
    elif flag is False and always_runs:
        pass
    elif flag is UNKNOWN or before is not False or not (is_fold or flag is True):
        flag = UNKNOWN
    else:
        flags = body.result(row_loop.collect, flag, loop.handle, loop.count)
        if body.is_ending:
            return body.require_later(loop.site, lambda: method(flags, "any"), f"in no row {trait.value}")
        flag = call(body_ops.item, method(flags, "any"))
    if not body.is_ending:
        doubts.note(trait, result, flag)
    elif trait is Trait.WIDE and flag is not True:
        raise Declined(*MIXED_TYPES)
