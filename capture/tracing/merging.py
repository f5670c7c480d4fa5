"""One value for what the two arms of a branch leave."""

from collections.abc import Callable
from typing import Any

from torch._dynamo.variables import TupleVariable, VariableTracker

from jagfuse.capture.tracing import values
from jagfuse.capture.tracing.audit.doubts import UNKNOWN, Trait, type_of
from jagfuse.capture.tracing.audit.ledger import ledger
from jagfuse.capture.tracing.rows import Stacked
from jagfuse.capture.tracing.scopes import Branch, Loop
from jagfuse.capture.tracing.values import Value, call, example, plain, variable
from jagfuse.capture.tracing.variables import RowsVariable
from jagfuse.ir import row_loop


def merged(loops: list[Loop], first: Branch, chosen: Any, second: Branch, other: Any) -> VariableTracker | None:
    """The value that is `chosen` after the arm `first`, and `other` after `second`. None if their kinds differ."""
    if chosen is None or other is None or is_identical(chosen, other):
        return chosen and other
    if type(chosen) is type(other) is TupleVariable and len(chosen.items) == len(other.items):
        items = [
            merged(loops, first, left, second, right) for left, right in zip(chosen.items, other.items, strict=True)
        ]
        return variable(tuple(items)) if all(items) else None
    if all(map(_is_list_of_numbers, (chosen, other))):
        tensor = merged(loops, first, chosen.rows.tensor, second, other.rows.tensor)
        return tensor and chosen.derived(Stacked(tensor, True))
    tensors = [example(each) for each in (chosen, other) if values.is_tensor(each)]
    numbers = [each for each in (chosen, other) if values.is_number(each)]
    if len(tensors) + len(numbers) < 2 or len({(each.dtype, each.dim(), each.device) for each in tensors}) > 1:
        return None
    if tensors and numbers:
        is_accumulator = any(plain(numbers[0]) is start for loop in loops for start in loop.carried.values())
        loses_fraction = row_loop.kind_of(example(numbers[0])) is float and not tensors[0].is_floating_point()
        if loses_fraction or (tensors[0].dim() and not is_accumulator):
            return None

    def either(left: Value, right: Value) -> Value:
        return call(row_loop.either, first.handle, left, second.handle, right)

    ledger().note_alias(result := either(chosen, other), chosen, other)
    note_choice(result, chosen, other, either)
    return result


def note_choice(result: Value, chosen: Value, other: Value, choose: Callable[[Value, Value], Value]) -> None:
    """`result` is `chosen` in some rows and `other` in the rest. `choose` picks between two flags in the same way."""
    doubts = ledger().doubts
    for trait in Trait:
        left, right = (_flag(trait, each, result) for each in (chosen, other))
        is_known = left is not UNKNOWN and right is not UNKNOWN
        doubts.note(trait, result, left if left is right else choose(left, right) if is_known else UNKNOWN)


def _flag(trait: Trait, arm: Value, result: Value) -> Value:
    if trait is Trait.WIDE and type_of(example(arm)) != type_of(example(result)):
        return UNKNOWN if type_of(example(arm)) is bool else False
    return ledger().doubts.flag(trait, arm)


def _is_list_of_numbers(value: Any) -> bool:
    return (
        isinstance(value, RowsVariable)
        and isinstance(value.rows, Stacked)
        and value.rows.listed
        and not value.rows.flags
    )


def is_identical(left: Any, right: Any) -> bool:
    if left is right:
        return True
    left, right = plain(left), plain(right)
    if values.is_tensor(left) and values.is_tensor(right):
        return example(left) is example(right)
    return left is right or (not isinstance(left, VariableTracker) and type(left) is type(right) and left == right)
