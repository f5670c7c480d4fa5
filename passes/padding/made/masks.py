"""Finds the masks that mark the items of a padded tensor: `arange(L) < lengths[:, None]`, however it is spelled."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from jagfuse.ir.calls import Forms, match
from jagfuse.ir.effects import has_changed
from jagfuse.ir.symbols import fake, is_one, same
from jagfuse.passes.shared.forms import CREATION, EXPANDS, copied, is_pointwise, reshaped
from jagfuse.passes.shared.nodes import is_scalar, is_view

aten = torch.ops.aten

_SENSES = {
    **dict.fromkeys((aten.lt.Tensor, aten.less.Tensor), ("self", "other", True)),
    **dict.fromkeys((aten.gt.Tensor, aten.greater.Tensor), ("other", "self", True)),
    **dict.fromkeys((aten.ge.Tensor, aten.greater_equal.Tensor), ("self", "other", False)),
    **dict.fromkeys((aten.le.Tensor, aten.less_equal.Tensor), ("other", "self", False)),
}
"""For each comparison: the argument that counts positions, the one with the lengths, and its truth on the items."""
_COMPARISONS: Forms = dict.fromkeys(_SENSES, "self other")
_ARANGE: Forms = {aten.arange: f"start end step {CREATION}"}
_WIDE_INTEGERS = (torch.int32, torch.int64)


class Mask(NamedTuple):
    limits: fx.Node
    row_dim: int
    item_dim: int
    on_items: bool


def masks_that_meet(graph: fx.Graph, grids: Iterable[fx.Node], rows: Any, length: Any) -> dict[fx.Node, Mask]:
    """The masks over `rows` rows of `length` places that meet something computed from `grids`."""
    reached = set(grids)
    for node in graph.nodes:
        if not is_scalar(node) and any(source in reached for source in node.all_input_nodes):
            reached.add(node)
    masks, seen = {}, set()
    pending = [source for node in reached for source in node.all_input_nodes if source not in reached]
    while pending:
        if (node := pending.pop()) in seen or not isinstance(fake(node), Tensor):
            continue
        seen.add(node)
        mask, shape = _as_mask(node), fake(node).shape
        if mask and same(shape[mask.item_dim], length) and same(shape[mask.row_dim], rows):
            masks[node] = mask
        if is_view(node) or is_pointwise(node) or copied(node):
            pending += node.all_input_nodes
    return masks


def _as_mask(node: fx.Node) -> Mask | None:
    if (call := match(node, _COMPARISONS)) is None:
        return None
    counting, limits, on_items = _SENSES[call.op]
    item_dim, row_dim = (_varying_dim(call[slot], fake(node).dim()) for slot in (counting, limits))
    if item_dim is None or row_dim is None or row_dim == item_dim or not _counts_from_zero(call[counting]):
        return None
    # A comparison in half precision rounds the positions.
    is_exact = fake(call[limits]).dtype not in (torch.float16, torch.bfloat16)
    return Mask(call[limits], row_dim, item_dim, on_items) if is_exact and not has_changed(call[limits]) else None


def _varying_dim(node: fx.Node, rank: int) -> int | None:
    """The one dimension, among `rank`, along which a tensor's values differ."""
    tensor = fake(node)
    if not isinstance(tensor, Tensor):
        return None
    dims = [dim for dim in range(tensor.dim()) if not is_one(tensor.shape[dim]) and not same(tensor.stride(dim), 0)]
    return dims[0] + rank - tensor.dim() if len(dims) == 1 else None


def _counts_from_zero(node: fx.Node) -> bool:
    """Whether it is an `arange`, which no narrow type has wrapped or rounded on the way."""
    while fake(node).dtype in _WIDE_INTEGERS and not has_changed(node):
        if call := match(node, _ARANGE):
            return (call.arguments.get("start", 0), call.arguments.get("step", 1)) == (0, 1)
        if not (source := call["self"] if (call := match(node, EXPANDS)) else reshaped(node) or copied(node)):
            break
        node = source
    return False


def original(node: fx.Node) -> fx.Node:
    """The int64 tensor that `node` is a reshaped copy of."""
    while True:
        call = match(node, {torch.ops.jagfuse.rows: "tensor"})
        source = call["tensor"] if call else reshaped(node) or copied(node)
        if source is None or has_changed(source) or {fake(node).dtype, fake(source).dtype} != {torch.int64}:
            return node
        node = source
