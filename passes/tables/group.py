"""Groups independent embedding lookups into one call, written straight into the concatenated result.

    a: f32[B, 16] = embedding_bag(ids_a, table_a, offsets_a, mode="sum")
    b: f32[B, 8] = embedding_bag(ids_b, table_b, offsets_b, mode="mean")
    joined: f32[B, 24] = cat([a, b], 1)
->
    (joined,) = lookup_tables(plan, [table_a, table_b, ids_a, offsets_a, ids_b, offsets_b])

Lookups join a group if they are on one device and none needs another's result, even through a write.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import fx

from jagfuse.ir.diagnostics import Declined, Journal, Location
from jagfuse.ir.exchange import sharded_bag
from jagfuse.ir.symbols import fake
from jagfuse.ir.table_effects import (
    REPLAYABLE_SWITCHES,
    is_switch,
    name_of,
    storages,
    why_not_divisible,
    written,
)
from jagfuse.passes.tables.blocks import blocks_of
from jagfuse.passes.tables.pooling import absorb_pooling
from jagfuse.passes.tables.recognize import Lookup, recognize
from jagfuse.passes.tables.rewrite import replace_group
from jagfuse.passes.tables.schedule import gather

PASS = "tables"


def group_lookups(module: fx.GraphModule, journal: Journal) -> None:
    graph = module.graph
    if not (found := _find(graph, journal)):
        return
    overwritten = {storage for node in graph.nodes for target in written(node) for storage in storages(target)}
    regions = dict(zip(graph.nodes, itertools.accumulate(map(is_switch, graph.nodes)), strict=True))
    lookups = {lookup.node: lookup for lookup in (absorb_pooling(each, overwritten, regions) for each in found)}
    keys = {node: (fake(node).device, lookup.sharding) for node, lookup in lookups.items()}

    # Last to first, since a later lookup may name an earlier one as its operand.
    for nodes in reversed(gather(graph, keys, lambda nodes: _is_worthwhile([lookups[node] for node in nodes]))):
        group = [lookups[node] for node in nodes]
        places = dict.fromkeys(Location.of((lookup.replaces or [lookup.node])[0]) for lookup in group)
        tables = len({lookup.weight for lookup in group})
        reason = f"{_count(len(group), 'lookup')} in {_count(tables, 'table')} became one kernel"
        for place in places:
            journal.rewrote(PASS, place, reason + (" between three collectives" if group[0].sharding else ""))
        replace_group(nodes[0], blocks_of(group, overwritten))


def _find(graph: fx.Graph, journal: Journal) -> list[Lookup]:
    found, obstacle = [], why_not_divisible(graph.nodes)
    for node in graph.nodes:
        if is_switch(node) and name_of(node) not in REPLAYABLE_SWITCHES:
            obstacle = obstacle or f"the lookup follows {name_of(node)}, whose effect must stay within one graph"
        try:
            if (lookup := recognize(node)) is not None:
                if obstacle:
                    raise Declined(obstacle)
                found.append(lookup)
        except Declined as declined:
            if node.target is sharded_bag:
                raise RuntimeError(f"{Location.of(node)}: a sharded table cannot be compiled: {declined}") from None
            journal.left(PASS, Location.of(node), declined.reason, declined.hint)
    return found


def _is_worthwhile(group: Sequence[Lookup]) -> bool:
    """An embedding on its own is better fused with its users, unless an optimizer may want its gradient sparse."""
    lookup = group[0]
    learns = fake(lookup.node).requires_grad and isinstance(fake(lookup.weight), torch.nn.Parameter)
    return len(group) > 1 or lookup.pools or learns or lookup.table.sparse or bool(lookup.table.bits)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)
