"""Groups independent embedding lookups into one call, written straight into the concatenated result.

    a: f32[B, 16] = embedding_bag(ids_a, table_a, offsets_a, mode="sum")
    b: f32[B, 8] = embedding_bag(ids_b, table_b, offsets_b, mode="mean")
    joined: f32[B, 24] = cat([a, b], 1)
->
    (joined,) = lookup_tables(plan, [table_a, table_b, ids_a, offsets_a, ids_b, offsets_b])

Lookups join a group if they are on one device and none needs another's result, even through a write.
"""

from collections.abc import Sequence

import torch
from torch import fx

from jagfuse.ir.diagnostics import Journal, Location
from jagfuse.ir.effects import storages, written
from jagfuse.ir.exchange import sharded_bag
from jagfuse.ir.symbols import fake
from jagfuse.ir.tables import IDS_ARE_CHECKED
from jagfuse.passes.shared.independence import candidates, gather
from jagfuse.passes.tables.blocks import blocks_of
from jagfuse.passes.tables.keyed import KeyedInputs
from jagfuse.passes.tables.pooling import absorb_pooling
from jagfuse.passes.tables.recognize import Lookup, recognize
from jagfuse.passes.tables.rewrite import replace_group

PASS = "tables"


def group_lookups(module: fx.GraphModule, journal: Journal) -> None:
    graph = module.graph
    found = candidates(graph, recognize, PASS, journal)
    if left := set(graph.find_nodes(op="call_function", target=sharded_bag)) - {lookup.node for lookup in found}:
        raise RuntimeError(
            f"{Location.of(left.pop())}: a sharded table cannot be compiled here: {journal.declined[-1]}"
        )
    found = [each for each in found if IDS_ARE_CHECKED not in each.node.meta or fake(each.node).requires_grad]
    if not found:
        return
    overwritten = {storage for node in graph.nodes for target in written(node) for storage in storages(target)}
    lookups = {lookup.node: lookup for lookup in (absorb_pooling(each, overwritten) for each in found)}
    keys = {node: (fake(node).device, lookup.sharding) for node, lookup in lookups.items()}

    def worthwhile(groups: list[list[fx.Node]]) -> list[list[fx.Node]]:
        return [nodes for nodes in groups if _is_worthwhile([lookups[node] for node in nodes])]

    # Last to first, since a later lookup may name an earlier one as its operand.
    for nodes in reversed(gather(graph, keys, worthwhile)):
        group = [lookups[node] for node in nodes]
        places = dict.fromkeys(Location.of((lookup.replaces or [lookup.node])[0]) for lookup in group)
        tables = len({lookup.weight for lookup in group})
        reason = f"{_count(len(group), 'lookup')} in {_count(tables, 'table')} became one kernel"
        for place in places:
            journal.rewrote(PASS, place, reason + (" between three collectives" if group[0].sharding else ""))
        keyed = KeyedInputs(nodes[0], overwritten)
        replace_group(nodes[0], blocks_of([*map(keyed.applied_to, group)], overwritten))
        keyed.sweep()


def _is_worthwhile(group: Sequence[Lookup]) -> bool:
    """An embedding on its own is better fused with its users, unless an optimizer may want its gradient sparse."""
    lookup = group[0]
    learns = fake(lookup.node).requires_grad and isinstance(fake(lookup.weight), torch.nn.Parameter)
    return len(group) > 1 or lookup.pools or learns or lookup.table.sparse or bool(lookup.table.bits)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)
