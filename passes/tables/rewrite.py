"""Replaces adjacent lookups by one grouped call."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from jagfuse.ir.calls import match
from jagfuse.ir.exchange import lookup_shards
from jagfuse.ir.symbols import fake
from jagfuse.ir.tables import Plan, Result, Table, lookup_tables
from jagfuse.passes.shared.forms import STACK, reads_only_shape
from jagfuse.passes.tables.blocks import Block, axis_of, bag_count, operands_of
from jagfuse.passes.tables.editing import emit, emit_items, erase, same_sizes, sizes_from, stand_in
from jagfuse.passes.tables.pooling import factors_like_ids
from jagfuse.passes.tables.recognize import Lookup


def replace_group(first: fx.Node, blocks: Sequence[Block]) -> None:
    """`first` is the earliest of the lookups, which are neighbours in the graph."""
    graph, members = first.graph, [member for block in blocks for member in block.members]
    lookups = [member.lookup for member in members]
    with graph.inserting_before(first):
        plan, operands = _plan(blocks).plain(), _operands(lookups)
        values = tuple(_fake_result(block) for block in blocks)
        if (sharding := lookups[0].sharding) is None:
            call = emit(first, lookup_tables, plan, operands, value=values)
        else:
            call = emit(first, lookup_shards, plan, sharding, operands, value=values)

        sizes = sizes_from(itertools.takewhile(lambda node: node is not call, graph.nodes), first)
        joins: defaultdict[fx.Node, dict[fx.Node, Block]] = defaultdict(dict)
        for block, result in zip(blocks, emit_items(call), strict=True):
            if not same_sizes(fake(result).shape, shape := _shape(block)):
                result = emit(first, torch.reshape, result, sizes(shape))
            if block.join is None:
                block.members[0].lookup.node.replace_all_uses_with(result)
            else:
                joins[block.join][result] = block
        for member in members:
            for node in member.path:
                _answer_for(node, member.path, sizes)

    for join, parts in joins.items():
        _replace_operands(join, parts)
    for member in members:
        chain = [*member.lookup.replaces, *member.path]
        for node in member.lookup.replaces:
            with graph.inserting_before(node):
                _answer_for(node, chain, sizes_from([member.lookup.ids], first))
        erase(chain)


def _plan(blocks: Sequence[Block]) -> Plan:
    lookups = [member.lookup for block in blocks for member in block.members]
    tables: dict[fx.Node, Table] = {}
    for lookup in lookups:
        # Eager adds a sparse gradient to a dense one, which gives a dense one.
        sparse = lookup.table.sparse and tables.get(lookup.weight, lookup.table).sparse
        tables[lookup.weight] = lookup.table._replace(sparse=sparse)
    numbers = {weight: number for number, weight in enumerate(tables)}
    features = tuple(lookup.feature._replace(table=numbers[lookup.weight]) for lookup in lookups)
    return Plan(tuple(tables.values()), features, tuple(Result(len(block.members), block.dtype) for block in blocks))


def _operands(lookups: Sequence[Lookup]) -> list[fx.Node]:
    operands = list(dict.fromkeys(lookup.weight for lookup in lookups))
    for lookup in lookups:
        ids = lookup.ids
        if not lookup.pools and fake(ids).dim() != 1:
            ids = emit(lookup.node, torch.flatten, ids)
        operands += [node for node in (ids, lookup.offsets, factors_like_ids(lookup)) if node is not None]
    return operands


def _fake_result(block: Block) -> Tensor:
    lookups = [member.lookup for member in block.members]
    shape = bag_count(lookups[0]), sum(lookup.table.width for lookup in lookups)
    learns = any(fake(lookup.node).requires_grad for lookup in lookups)
    return stand_in(fake(lookups[0].node), shape, block.dtype, learns)


def _shape(block: Block) -> Sequence[Any]:
    """The shape that the block's users see."""
    if block.join is None:
        return fake(block.members[0].lookup.node).shape
    axis, shapes = axis_of(block.join), [fake(member.path[-1]).shape for member in block.members]
    if match(block.join, STACK):
        return [*shapes[0][:axis], len(shapes), *shapes[0][axis:]]
    return [*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :]]


def _replace_operands(join: fx.Node, blocks: dict[fx.Node, Block]) -> None:
    axis, operands = axis_of(join), operands_of(join)
    for result, block in reversed(blocks.items()):
        operands[block.start : block.start + len(block.members)] = [result]
    with join.graph.inserting_before(join):
        if match(join, STACK):
            operands = [node if node in blocks else emit(join, torch.unsqueeze, node, axis) for node in operands]
        joined = operands[0] if len(operands) == 1 else emit(join, torch.cat, operands, axis, value=fake(join))
    join.replace_all_uses_with(joined)
    join.graph.erase_node(join)


def _answer_for(node: fx.Node, chain: Sequence[fx.Node], sizes: Callable[[Sequence[Any]], list[Any]]) -> None:
    """What asks a vanishing node for its shape or type gets an empty tensor like it, which Inductor drops."""
    if asking := [user for user in node.users if user not in chain and reads_only_shape(user, node)]:
        value = fake(node)
        blank = emit(node, torch.empty, sizes(value.shape), dtype=value.dtype, device=value.device)
        for user in asking:
            user.replace_input_with(node, blank)
