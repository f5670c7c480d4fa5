"""The calls that read only some positions of a padded tensor. Liveness starts at them, and packed work ends there."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from jagfuse.ir.jagged import ops
from jagfuse.passes.padding.masked.axes import NOWHERE, PLACE, Axis, Factors, Layout, as_size
from jagfuse.passes.padding.masked.masks import (
    Attended,
    Dense,
    Differs,
    Mask,
    Reason,
    across_partners,
    bias_of,
    choice_in,
    number_in,
    support_of,
)
from jagfuse.passes.padding.masked.tokens import Reasons, from_grid
from jagfuse.passes.padding.masked.values import Value, returned
from jagfuse.passes.padding.masked.wiring import (
    LOSSES,
    is_pointwise,
    layout_after,
    loss_wiring,
    uses_of,
)

if TYPE_CHECKING:
    from jagfuse.passes.padding.masked.packer import Packer

aten = torch.ops.aten


class Label(NamedTuple):
    """What a tensor seems to be, going by what it was computed from."""

    layout: Layout
    keys: Reasons = frozenset()
    """Those of the attention that it has passed through."""


@dataclass
class Reader:
    value: Value
    operand: Value
    layout: Layout
    reasons: Reasons
    shows_padding: bool = field(default=False, kw_only=True)
    """Whether code with this reader is likely to be given padded batches."""

    def read(self, packer: "Packer") -> Tensor:
        """`value`, from the packed `operand`."""
        raise NotImplementedError


@dataclass
class Masking(Reader):
    """`x * mask`, `masked_fill` and the like, which give the same if the dead positions hold `fill`."""

    fill: float = 0.0
    gives_zeros: bool = False

    def read(self, packer: "Packer") -> Tensor:
        items, tokens = packer.items(self.operand)
        whole = tokens.scattered(items, Factors(self.operand.shape, self.layout), self.fill)
        return packer.call(
            self.value, self.value.given(lambda _, each: whole if each is self.operand else packer.dense(each))
        )


class Summing(Reader):
    """A sum over the places of a tensor that is zero at the dead ones."""

    def read(self, packer: "Packer") -> Tensor:
        items, tokens = packer.items(self.operand)
        sums = ops.reduce(items.to(self.value.tensor.dtype), tokens.lengths, "sum")
        return from_grid(sums.unsqueeze(1), Factors(self.operand.shape, self.layout)).reshape(self.value.tensor.shape)


@dataclass
class Loss(Reader):
    labels: Layout

    def read(self, packer: "Packer") -> Tensor:
        tokens, uses = (
            packer.items(self.operand)[1],
            {("self", self.operand): self.layout, ("target", self.value["target"]): self.labels},
        )
        losses = packer.call(self.value, packer.packed_arguments(self.value, uses, packer.reasons_of(self.operand)))
        if not self.value.shape:
            return losses
        factors = Factors(self.value.shape, self.labels)
        return tokens.scattered(factors.to_front(losses, {PLACE: tokens.count}), factors, 0.0)


class Zeroing(Reader):
    """A result whose padded positions the user has declared to be zeros."""

    def read(self, packer: "Packer") -> Tensor:
        items, tokens = packer.items(self.operand)
        is_key = torch.stack([each.live(packer.dense).expand(tokens.live.shape) for each in sorted(self.reasons)]).any(
            0
        )
        items = torch.where(
            is_key[(tokens.rows, tokens.places, *[None] * (items.dim() - 1))], items, items.new_zeros(())
        )
        return tokens.scattered(items, Factors(self.operand.shape, self.layout), 0)


@dataclass(frozen=True)
class Picked(Reason):
    """The positions that `value` picks, from an operand whose first `depth` dimensions are rows and places alone."""

    value: Value
    layout: Layout
    depth: int

    @property
    def mask(self) -> Value | None:
        first = self.value["indices"][0] if self.value.family is aten.index else None
        return first if first and first.tensor.dtype == torch.bool else None

    def arranged(self, grid: Tensor) -> Tensor:
        """`[rows, places]`, in the shape of those dimensions."""
        shape = self.value["self"].shape
        return from_grid(grid, Factors(shape[: self.depth], _without_last(self.layout, len(shape) - self.depth)))

    def picks(self, grid: Tensor, dense: Dense) -> Tensor:
        """What the call picks from `[rows, places]`."""
        value, grid = self.value, self.arranged(grid)
        if value.family in (aten.select, aten.slice):
            return value.apply({**value.arguments, "self": grid, "dim": value["dim"] % len(value["self"].shape)})
        wholes = [torch.arange(size, device=grid.device) for size in grid.shape]
        if value.family is aten.index:
            given = {dim: dense(index).to(grid.device) for dim, index in enumerate(value["indices"]) if index}
            given = {dim: torch.where(index < 0, index + grid.shape[dim], index) for dim, index in given.items()}
            wholes[0] = wholes[0].view(-1, *[1] * given[self.depth - 1].dim())
        else:
            index, dim = dense(value["index"]), value["dim"] % len(value["self"].shape)
            index = index[(..., *[0] * (index.dim() - self.depth))] if value.family is aten.gather else index
            shape = [-1 if each == dim else 1 for each in range(self.depth)]
            given = {dim: index if value.family is aten.gather else index.view(shape)}
            wholes = list(torch.meshgrid(*wholes, indexing="ij"))
            wholes = [each.narrow(dim, 0, 1) for each in wholes]
        indices = torch.broadcast_tensors(*(given.get(dim, whole).long() for dim, whole in enumerate(wholes)))
        return ops.take(grid, [each.flatten() for each in indices]).view(indices[0].shape)

    def live(self, dense: Dense) -> Tensor:
        rows, places = map(as_size, self.layout.sizes[:2])
        if self.mask:
            own = _without_last(self.layout, len(self.value["self"].shape) - self.depth)
            return Differs(Mask(self.mask, own.as_keys()), 0).live(dense)
        positions = torch.arange(rows * places, device=self.value.tensor.device)
        picked = self.picks(positions.view(rows, places), dense).flatten()
        return torch.zeros_like(positions, dtype=torch.bool).index_fill(0, picked, True).view(rows, places)


@dataclass
class Picking(Reader):
    """`x[:, 0]`, `x[rows, last]`, `x.gather(1, last)` and `x[mask]`: the same call picks the numbers of the tokens."""

    picked: Picked

    def read(self, packer: "Packer") -> Tensor:
        (items, tokens), mask = packer.items(self.operand), self.picked.mask
        if mask:
            numbers = packer.selected(self.value, self.picked.arranged(tokens.numbers), packer.dense(mask))
        else:
            numbers = self.picked.picks(tokens.numbers, packer.dense)
        return ops.take(items, [numbers.flatten()]).reshape(self.value.tensor.shape)


def _without_last(layout: Layout, count: int) -> Layout:
    return Layout(*(axis._replace(dim=axis.dim + count) if axis.varies else NOWHERE for axis in layout))


def find_reader(
    value: Value, labels: Mapping[Value, Label], readers: Mapping[Value, Reader], zeros: bool
) -> Reader | None:
    """`readers` are those of the earlier values."""
    for operand in (each for each in value.operands if each in labels and each.is_computed):
        label = labels[operand]
        if value.op is returned:
            return Zeroing(value, operand, *label) if zeros and label.keys else None
        if value.op is aten.sum.dim_IntList:
            return _summing(value, operand, label.layout, readers)
        if value.family in LOSSES:
            return _loss(value, label.layout) if operand is value["self"] else None
        if reader := _picking(value, operand, label.layout) or _masking(value, operand, label):
            return reader
    return None


def _summing(value: Value, operand: Value, layout: Layout, readers: Mapping[Value, Reader]) -> Reader | None:
    masking, dims = readers.get(operand), [range(-len(operand.shape), 0)[dim] for dim in value["dim"] or ()]
    if not (isinstance(masking, Masking) and masking.gives_zeros) or dims != [layout.place.dim]:
        return None
    if not layout.place.fills(operand.shape) or layout_after(operand, masking.operand, masking.layout) != layout:
        return None
    return Summing(value, operand, layout, masking.reasons, shows_padding=masking.shows_padding)


def _loss(value: Value, layout: Layout) -> Reader | None:
    if (wiring := loss_wiring(value)) is None or not isinstance(value["ignore_index"], int):
        return None
    target, dims = value["target"], {own: dim for dim, own in wiring["self"].items()}
    labels = layout.carried(dims, target.shape)
    if target.is_computed or labels.sizes != layout.sizes or Factors(target.shape, labels).lanes:
        return None
    counted = Differs(Mask(target, labels.as_keys()), value["ignore_index"])
    return Loss(value, value["self"], layout, frozenset([counted]), labels)


def _picking(value: Value, operand: Value, layout: Layout) -> Reader | None:
    if (
        value.family not in (aten.select, aten.slice, aten.index, aten.index_select, aten.gather)
        or operand is not value["self"]
    ):
        return None
    shape = operand.shape
    depth = len(shape) + 1 + max(axis.dim for axis in layout if axis.varies)
    if math.prod(shape[:depth]).expand() != math.prod(layout.sizes).expand() or depth > 2:
        return None
    if any(each.is_computed for each in value.operands[1:]) or not _picks_positions(value, depth):
        return None
    picked = Picked(value, layout, depth)
    return Picking(value, operand, layout, frozenset([picked]), picked, shows_padding=bool(picked.mask))


def _picks_positions(value: Value, depth: int) -> bool:
    """Whether it indexes the first `depth` dimensions, and takes the others whole."""
    shape = value["self"].shape
    if value.family is aten.index:
        *others, last = indices = value["indices"]
        if last and last.tensor.dtype == torch.bool:
            return not others and last.shape == shape[:depth]
        return (
            len(indices) == depth
            and bool(last)
            and all(each.tensor.dtype in (torch.int32, torch.int64) for each in indices if each)
        )
    if (dim := value["dim"] % len(shape)) >= depth:
        return False
    if value.family is aten.gather:
        index, others = value["index"], [each for each in range(len(shape)) if each != dim]
        own = Layout(NOWHERE, *(Axis(each - len(shape), index.shape[each]) for each in range(depth)))
        is_whole = all(index.shape[each] == shape[each] for each in others)
        return is_whole and not value["sparse_grad"] and not Mask(index, own).has_lanes()
    if value.family is aten.index_select:
        return len(value["index"].shape) == 1
    return len(value.operands) == 1 and (value.family is aten.select or value.shape[dim] == 1)


def _masking(value: Value, operand: Value, label: Label) -> Reader | None:
    layout, has_rows = label.layout, label.layout.row.varies
    if across_partners(value, layout.as_keys()):
        attended = Attended(bias_of(operand, layout.as_keys()), value.tensor.dtype, False)
        reader = Masking(value, operand, layout, frozenset([attended, *label.keys]), -torch.inf, shows_padding=True)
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
            # The keys are live one layer earlier anyway, and the same tokens throughout need no gather between.
            reasons = frozenset([reason, *label.keys])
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
    others: list[Any] = [value[slot] for slot in (choice_in(value) or ())[1:] if value[slot] is not operand]
    return value.family is aten.mul or [*map(number_in, others)] == [0]
