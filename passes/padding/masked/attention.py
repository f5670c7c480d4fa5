"""Finds attention whose mask hides padding, and writes it as a loop over rows for the batching pass.

It is `scaled_dot_product_attention`, or two products with any pointwise work between them that leaves the weights of
hidden keys zero. Masks are computed again for each pair, so that nothing of size `[L, L]` is stored.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.calls import part
from jagfuse.ir.compat.inductor import inductor_config
from jagfuse.ir.modes import mode_of
from jagfuse.ir.reductions import accumulator
from jagfuse.ir.symbols import same
from jagfuse.passes.padding.masked.axes import NOWHERE, PLACE, ROW, Axis, Factors, Layout, quotient, rows_at
from jagfuse.passes.padding.masked.masks import Attended, Mask, Support, across_partners, bias_of, shown_by, support_of
from jagfuse.passes.padding.masked.values import Value
from jagfuse.passes.padding.masked.wiring import Uses, is_cheap, uses_of, weights_in

aten = torch.ops.aten

Use = tuple[Value, Layout]
Rerun = Callable[[Value, Layout, Mapping[int, Any], dict[str, Any]], Any]
"""Calls the operator of a value on these arguments, in which the axes of its layout have these sizes."""


@dataclass
class Attention:
    result: Value
    layout: Layout
    partner: Axis
    keys: Attended
    steps: dict[Use, Uses] = field(default_factory=dict)
    """The result, and the work on pairs that leads to it."""
    leaves: dict[Use, None] = field(default_factory=dict)
    """What that work reads."""
    scores: set[Value] = field(default_factory=set)
    """The steps that come of the queries and keys. Nothing else may use them."""

    def form(self) -> str:
        """The same for two whose loops differ only in their operands."""
        names = {use: f"%{number}" for number, use in enumerate([*self.leaves, *self.steps])}
        calls = [
            (value.op, mode_of(value.node), value.given(lambda slot, operand: names[operand, uses[slot, operand]]))  # noqa: B023
            for (value, _), uses in self.steps.items()
        ]
        return repr((calls, [(value.shape, value.tensor.dtype, layout) for value, layout in names]))

    def for_each_row(
        self, operands: Mapping[Use, Tensor], sides: Mapping[int, tuple[Tensor, Tensor]], rerun: Rerun
    ) -> Tensor:
        """A loop body that gives `[queries, *lanes]`. `sides` are the lengths and the places of queries and keys.

        An operand that varies along one of the two is `[items, *lanes]`. Any other has its axes at the front.
        """
        row = row_loop.each(sides[PLACE][0].shape[0])
        counts = {kind: body_ops.item(body_ops.subscript(lengths, row)) for kind, (lengths, _) in sides.items()}

        def piece(items: Tensor, kind: int) -> Tensor:
            return row_loop.piece(items, 0, sides[kind][0], row, counts[kind])

        def leaf(value: Value, layout: Layout) -> Tensor:
            data, kinds = operands[value, layout], [kind for kind in sides if layout[kind].varies]
            if len(kinds) == 1:
                data = piece(data, kinds[0])
            elif layout[ROW].varies:
                data = body_ops.subscript(data, row)
            if len(kinds) == 2:
                queries, keys = (piece(sides[kind][1], kind) for kind in kinds)
                data = body_ops.subscript(data, (queries.unsqueeze(1), keys.unsqueeze(0)))
            return Factors(value.shape, layout).from_front(data, kinds)

        known = {use: leaf(*use) for use in self.leaves}
        for (value, layout), uses in self.steps.items():
            arguments = value.given(lambda slot, operand: known[operand, uses[slot, operand]])  # noqa: B023
            is_fused = value.family is aten.scaled_dot_product_attention
            known[value, layout] = _attend(value, arguments) if is_fused else rerun(value, layout, counts, arguments)
        factors = Factors(self.result.shape, self.layout)
        items = factors.to_front(known[self.result, self.layout], {PLACE: counts[PLACE]})
        row_loop.close(row)
        return row_loop.concatenate(items, row, 0, sides[PLACE][1].shape[0])


def _attend(value: Value, arguments: Mapping[str, Any]) -> Tensor:
    """As torch's fused kernels do, it keeps the scores of half-precision operands in float32."""
    dtype = value.tensor.dtype
    wide = {slot: arguments[slot].to(dtype).to(accumulator(dtype)) for slot in ("query", "key", "value")}
    with torch.autocast(value.tensor.device.type, enabled=False):
        return body_ops.attention(**{**arguments, **wide}).to(dtype)


