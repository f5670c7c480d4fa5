"""Decides which lookups are written side by side, because a `cat` or `stack` would put them there."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from jagfuse.ir.effects import storages
from jagfuse.ir.symbols import fake
from jagfuse.passes.nodes import JOINS, argument, calls, dim_of
from jagfuse.passes.tables.editing import CONVERSIONS, only_user
from jagfuse.passes.tables.recognize import Lookup

_RESHAPES = ("unsqueeze", "squeeze", "view", "reshape", "flatten", "unflatten", "contiguous", "getitem")


@dataclass
class Member:
    lookup: Lookup
    path: list[fx.Node]
    """The lookup's node, then the reshapes and casts that lead to the join."""


@dataclass
class Block:
    """One result of the kernel. With a `join`, it takes the place of that node's operands from `start` on."""

    members: list[Member]
    dtype: torch.dtype
    join: fx.Node | None = None
    start: int = 0


def blocks_of(lookups: Sequence[Lookup], overwritten: Container[int]) -> list[Block]:
    joined: defaultdict[fx.Node, dict[fx.Node, Member]] = defaultdict(dict)
    alone = []
    for lookup in lookups:
        path = _path(lookup)
        join = only_user(path[-1])
        untouched = not any(storage in overwritten for node in path for storage in storages(node))
        # Ranks must list sharded lookups in one order, and whether one can be joined may depend on the batch.
        if join is not None and untouched and lookup.sharding is None and _lands_side_by_side(lookup, path[-1], join):
            joined[join][path[-1]] = Member(lookup, path)
        else:
            alone.append(Block([Member(lookup, path[:1])], lookup.table.dtype))
    blocks: list[Block] = []
    for join, members in joined.items():
        block = None
        for position, operand in enumerate(operands_of(join)):
            if operand not in members:
                block = None
                continue
            if block is None:
                blocks.append(block := Block([], fake(join).dtype, join, position))
            block.members.append(members[operand])
    return blocks + alone


def operands_of(join: fx.Node) -> list[Any]:
    return list(argument(join, 0, "tensors"))


def axis_of(join: fx.Node) -> int:
    return dim_of(join, 1) % fake(join).dim()


def bag_count(lookup: Lookup) -> Any:
    return fake(lookup.node).shape[0] if lookup.pools else fake(lookup.ids).numel()


def _path(lookup: Lookup) -> list[fx.Node]:
    path = [lookup.node]
    while (user := only_user(path[-1])) is not None and _keeps_values(user, path[-1]):
        path.append(user)
    return path


def _keeps_values(node: fx.Node, source: fx.Node) -> bool:
    """A reshape, or a cast that loses nothing."""
    before, after = fake(source), fake(node)
    if not calls(node, *_RESHAPES, *CONVERSIONS) or node.args[:1] != (source,) or not isinstance(after, torch.Tensor):
        return False
    if free_unbacked_symbols(after) - free_unbacked_symbols(before):
        return False
    if after.device != before.device or after.requires_grad != before.requires_grad or not after.is_floating_point():
        return False
    if calls(node, *CONVERSIONS):
        return torch.promote_types(before.dtype, after.dtype) == after.dtype
    if calls(node, "getitem"):
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        return all(part is None or part is Ellipsis or part == slice(None) for part in index)
    return after.dtype == before.dtype


def _lands_side_by_side(lookup: Lookup, operand: fx.Node, join: fx.Node) -> bool:
    """Whether the join leaves each of the lookup's rows whole, in a row of its own."""
    if not calls(join, *JOINS) or not isinstance(dim_of(join, 1), int):
        return False
    value, result = fake(operand), fake(join)
    if operands_of(join).count(operand) != 1 or type(result) is not type(value) or not result.is_floating_point():
        return False
    if value.requires_grad and not result.requires_grad:
        return False
    if value.dim() + calls(join, "stack") != result.dim():
        return False
    return statically_known_true(math.prod(value.shape[axis_of(join) :]) == lookup.table.width)
