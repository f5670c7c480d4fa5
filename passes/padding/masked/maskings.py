"""Readers that mask: `x * mask`, `masked_fill`, a masked softmax, a loss that ignores a label, and sums of those."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from jagfuse.ir.jagged import ops
from jagfuse.ir.reductions import column
from jagfuse.passes.padding.masked.axes import Factors, Layout
from jagfuse.passes.padding.masked.masks import (
    Attended,
    Differs,
    Mask,
    Reason,
    across_partners,
    bias_of,
    choice_in,
    number_in,
    support_of,
)
from jagfuse.passes.padding.masked.reader import Reader, Source
from jagfuse.passes.padding.masked.tokens import Reasons, from_grid
from jagfuse.passes.padding.masked.values import Value
from jagfuse.passes.padding.masked.wiring import is_pointwise, layout_after, loss_wiring, uses_of

aten = torch.ops.aten


@dataclass
class Masking(Reader):
    """A call that gives the same if the dead positions hold `fill`."""

    fill: float = 0.0
    gives_zeros: bool = False
    """Whether its result is zero at those positions."""

    def read(self, source: Source) -> Tensor:
        items, tokens = source.items(self.operand)
        whole = tokens.scattered(items, Factors(self.operand.shape, self.layout), self.fill)
        arguments = self.value.given(lambda _, each: whole if each is self.operand else source.dense(each))
        return source.call(self.value, arguments)


class Summing(Reader):
    """A sum over the places of a tensor that is zero at the dead ones."""

    def read(self, source: Source) -> Tensor:
        items, tokens = source.items(self.operand)
        sums = ops.reduce(items.to(self.value.tensor.dtype), tokens.lengths, "sum")
        return from_grid(sums.unsqueeze(1), Factors(self.operand.shape, self.layout)).reshape(self.value.tensor.shape)


@dataclass
class Loss(Reader):
    labels: Layout

    def read(self, source: Source) -> Tensor:
        uses = {("self", self.operand): self.layout, ("target", self.value["target"]): self.labels}
        losses = source.call(self.value, source.packed_arguments(self.value, uses, source.reasons_of(self.operand)))
        if not self.value.shape:
            return losses
        return source.items(self.operand)[1].scattered(losses, Factors(self.value.shape, self.labels), 0.0)


class Zeroing(Reader):
    """A result whose padded positions the user has declared to be zeros. Those are the ones that are no keys."""

    def read(self, source: Source) -> Tensor:
        (items, tokens), (keys,) = source.items(self.operand), self.reasons
        is_key = keys.live(source.dense).expand(tokens.live.shape)[tokens.rows, tokens.places]
        items = items.masked_fill(column(~is_key, items), 0)
        return tokens.scattered(items, Factors(self.operand.shape, self.layout), 0)


def summing(value: Value, operand: Value, layout: Layout, readers: Mapping[Value, Reader]) -> Reader | None:
    masked, dims = readers.get(operand), [range(-len(operand.shape), 0)[dim] for dim in value["dim"] or ()]
    if not (isinstance(masked, Masking) and masked.gives_zeros) or dims != [layout.place.dim]:
        return None
    if not layout.place.fills(operand.shape) or layout_after(operand, masked.operand, masked.layout) != layout:
        return None
    return Summing(value, operand, layout, masked.reasons, shows_padding=masked.shows_padding)


def loss(value: Value, layout: Layout) -> Reader | None:
    if (wiring := loss_wiring(value)) is None or not isinstance(value["ignore_index"], int):
        return None
    target, dims = value["target"], {own: dim for dim, own in wiring["self"].items()}
    labels = layout.carried(dims, target.shape)
    if target.is_computed or labels.sizes != layout.sizes or Factors(target.shape, labels).lanes:
        return None
    counted = Differs(Mask(target, labels.as_keys()), value["ignore_index"])
    return Loss(value, value["self"], layout, frozenset([counted]), labels)


def masking(value: Value, operand: Value, layout: Layout, keys: Reasons) -> Reader | None:
    """The `keys` of the last attention are live before it anyway, and the same tokens throughout need no gather."""
    has_rows = layout.row.varies
    if across_partners(value, layout.as_keys()):
        attended = Attended(bias_of(operand, layout.as_keys()), value.tensor.dtype, False)
        reader = Masking(value, operand, layout, frozenset([attended, *keys]), -torch.inf, shows_padding=True)
        return reader if attended.marks_padding(has_rows) else None
    for factor, own, number in _masks_on(value, operand, layout):
        reason: Reason | None = None
        if not (factor.is_computed or factor.learns):
            mask = Mask(factor, own)
            reason = Differs(mask, number) if mask.marks_padding(has_rows) and not mask.has_lanes() else None
        elif not choice_in(value) and (support := support_of(factor, own)) and support.softmax:
            reason = Attended(support.bias, support.softmax.tensor.dtype, False)
            reason = reason if reason.marks_padding(has_rows) else None
        if reason:
            reasons = frozenset([reason, *keys])
            return Masking(value, operand, layout, reasons, 0.0, _gives_zeros(value, operand), shows_padding=True)
    return None


def _masks_on(value: Value, operand: Value, layout: Layout) -> Iterator[tuple[Value, Layout, int]]:
    """Each other operand that makes `operand` unread where it equals a number: itself, its layout, and that number."""
    slots = [slot for slot, each in value.arguments.items() if each is operand]
    if len(slots) != 1:
        return
    if value.family is aten.matmul:
        other, (own, theirs) = (value["other"], (-1, -2)) if slots == ["self"] else (value["self"], (-2, -1))
        is_summed = layout.place.dim == own and layout.place.fills(operand.shape) and layout.row.dim < -2
        if is_summed and len(other.shape) > 2:
            yield other, layout.carried({layout.row.dim: layout.row.dim, own: theirs}, other.shape).as_keys(), 0
        return
    after = layout_after(value, operand, layout) if is_pointwise(value) else None
    if not (uses := after and uses_of(value, after)):
        return
    if value.family is aten.mul:
        yield from ((each, own.as_keys(), 0) for (_, each), own in uses.items() if each is not operand)
    elif (choice := choice_in(value)) and slots != [choice[0]]:
        yield value[choice[0]], uses[choice[0], value[choice[0]]].as_keys(), int(slots == [choice[2]])


def _gives_zeros(value: Value, operand: Value) -> bool:
    others = [value[slot] for slot in (choice_in(value) or ())[1:] if value[slot] is not operand]
    return value.family is aten.mul or [*map(number_in, others)] == [0]
