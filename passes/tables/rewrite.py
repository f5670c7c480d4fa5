"""Replaces adjacent lookups by one grouped call."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from jagfuse.ir.calls import match
from jagfuse.ir.editor import Editor, erase_unused, replace
from jagfuse.ir.exchange import lookup_shards
from jagfuse.ir.symbols import fake, fake_result, same_sizes
from jagfuse.ir.tables import Plan, Result, Table, lookup_tables
from jagfuse.passes.shared.forms import ITEM, STACK, reads_only_shape
from jagfuse.passes.tables.blocks import Block, axis_of, bag_count, operands_of
from jagfuse.passes.tables.pooling import factors_like_ids
from jagfuse.passes.tables.recognize import Lookup


def replace_group(first: fx.Node, blocks: Sequence[Block]) -> None:
    """`first` is the earliest of the lookups, which are neighbours in the graph."""
    edit, members = Editor(first), [member for block in blocks for member in block.members]
    lookups = [member.lookup for member in members]
    plan, operands = _plan(blocks).plain(), _operands(first, lookups)
    values = tuple(_fake_result(block) for block in blocks)
    edit.learn_earlier_sizes()
    if (sharding := lookups[0].sharding) is None:
        call = edit.call(lookup_tables, plan, operands, value=values)
    else:
        call = edit.call(lookup_shards, plan, sharding, operands, value=values)

    joins: defaultdict[fx.Node, dict[fx.Node, Block]] = defaultdict(dict)
    for block, result in zip(blocks, edit.parts(call), strict=True):
        if not same_sizes(fake(result).shape, shape := _shape(block)):
            result = edit.call(torch.reshape, result, edit.shape(shape))
        if block.join is None:
            block.members[0].lookup.node.replace_all_uses_with(result)
        else:
            joins[block.join][result] = block
    for member in members:
        for node in member.path:
            _answer_for(edit, node, member.path)

    for join, parts in joins.items():
        _replace_operands(join, parts)
    for member in members:
        chain = [*member.lookup.replaces, *member.path]
        for node in member.lookup.replaces:
            (here := Editor(node)).sizes.learn(member.lookup.ids)
            _answer_for(here, node, chain)
        erase_unused([*chain, *(source for node in chain for source in node.all_input_nodes if _is_a_setting(source))])


def _is_a_setting(node: fx.Node) -> bool:
    """Dynamo passes a float such as `norm_type` as a tensor, and reads it in the graph."""
    return isinstance(fake(node), torch.SymFloat) and match(node, ITEM) is not None


def _plan(blocks: Sequence[Block]) -> Plan:
    lookups = [member.lookup for block in blocks for member in block.members]
    tables: dict[fx.Node, Table] = {}
    for lookup in lookups:
        # Eager adds a sparse gradient to a dense one, which gives a dense one.
        sparse = lookup.table.sparse and tables.get(lookup.weight, lookup.table).sparse
        tables[lookup.weight] = lookup.table._replace(sparse=sparse)
    numbers = {weight: number for number, weight in enumerate(tables)}
    features = tuple(
        lookup.feature._replace(table=numbers[lookup.weight], follows=follows)
        for lookup, follows in zip(lookups, _followers(lookups), strict=True)
    )
    return Plan(tuple(tables.values()), features, tuple(Result(len(block.members), block.dtype) for block in blocks))


def _followers(lookups: Sequence[Lookup]) -> list[bool]:
    """Which of them are keyed, and have the operands of the one before."""
    inputs = [(each.ids, each.offsets, each.factors) if each.feature.key >= 0 else None for each in lookups]
    return [own is not None and own == before for before, own in itertools.pairwise([None, *inputs])]


def _operands(first: fx.Node, lookups: Sequence[Lookup]) -> list[fx.Node]:
    operands = list(dict.fromkeys(lookup.weight for lookup in lookups))
    for lookup in (each for each, follows in zip(lookups, _followers(lookups), strict=True) if not follows):
        edit, ids = Editor(first, like=lookup.node), lookup.ids
        if not lookup.pools and fake(ids).dim() != 1:
            ids = edit.call(torch.flatten, ids)
        operands += [node for node in (ids, lookup.offsets, factors_like_ids(edit, lookup)) if node is not None]
    return operands


def _fake_result(block: Block) -> Tensor:
    lookups = [member.lookup for member in block.members]
    shape = bag_count(lookups[0]), sum(lookup.table.width for lookup in lookups)
    learns = any(fake(lookup.node).requires_grad for lookup in lookups)
    return fake_result(fake(lookups[0].node), shape, block.dtype, learns)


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
    edit = Editor(join)
    if match(join, STACK):
        operands = [node if node in blocks else edit.call(torch.unsqueeze, node, axis) for node in operands]
    replace(join, operands[0] if len(operands) == 1 else edit.call(torch.cat, operands, axis, value=fake(join)))


def _answer_for(edit: Editor, node: fx.Node, chain: Sequence[fx.Node]) -> None:
    """What asks a vanishing node for its shape or type gets an empty tensor like it, which Inductor drops."""
    if asking := [user for user in node.users if user not in chain and reads_only_shape(user, node)]:
        value = fake(node)
        blank = edit.call(torch.empty, edit.shape(value.shape), dtype=value.dtype, device=value.device)
        for user in asking:
            user.replace_input_with(node, blank)
