"""Folds the pooling that follows an embedding into the lookup, so that no `[bags, ids, width]` tensor is made.

    rows: f32[B, L, D] = embedding(ids, table)
    pooled: f32[B, D] = (rows * mask[..., None]).sum(1)     ->     one bag for each row of ids, weighted by mask

The mask may multiply (`*`, `bmm`, `matmul`, `einsum`), which keeps a NaN in a masked row as eager does, or select
(`masked_fill`, `where`), which drops it. Dividing by the count afterwards stays an ordinary op.
"""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from jagfuse.ir.effects import storages
from jagfuse.ir.symbols import fake
from jagfuse.ir.tables import Mode, Weighting
from jagfuse.passes.nodes import calls, dim_of
from jagfuse.passes.tables.editing import CONVERSIONS, emit, only_user, same_sizes
from jagfuse.passes.tables.recognize import Lookup


class Pooling(NamedTuple):
    nodes: list[fx.Node]
    """From the first user of the embedding to the pooled result."""
    mode: Mode = "sum"
    weighting: Weighting = "none"
    factors: fx.Node | None = None
    inverted: bool = False


def absorb_pooling(lookup: Lookup, overwritten: Container[int], regions: Mapping[fx.Node, int]) -> Lookup:
    """The lookup with its pooling, or as it was.

    The lookup moves to where the pooling is, so no write to its operands and no change of mode may lie between.
    """
    aliases = [lookup.node]
    while (user := only_user(aliases[-1])) is not None and calls(user, *CONVERSIONS, "contiguous"):
        if storages(user) != storages(lookup.node):
            break
        aliases.append(user)
    rows = aliases[-1]
    if lookup.pools or fake(lookup.ids).dim() != 2 or (user := only_user(rows)) is None:
        return lookup
    pooling = _reduction(user, rows) or _product(user, rows) or _masked_reduction(user, rows)
    if pooling is None or any(fake(node).dtype != lookup.table.dtype for node in pooling.nodes):
        return lookup
    read = [lookup.weight, lookup.ids, *([pooling.factors] if pooling.factors else [])]
    if any(storage in overwritten for node in read for storage in storages(node)):
        return lookup
    if len({regions[node] for node in (*aliases, *pooling.nodes)}) > 1:
        return lookup
    feature = lookup.feature._replace(mode=pooling.mode, weighting=pooling.weighting)
    return dataclasses.replace(
        lookup,
        node=pooling.nodes[-1],
        feature=feature,
        factors=pooling.factors,
        pools=True,
        replaces=[*aliases, *pooling.nodes[:-1]],
        inverted=pooling.inverted,
    )


def factors_like_ids(lookup: Lookup) -> fx.Node | None:
    """Emits the mask of a pooled embedding as `[bags, ids]`."""
    factors = lookup.factors
    if factors is None or not lookup.feature.reads_padding:
        return factors
    if fake(factors).dim() == 3:
        axis = 1 if calls(lookup.node, "bmm", "matmul") else 2
        factors = emit(lookup.node, torch.select, factors, axis, 0)
    return emit(lookup.node, torch.logical_not, factors) if lookup.inverted else factors


def _reduction(node: fx.Node, rows: fx.Node) -> Pooling | None:
    if not calls(node, "sum", "mean") or node.args[:1] != (rows,):
        return None
    axes = dim_of(node, 1, None)
    axes = list(axes) if isinstance(axes, list | tuple) else [axes]
    return Pooling([node], "sum" if calls(node, "sum") else "mean") if axes in ([1], [-2]) else None


def _product(node: fx.Node, rows: fx.Node) -> Pooling | None:
    bags, size, _ = fake(rows).shape
    if calls(node, "bmm", "matmul") and node.args[1:] == (rows,) and _has_shape(node.args[0], bags, 1, size):
        return Pooling([node], "sum", "scale", node.args[0])  # type: ignore[arg-type]
    if calls(node, "einsum") and isinstance(equation := node.args[0], str):
        operands: Any = node.args[1] if len(node.args) == 2 else node.args[1:]
        terms, _, result = equation.replace(" ", "").partition("->")
        named = dict(zip(operands, terms.split(","), strict=False))
        axes, others = named.pop(rows, ""), list(named)
        if len(operands) == 2 and len(set(axes)) == 3 and list(named.values()) == [axes[:2]] and result == axes[::2]:
            return Pooling([node], "sum", "scale", others[0]) if _has_shape(others[0], bags, size) else None
    return None


def _masked_reduction(node: fx.Node, rows: fx.Node) -> Pooling | None:
    reduction = _reduction(user, node) if (user := only_user(node)) is not None else None
    if reduction is None or reduction.mode != "sum":
        return None
    nodes, args = [node, *reduction.nodes], node.args
    if calls(node, "mul", "multiply") and len(args) == 2 and _is_mask(mask := args[args[0] is rows], rows):
        return Pooling(nodes, "sum", "scale", mask)  # type: ignore[arg-type]
    if len(args) != 3 or isinstance(args[2], fx.Node) or args[2] != 0:
        return None
    if calls(node, "masked_fill", "where"):
        values, mask = args[:2] if calls(node, "masked_fill") or node.op == "call_method" else (args[1], args[0])
        if values is rows and _is_mask(mask, rows) and fake(mask).dtype == torch.bool:
            return Pooling(nodes, "sum", "mask", mask, calls(node, "masked_fill"))  # type: ignore[arg-type]
    return None


def _is_mask(node: Any, rows: fx.Node) -> bool:
    """One value for each id: `[B, L, 1]`, or that expanded over the width and perhaps cast."""

    def is_expanded(node: fx.Node) -> bool:
        return statically_known_true(fake(node).stride(2) == 0)

    bags, size, width = fake(rows).shape
    if _has_shape(node, bags, size, 1):
        return True
    if not _has_shape(node, bags, size, width) or fake(node).requires_grad:
        return False
    while calls(node, *CONVERSIONS, "type_as") and not is_expanded(node):
        node = node.args[0]
    return is_expanded(node)


def _has_shape(node: Any, *shape: Any) -> bool:
    value = fake(node)
    return isinstance(value, torch._subclasses.FakeTensor) and same_sizes(value.shape, shape)