def find_attention(result: Value) -> Attention | None:
    is_fused = result.family is aten.scaled_dot_product_attention
    if not (is_fused or result.family is aten.matmul) or min(len(each.shape) for each in result.operands[:2]) < 3:
        return None
    slots = ("attn_mask", "value") if is_fused else ("self", "other")
    weights, values = (result[slot] for slot in slots)
    if weights is None or 1 in (result.shape[-2], values.shape[-2]):
        return None
    layout = Layout(_rows_of(result, values), Axis(-2, result.shape[-2]))
    dims, partner = {dim: dim for dim in range(-len(result.shape), 0)}, Axis(-1, values.shape[-2])
    pairs = layout._replace(partner=partner).carried(dims, weights.shape)
    keys = Layout(layout.row, NOWHERE, partner._replace(dim=-2))
    uses = {(slots[0], weights): pairs, (slots[1], values): keys.carried(dims, values.shape)}
    if is_fused:
        uses["query", result["query"]] = layout.carried(dims, result["query"].shape)
        uses["key", result["key"]] = keys.carried(dims, result["key"].shape)
    if (support := _fused_support(result, pairs) if is_fused else support_of(weights, pairs)) is None:
        return None
    dtype = (support.softmax or result).tensor.dtype
    attention = Attention(result, layout, partner, Attended(support.bias, dtype, layout.place.size == partner.size))
    if not attention.keys.marks_padding(layout.row.varies):
        return None
    for (_, operand), own in uses.items():
        _collect(attention, operand, own, support.softmax)
    attention.steps[result, layout] = uses
    return attention if _is_closed(attention, support.softmax) and (is_fused or weights in attention.scores) else None


def _fused_support(result: Value, pairs: Layout) -> Support | None:
    mask, is_drawn_as_eager = result["attn_mask"], inductor_config.fallback_random and not same(result["dropout_p"], 0)
    if result["is_causal"] or is_drawn_as_eager or (result["enable_gqa"] and len(result.shape) < 4):
        return None
    if mask.tensor.dtype != torch.bool:
        return Support(bias_of(mask, pairs))
    return None if mask.is_computed else Support(shown_by(Mask(mask, pairs)))


def _rows_of(result: Value, values: Value) -> Axis:
    """The first dimension. If the heads are folded into that, the rows are counted before they were split off."""
    rows, source = result.shape[0], values
    if len(result.shape) == 3:
        while source.op and source.operands and not (weights_in(source) or source.family is aten.embedding):
            source = source.operands[0]
        rows = source.shape[0] if source.shape[3:] else quotient(math.prod(source.shape[:-1]), values.shape[-2]) or rows
    inner = quotient(result.shape[0], rows)
    return rows_at(-len(result.shape), *((rows, inner) if inner else (result.shape[0],)))


def _collect(attention: Attention, value: Value, layout: Layout, softmax: Value | None) -> None:
    if (value, layout) in attention.steps:
        return
    is_dropout = aten.native_dropout in (value.family, value.op is part and value["parts"].family)
    is_product = value.family is aten.matmul
    may_move = is_cheap(value) or is_product or (is_dropout and value.is_computed)
    uses = uses_of(value, layout) if may_move and layout.place.varies and layout.partner.varies else None
    uses = across_partners(value, layout) if value is softmax else uses
    if uses is None or len({operand for _, operand in uses}) < len(value.operands):
        attention.leaves[value, layout] = None
        return
    for (_, operand), own in uses.items():
        _collect(attention, operand, own, softmax)
    attention.steps[value, layout] = uses
    if is_product or is_dropout or not attention.scores.isdisjoint(value.operands):
        attention.scores.add(value)


def _is_closed(attention: Attention, softmax: Value | None) -> bool:
    """Whether the scores are seen by nothing but each other, and are all computed in the mode of the result."""
    inside, mode = {*attention.scores, attention.result}, mode_of(attention.result.node)
    once = [value for value, _ in (*attention.steps, *attention.leaves) if value in attention.scores]
    is_private = all(inside.issuperset(each.users) and mode_of(each.node) == mode for each in attention.scores)
    return is_private and len(once) == len(attention.scores) and (softmax is None or softmax in attention.scores)
