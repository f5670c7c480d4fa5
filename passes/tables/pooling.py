"""Folds the pooling that follows an embedding into the lookup, so that no `[bags, ids, width]` tensor is made.

    rows: f32[B, L, D] = embedding(ids, table)
    pooled: f32[B, D] = (rows * mask[..., None]).sum(1)     ->     one bag for each row of ids, weighted by mask

The mask may multiply (`*`, `bmm`, `matmul`, `einsum`), which keeps a NaN in a masked row as eager does, or select
(`masked_fill`, `where`), which drops it. Dividing by the count afterwards stays an ordinary op.
"""

import dataclasses
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from jagfuse.ir.calls import Forms, match
from jagfuse.ir.compat.trees import tree_leaves
from jagfuse.ir.editor import Editor
from jagfuse.ir.effects import storages
from jagfuse.ir.modes import mode_of
from jagfuse.ir.symbols import fake, is_one, same_sizes
from jagfuse.ir.tables import Mode, Weighting
from jagfuse.passes.shared.forms import copied
from jagfuse.passes.shared.nodes import is_plain, only_user
from jagfuse.passes.tables.recognize import Lookup

aten = torch.ops.aten

_REDUCTIONS: Forms = dict.fromkeys((aten.sum.dim_IntList, aten.mean.dim), "self dim keepdim dtype")
_MATRIX_PRODUCTS: Forms = {aten.bmm: "self mat2", aten.matmul: "self other"}
_PRODUCTS: Forms = dict.fromkeys((aten.mul.Tensor, aten.multiply.Tensor), "self other")
_SELECTIONS: Forms = {aten.masked_fill.Scalar: "self mask value", aten.where.ScalarOther: "condition self other"}


class Pooling(NamedTuple):
    nodes: list[fx.Node]
    """From the first user of the embedding to the pooled result."""
    mode: Mode = "sum"
    weighting: Weighting = "none"
    factors: fx.Node | None = None
    inverted: bool = False


def absorb_pooling(lookup: Lookup, overwritten: Container[int]) -> Lookup:
    """The lookup with its pooling, or as it was.

    The lookup moves to where the pooling is, so no write to its operands and no change of mode may lie between.
    """
    aliases = [lookup.node]
    while (user := only_user(aliases[-1])) is not None and copied(user) is aliases[-1]:
        if storages(user) != storages(lookup.node):
            break
        aliases.append(user)
    rows = aliases[-1]
    if lookup.pools or fake(lookup.ids).dim() != 2 or (user := only_user(rows)) is None:
        return lookup
    pooling = _reduction(user, rows) or _product(user, rows) or _masked_reduction(user, rows)
    if not pooling or pooling.factors is rows or any(fake(node).dtype != lookup.table.dtype for node in pooling.nodes):
        return lookup
    read = [lookup.weight, lookup.ids, *_casts_of(pooling.factors)]
    if any(storage in overwritten for node in read for storage in storages(node)):
        return lookup
    if len({mode_of(node) for node in (*aliases, *pooling.nodes)}) > 1:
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


def factors_like_ids(edit: Editor, lookup: Lookup) -> fx.Node | None:
    """Emits the mask of a pooled embedding as `[bags, ids]`."""
    factors = lookup.factors
    if factors is None or not lookup.feature.reads_padding:
        return factors
    if fake(factors).dim() == 3:
        axis = 1 if match(lookup.node, _MATRIX_PRODUCTS) else 2
        factors = edit.call(torch.select, factors, axis, 0)
    return edit.call(torch.logical_not, factors) if lookup.inverted else factors


def _reduction(node: fx.Node, rows: fx.Node) -> Pooling | None:
    call = match(node, _REDUCTIONS)
    if call is None or call["self"] is not rows or tree_leaves(call["dim"]) not in ([1], [-2]):
        return None
    return Pooling([node], "sum" if call.family is aten.sum else "mean")


def _product(node: fx.Node, rows: fx.Node) -> Pooling | None:
    bags, size, _ = fake(rows).shape
    if call := match(node, _MATRIX_PRODUCTS):
        factors, values = call.arguments.values()
        is_pooling = values is rows and _has_shape(factors, bags, 1, size)
        return Pooling([node], "sum", "scale", factors) if is_pooling else None
    if (call := match(node, {aten.einsum: "equation tensors"})) and len(call["tensors"]) == 2:
        terms, _, result = call["equation"].replace(" ", "").partition("->")
        named = dict(zip(call["tensors"], terms.split(","), strict=True))
        axes, others = named.pop(rows), list(named)
        if axes.isalpha() and len(set(axes)) == 3 and list(named.values()) == [axes[:2]] and result == axes[::2]:
            return Pooling([node], "sum", "scale", others[0]) if _has_shape(others[0], bags, size) else None
    return None


def _masked_reduction(node: fx.Node, rows: fx.Node) -> Pooling | None:
    reduction = _reduction(user, node) if (user := only_user(node)) is not None else None
    if reduction is None or reduction.mode != "sum":
        return None
    nodes = [node, *reduction.nodes]
    if call := match(node, _PRODUCTS):
        mask = call["other"] if call["self"] is rows else call["self"]
        return Pooling(nodes, "sum", "scale", mask) if _is_mask(mask, rows) else None
    if (call := match(node, _SELECTIONS)) and call["self"] is rows:
        inverted = call.family is aten.masked_fill
        mask, fill = (call["mask"], call["value"]) if inverted else (call["condition"], call["other"])
        if fill == 0 and _is_mask(mask, rows) and fake(mask).dtype == torch.bool:
            return Pooling(nodes, "sum", "mask", mask, inverted)
    return None


def _is_mask(node: Any, rows: fx.Node) -> bool:
    """One value for each id: `[B, L, 1]`, or that expanded over the width and perhaps cast."""
    bags, size, width = fake(rows).shape
    if _has_shape(node, bags, size, 1):
        return True
    return _has_shape(node, bags, size, width) and not fake(node).requires_grad and _is_expanded(_casts_of(node)[-1])


def _casts_of(mask: fx.Node | None) -> list[fx.Node]:
    """The mask, and what it was cast from, back to one that is expanded over the width."""
    chain = []
    while mask is not None:
        chain.append(mask)
        is_wide = fake(mask).dim() == 3 and not is_one(fake(mask).shape[2])
        mask = copied(mask) if is_wide and not _is_expanded(mask) else None
    return chain


def _is_expanded(node: fx.Node) -> bool:
    return statically_known_true(fake(node).stride(2) == 0)


def _has_shape(node: Any, *shape: Any) -> bool:
    return is_plain(fake(node)) and same_sizes(fake(node).shape, shape)
