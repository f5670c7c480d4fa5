"""Decides which values are computed on their live positions alone, and why those are live.

Labels go forward from attention, and only suggest layouts to the readers. Needs go backward from the readers, and a
value is packed if every user needs it in one layout and its operator can work in that.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from jagfuse.ir.replay import tensors_in
from jagfuse.ir.symbols import memory
from jagfuse.passes.padding.masked.attention import Attention, find_attention
from jagfuse.passes.padding.masked.axes import PARTNER, PLACE, Axis, Layout, rows_at
from jagfuse.passes.padding.masked.maskings import Loss, Zeroing, loss, masking, summing
from jagfuse.passes.padding.masked.picks import VIEWS, picking
from jagfuse.passes.padding.masked.reader import Reader
from jagfuse.passes.padding.masked.tokens import Reasons, Windowed
from jagfuse.passes.padding.masked.values import Value, returned
from jagfuse.passes.padding.masked.wiring import (
    LOSSES,
    SOFTMAXES,
    Uses,
    bound_on_indices,
    is_window,
    layout_after,
    uses_of,
    weights_in,
)

aten = torch.ops.aten


class Label(NamedTuple):
    """What a tensor seems to be, going by what it was computed from."""

    layout: Layout
    keys: Reasons = frozenset()
    """Those of the last attention that it has passed through."""


class Need(NamedTuple):
    layout: Layout
    reasons: Reasons


@dataclass
class Plan:
    packed: dict[Value, Need] = field(default_factory=dict)
    uses: dict[Value, Uses] = field(default_factory=dict)
    """For the packed values that are not attention."""
    attentions: dict[Value, Attention] = field(default_factory=dict)
    scores: set[Value] = field(default_factory=set)
    """What those attentions compute on pairs."""
    readers: dict[Value, Reader] = field(default_factory=dict)
    culprits: dict[Value, Value] = field(default_factory=dict)
    """For each product that still works on padding, the value that needs all of its positions."""

    def is_dropped(self, value: Value) -> bool:
        """Whether the value is never computed whole."""
        return value in self.packed or value in self.scores

    @property
    def pays(self) -> bool:
        """To gather, and to wait for the number of tokens, is worth it only for most of the products."""
        saved, left = (sum(map(weights_in, values)) for values in (self.packed, self.culprits))
        is_masked = self.attentions or any(reader.shows_padding for reader in self.readers.values())
        return bool(is_masked and (saved or self.attentions) and saved >= left)


def side_of(layout: Layout) -> tuple[int, Layout] | None:
    """For an operand of attention that runs along the queries or the keys, but not both: which, and its own layout."""
    kinds = [kind for kind in (PLACE, PARTNER) if layout[kind].varies]
    return (kinds[0], Layout(layout.row, layout[kinds[0]])) if len(kinds) == 1 else None


def reasons_for(attention: Attention, queries: Reasons) -> dict[int, Reasons]:
    return {PLACE: queries, PARTNER: (queries if attention.keys.has_the_queries else frozenset()) | {attention.keys}}


def reasons_before(value: Value, need: Need) -> Reasons:
    """What makes the operands of a packed value live."""
    return frozenset([Windowed(value, *need)]) if is_window(value, need.layout) else need.reasons


class Liveness:
    def __init__(self, values: list[Value], zeros: bool) -> None:
        self._attentions = {value: found for value in values if (found := find_attention(value))}
        self._labels: dict[Value, Label] = {}
        self._readers: dict[Value, Reader] = {}
        self._needs: dict[Value, Need] = {}
        self._culprits: dict[Value, Value] = {}
        """For each value that is needed whole."""
        self.plan = Plan()
        self._find_readers(values, zeros)
        if self._attentions or any(reader.shows_padding for reader in self._readers.values()):
            for value in reversed(values):
                if value not in self.plan.scores and not self._pack(value):
                    self._keep_whole(value)
        self.plan.readers = {
            value: each for value, each in self.plan.readers.items() if each.operand in self.plan.packed
        }

    def _find_readers(self, values: list[Value], zeros: bool) -> None:
        # A model that attends with no mask for padding is not given any, whatever its loss would ignore.
        attends = any(value.family in (*SOFTMAXES, aten.scaled_dot_product_attention) for value in values)
        for value in values:
            if label := self._label(value):
                self._labels[value] = label
            operands = (each for each in value.operands if each in self._labels and each.is_computed)
            if reader := next(filter(None, (self._reader(value, each, zeros) for each in operands)), None):
                reader.shows_padding |= isinstance(reader, Loss) and not attends
                self._readers[value] = reader
        # A reader gives a copy, and the caller could tell two of those from views of one tensor.
        results = Counter(memory(value.fake) for value in values if value.op is returned)
        views = Counter(memory(value.fake) for value in self._readers if value.family in VIEWS)
        shared = {place for place, count in views.items() if count > 1 and results[place] > 1}
        self._readers = {value: each for value, each in self._readers.items() if memory(value.fake) not in shared}

    def _reader(self, value: Value, operand: Value, zeros: bool) -> Reader | None:
        layout, keys = self._labels[operand]
        if value.op is returned:
            return Zeroing(value, operand, layout, keys) if zeros and keys else None
        if value.op is aten.sum.dim_IntList:
            return summing(value, operand, layout, self._readers)
        if value.family in LOSSES:
            return loss(value, layout) if operand is value["self"] else None
        return picking(value, operand, layout) or masking(value, operand, layout, keys)

    def _label(self, value: Value) -> Label | None:
        if not tensors_in(value.fake):
            return None
        sources = [(operand, self._labels[operand]) for operand in value.operands if operand in self._labels]
        if attention := self._attentions.get(value):
            return Label(attention.layout, frozenset([attention.keys] if attention.keys.has_the_queries else []))
        for operand, (layout, keys) in sources:
            if len(value.shape) >= 1 and (after := layout_after(value, operand, layout)):
                return Label(after, keys if after.sizes == layout.sizes else frozenset())
        if not self._attentions and weights_in(value) and len(value.shape) == 3 and value.family is not aten.conv1d:
            return Label(Layout(rows_at(-3, value.shape[0]), Axis(-2, value.shape[1]))) if value.shape[1] != 1 else None
        return None

    def _pack(self, value: Value) -> bool:
        if (need := self._needs.get(value)) is None or value in self._culprits:
            return False
        if (attention := self._attentions.get(value)) and attention.layout == need.layout:
            self._need_operands_of(attention, need)
        elif (uses := uses_of(value, need.layout)) is not None:
            self.plan.uses[value], reasons = uses, reasons_before(value, need)
            checked, _ = bound_on_indices(value) or (None, None)  # Eager checks an index at every position.
            for (slot, operand), layout in uses.items():
                is_full = layout.row.size == need.layout.row.size and layout.place.varies and slot != checked
                self._need(operand, Need(layout, reasons) if is_full else None, value)
            for operand in value.given_whole(uses):
                self._need(operand, None, value)
        else:
            return False
        self.plan.packed[value] = need
        return True

    def _need_operands_of(self, attention: Attention, need: Need) -> None:
        self.plan.attentions[attention.result] = attention
        self.plan.scores |= attention.scores
        reasons = reasons_for(attention, need.reasons)
        for operand, layout in attention.leaves:
            side = side_of(layout) if layout.row.size == need.layout.row.size else None
            self._need(operand, side and Need(side[1], reasons[side[0]]), attention.result)
        # The masks that it computes again may have other users, and then their operands are needed for those.
        for operand, _ in attention.steps:
            if operand is not attention.result and operand not in attention.scores:
                self._need(operand, None, attention.result)

    def _keep_whole(self, value: Value) -> None:
        label, culprit = self._labels.get(value), self._culprits.get(value, value)
        is_product = weights_in(value) or value in self._attentions
        passes_on = label and (value in self._attentions or uses_of(value, label.layout) is not None)
        if label and is_product:
            self.plan.culprits[value] = culprit if passes_on else value
        if reader := self._readers.get(value):
            self.plan.readers[value] = reader
        for operand in value.operands:
            need = Need(reader.layout, reader.reasons) if reader and operand is reader.operand else None
            self._need(operand, need, culprit if passes_on else value)

    def _need(self, operand: Value, need: Need | None, culprit: Value) -> None:
        """With no `need`, all of `operand` is needed."""
        known = self._needs.get(operand, need)
        if need and known and need.layout == known.layout:
            self._needs[operand] = Need(need.layout, known.reasons | need.reasons)
        else:
            self._culprits.setdefault(operand, culprit)
