"""Decides which lookups are written side by side, because a `cat` or `stack` would put them there."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from jagfuse.ir.calls import call_of, match
from jagfuse.ir.effects import storages
from jagfuse.ir.modes import mode_of
from jagfuse.ir.symbols import fake
from jagfuse.passes.shared.forms import JOINS, STACK, copied, reshaped
from jagfuse.passes.shared.layouts import is_row_major
from jagfuse.passes.shared.nodes import only_user
from jagfuse.passes.tables.recognize import Lookup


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
    return list(call_of(join)["tensors"])


def axis_of(join: fx.Node) -> int:
    return call_of(join)["dim"] % fake(join).dim()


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
    if source not in (reshaped(node), copied(node)) or not _keeps_gradient(node, source):
        return False
    if free_unbacked_symbols(after) - free_unbacked_symbols(before):
        return False
    if after.device != before.device or after.requires_grad != before.requires_grad or not after.is_floating_point():
        return False
    return torch.promote_types(before.dtype, after.dtype) == after.dtype


def _keeps_gradient(node: fx.Node, source: fx.Node) -> bool:
    """Whether `node` may be done in the mode of `source`. A view made under `no_grad` still requires a gradient."""
    own, other = mode_of(node), mode_of(source)
    return own.inference == other.inference and (own.grad == other.grad or not fake(source).requires_grad)


def _lands_side_by_side(lookup: Lookup, operand: fx.Node, join: fx.Node) -> bool:
    """Whether the join leaves each of the lookup's rows whole, in a row of its own."""
    if not (call := match(join, JOINS)) or not isinstance(call["dim"], int):
        return False
    value, result = fake(operand), fake(join)
    if operands_of(join).count(operand) != 1 or type(result) is not type(value) or not result.is_floating_point():
        return False
    if not _keeps_gradient(join, operand) or not is_row_major(result):
        return False
    if value.dim() + bool(match(join, STACK)) != result.dim():
        return False
    return statically_known_true(math.prod(value.shape[axis_of(join) :]) == lookup.table.width)
