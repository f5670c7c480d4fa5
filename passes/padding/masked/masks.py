"""Reasons for which positions are live. Each is a formula over masks, and gives `[rows, places]` flags at run time."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jagfuse.ir.calls import part
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.reductions import accumulator
from jagfuse.passes.padding.masked.axes import PARTNER, PLACE, ROW, Factors, Layout
from jagfuse.passes.padding.masked.values import Value
from jagfuse.passes.padding.masked.wiring import SOFTMAXES, Uses, is_pointwise, rearranges, uses_of

aten = torch.ops.aten

# A score that a mask lowers by this much has a weight of exactly 0. The mildest mask in common use is -10,000.
HIDDEN_BELOW = -9000.0

Dense = Callable[[Value], Tensor]


class Mask(NamedTuple):
    """A value that is cheap to compute ahead of the model. The positions that it marks are its partners."""

    value: Value
    layout: Layout

    def origins(self) -> set["Mask"]:
        """What it is made of by broadcasting and pointwise operators."""
        seen, found, pending = set(), set(), [self]
        while pending:
            if (mask := pending.pop()) not in seen:
                seen.add(mask)
                uses = (rearranges(mask.value) or is_pointwise(mask.value)) and uses_of(*mask)
                pending += [Mask(operand, layout) for (_, operand), layout in (uses or {}).items()]
                found |= set() if uses else {mask}
        return found

    def has_lanes(self) -> bool:
        return any(Factors(value.shape, layout).lanes for value, layout in self.origins())

    def marks_padding(self, has_rows: bool) -> bool:
        """Whether it can hide other positions in each row, as a causal mask cannot."""
        origins = self.origins()
        if not any(layout.partner.varies for _, layout in origins):
            return False
        if has_rows:
            return any(layout.row.varies for _, layout in origins)
        return any(value.is_given and value.shape and not layout.place.varies for value, layout in origins)

    def read(self, dense: Dense) -> Tensor:
        """`[rows, places, partners, lanes]`, with size 1 where it does not vary."""
        factors = Factors(self.value.shape, self.layout)
        sizes = factors.whole
        data = factors.to_front(dense(self.value).detach(), sizes)
        data = data if self.has_lanes() else first_lane(data, len(sizes))
        return data.reshape(*(sizes.get(kind, 1) for kind in (ROW, PLACE, PARTNER)), -1 if self.has_lanes() else 1)


def first_lane(tensor: Tensor, axes: int) -> Tensor:
    """Of `[*axes, *lanes]`."""
    while tensor.dim() > axes:
        tensor = tensor.select(-1, 0)
    return tensor


class Term(NamedTuple):
    function: Callable[..., Tensor]
    operands: tuple["Bias", ...]


Bias = Term | Mask | float
"""What masks have added to some scores, or put in their place."""


def _choose(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(condition != 0, chosen, other)


def shown_by(mask: Mask) -> Bias:
    return Term(_choose, (mask, 0.0, -torch.inf))


def masks_in(bias: Bias) -> Iterator[Mask]:
    if isinstance(bias, Term):
        yield from (mask for operand in bias.operands for mask in masks_in(operand))
    elif isinstance(bias, Mask):
        yield bias


def choice_in(value: Value) -> tuple[str, str, str] | None:
    """The slots of a `where` or its like: the condition, what it gives where that holds, and what elsewhere."""
    if value.family is aten.masked_fill:
        return "mask", "value", "self"
    return ("condition", "self", "other") if value.family is aten.where and is_pointwise(value) else None


def number_in(argument: Any) -> float | None:
    if isinstance(argument, Value) and argument.family in (aten.full, aten.zeros, aten.new_zeros, aten.zeros_like):
        argument = argument.arguments.get("fill_value", 0)
    return float(argument) if isinstance(argument, int | float) else None


def bias_of(value: Any, layout: Layout) -> Bias:
    """What masks have done to the scores `value`. An operator that is not known hides whatever came before it."""
    if not isinstance(value, Value):
        return number_in(value) or 0.0
    if not value.is_computed:
        return Mask(value, layout)
    if (uses := uses_of(value, layout)) is None or not value.tensor.is_floating_point():
        return 0.0

    def of(slot: str) -> Bias:
        return bias_of(value[slot], uses.get((slot, value[slot]), layout))

    if rearranges(value):
        return of(value.first_slot)
    if value.family in (aten.add, aten.sub) and value["alpha"] == 1:
        return Term(torch.add if value.family is aten.add else torch.sub, (of("self"), of("other")))
    if value.op in (aten.mul.Tensor, aten.div.Tensor) and isinstance(value["other"], int | float):
        return Term(value.op, (of("self"), of("other")))
    if (slots := choice_in(value)) and not value[slots[0]].is_computed:
        return Term(_choose, tuple(map(of, slots)))
    return 0.0


def across_partners(value: Value, layout: Layout) -> Uses | None:
    """For a softmax over the partners, the use that it makes of its scores."""
    is_softmax = value.family in SOFTMAXES and layout.partner.fills(value.shape)
    return (
        {("self", value["self"]): layout}
        if is_softmax and range(-len(value.shape), 0)[value["dim"]] == layout.partner.dim
        else None
    )


class Support(NamedTuple):
    """Some weights are zero where `bias` hides a partner."""

    bias: Bias
    softmax: Value | None = None


def support_of(value: Any, layout: Layout) -> Support | None:
    if not isinstance(value, Value) or not layout.partner.varies:
        return None
    if across_partners(value, layout):
        return Support(bias_of(value["self"], layout), value)
    if not (value.is_computed or value.learns):
        return Support(shown_by(Mask(value, layout)))
    if (uses := uses_of(value, layout)) is None:
        return None

    def of(slot: str) -> Support | None:
        return support_of(value[slot], uses.get((slot, value[slot]), layout))

    found: list[Support | None] = []
    keeps_zeros = value.family is aten.nan_to_num and not value["nan"]
    if rearranges(value) or value.family in (aten.native_dropout, aten.div) or keeps_zeros:
        found = [of(value.first_slot)]
    elif value.op is part and value["parts"].family is aten.native_dropout and value["place"] == 0:
        found = [of("parts")]
    elif value.family is aten.mul:
        found = [of("self"), of("other")]
    elif slots := choice_in(value):
        condition, zeros = value[slots[0]], [number_in(value[slot]) == 0 for slot in slots[1:]]
        if any(zeros):
            mask, hidden = Mask(condition, uses[slots[0], condition]), [-torch.inf if each else 0.0 for each in zeros]
            found = [
                of(slots[2 if zeros[0] else 1]),
                None if condition.is_computed else Support(Term(_choose, (mask, *hidden))),
            ]
    # A softmax comes first, since its sum needs every partner that it does not hide itself.
    return max(filter(None, found), key=lambda support: support.softmax is not None, default=None)


@dataclass(frozen=True)
class Reason:
    order: int = field(default_factory=itertools.count().__next__, compare=False, kw_only=True)
    """Sorted by this, a set of reasons gives the same graph in every process."""

    def __lt__(self, other: "Reason") -> bool:
        return self.order < other.order

    def live(self, dense: Dense) -> Tensor:
        raise NotImplementedError

    def closed(self, live: Tensor, dense: Dense) -> Tensor:
        """`live`, which all the reasons give together, and whatever more that calls for."""
        return live


@dataclass(frozen=True)
class Differs(Reason):
    """The positions at which a mask, or a label, is not `number`."""

    mask: Mask
    number: int

    def live(self, dense: Dense) -> Tensor:
        return (self.mask.read(dense) != self.number)[:, 0, :, 0]


@dataclass(frozen=True)
class Attended(Reason):
    """The keys that get any weight."""

    bias: Bias
    dtype: torch.dtype
    has_the_queries: bool
    """Whether these positions also ask, so that those which are not live need no keys."""

    def marks_padding(self, has_rows: bool) -> bool:
        return any(mask.marks_padding(has_rows) for mask in masks_in(self.bias))

    def live(self, dense: Dense) -> Tensor:
        bias, top = self._with_its_maximum(dense)
        is_hidden = (bias - top <= HIDDEN_BELOW) | (top <= HIDDEN_BELOW)
        return (~is_hidden).any(3).any(1)

    def closed(self, live: Tensor, dense: Dense) -> Tensor:
        """If a finite mask hides every key from a query, they all get weight, and so the whole row is live."""
        top = self._with_its_maximum(dense)[1]
        is_blind = ((top <= HIDDEN_BELOW) & (top > -torch.inf)).any(3)[:, :, 0]
        return live | (is_blind & live if self.has_the_queries else is_blind).any(1, keepdim=True)

    def _with_its_maximum(self, dense: Dense) -> tuple[Tensor, Tensor]:
        masks, dtype = set(masks_in(self.bias)), accumulator(self.dtype)
        if sum(mask.has_lanes() for mask in masks) > 1:
            raise Declined("several masks of one attention differ from head to head", "add them up first")
        device = max((mask.value.tensor for mask in masks), key=Tensor.dim).device

        def evaluated(bias: Bias) -> Tensor:
            if isinstance(bias, Term):
                return bias.function(*map(evaluated, bias.operands))
            if isinstance(bias, Mask):
                return bias.read(dense).to(device, dtype)
            return torch.full((), bias, dtype=dtype, device=device)

        bias = evaluated(self.bias)
        return bias, bias.amax(2, keepdim=True)
