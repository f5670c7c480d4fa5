"""Finds the nodes that do not depend on each other, and reorders a graph so that they are neighbours.

A node depends on its inputs, on the last write to memory that it reads, and, if it writes, on earlier reads.
Random ops keep their order, as do collectives. Nothing moves ahead of a check, or past a change of mode.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from torch import fx

from jagfuse.ir.diagnostics import Declined, Journal, Location
from jagfuse.ir.effects import is_collective, is_random, name_of, storages, why_not_divisible, written
from jagfuse.ir.modes import KNOWN_SWITCHES, is_check, is_switch

Found = TypeVar("Found")
Groups = list[list[fx.Node]]


def candidates(
    graph: fx.Graph, recognize: Callable[[fx.Node], Found | None], name: str, journal: Journal
) -> list[Found]:
    """What `recognize` finds at the places where lowering can cut the graph. The rest is reported."""
    found, obstacle = [], why_not_divisible(graph.nodes)
    for node in graph.nodes:
        if is_switch(node) and node.target not in KNOWN_SWITCHES:
            obstacle = obstacle or f"it follows {name_of(node)}, whose effect must stay within one graph"
        try:
            if (candidate := recognize(node)) is not None:
                if obstacle:
                    raise Declined(obstacle)
                found.append(candidate)
        except Declined as declined:
            journal.left(name, Location.of(node), declined.reason, declined.hint)
    return found


def dependencies(graph: fx.Graph, unordered: Mapping[fx.Node, object]) -> dict[fx.Node, list[fx.Node]]:
    """The collectives in `unordered` may pass each other, but no other collective."""
    needs: dict[fx.Node, list[fx.Node]] = {}
    memory = {node: storages(node) for node in graph.nodes}
    writer: dict[int, fx.Node] = {}
    readers: defaultdict[int, list[fx.Node]] = defaultdict(list)
    fence: list[fx.Node] = []  # Everything later needs these.
    region: list[fx.Node] = []
    last_random: list[fx.Node] = []
    last_collective: list[fx.Node] = []
    passing: list[fx.Node] = []
    for node in graph.nodes:
        own = needs[node] = [*node.all_input_nodes, *fence]
        for storage in set().union(*(memory[source] for source in node.all_input_nodes)):
            own += [writer[storage]] if storage in writer else []
            readers[storage].append(node)
        for storage in set().union(*(memory[target] for target in written(node))):
            own += [reader for reader in readers.pop(storage, []) if reader is not node]
            writer[storage] = node
        if is_random(node):
            own += last_random
            last_random = [node]
        if is_collective(node):
            own += last_collective
            if node in unordered:
                passing.append(node)
            else:
                own += passing
                last_collective, passing = [node], []
        if is_switch(node):
            own += region
            region = []
        if is_switch(node) or is_check(node):
            fence = [node]
        region.append(node)
    return needs


def gather(graph: fx.Graph, keys: Mapping[fx.Node, Hashable], choose: Callable[[Groups], Groups]) -> Groups:
    """Groups the independent nodes that have equal keys, and makes the members of each chosen group adjacent.

    Only what a group needs moves ahead of it, so the rest of the graph stays in one piece.
    """
    needs = dependencies(graph, keys)
    depth: dict[fx.Node, int] = {}
    found: defaultdict[tuple[int, Hashable], list[fx.Node]] = defaultdict(list)
    for node, own in needs.items():
        depth[node] = max((depth[other] + (other in keys or is_switch(other)) for other in own), default=0)
        if node in keys:
            found[depth[node], keys[node]].append(node)
    groups = choose([group for _, group in sorted(found.items(), key=lambda item: item[0][0])])
    if not groups:
        return []

    position = {node: k for k, node in enumerate(needs)}
    order = dict.fromkeys(graph.find_nodes(op="placeholder"))
    for group in groups:
        ancestors = _closure((other for node in group for other in needs[node]), needs, order)
        order |= dict.fromkeys([*sorted(ancestors, key=position.__getitem__), *group])
    *body, output = order | dict.fromkeys(needs)
    for node in body:
        output.prepend(node)
    return groups


def _closure(
    nodes: Iterable[fx.Node], needs: Mapping[fx.Node, list[fx.Node]], placed: Mapping[fx.Node, None]
) -> set[fx.Node]:
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found and node not in placed:
            found.add(node)
            pending += needs[node]
    return found
