"""Records a graph between passes, and measures what a pass did to it."""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from jagfuse.ir import row_loop
from jagfuse.ir.compat.operators import OpOverload
from jagfuse.ir.diagnostics import Box, Change, Finding, Location, Stage
from jagfuse.ir.effects import name_of
from jagfuse.ir.exchange import lookup_shards
from jagfuse.ir.symbols import fake
from jagfuse.ir.tables import Plan, lookup_tables
from jagfuse.passes.shared.listing import Listing
from jagfuse.passes.shared.nodes import is_view, is_write, written_name


def stage_of(name: str, module: fx.GraphModule) -> Stage:
    listing = Listing(module)
    return Stage(name, listing.source, tuple(listing.constants), tuple(_boxes(module.graph, "", {})))


def _is_work(node: fx.Node) -> bool:
    """Whether it is a call that eager would dispatch, as opposed to arithmetic on sizes or a part of a tuple."""
    if not node.op.startswith("call_") or getattr(node.target, "__module__", None) == row_loop.__name__:
        return node.target is row_loop.piece
    if node.target is operator.getitem and not isinstance(fake(node.args[0]), Tensor):
        return False
    value = fake(node)
    value = value[0] if isinstance(value, tuple | list) and value else value
    return isinstance(value, Tensor) or is_write(node) or name_of(node) in ("item", "require")


def _computes(node: fx.Node) -> bool:
    """The views that a pass emits cost nothing once they are compiled."""
    return _is_work(node) and not (isinstance(node.target, OpOverload) and is_view(node))


def _boxes(graph: fx.Graph, prefix: str, sources: dict[fx.Node, list[str]]) -> Iterable[Box]:
    """A node that is not drawn passes its inputs on, in `sources`."""
    for node in graph.nodes:
        name = prefix + node.name
        inputs = list(dict.fromkeys(box for source in node.all_input_nodes for box in sources[source]))
        if node.target is row_loop.row_loop:
            body = node.meta["body"].graph
            sources |= zip(body.find_nodes(op="placeholder"), map(sources.__getitem__, node.args), strict=True)
            yield from _boxes(body, f"{name}.", sources)
            sources[node] = sources[body.output_node()]
        elif node.op == "placeholder" and not prefix and isinstance(fake(node), Tensor) and node.users:
            sources[node] = [name]
            yield Box(name, written_name(node), "value", ())
        elif node.op == "output" and not prefix:
            yield Box(name, "result", "value", tuple(inputs))
        elif _is_work(node) if prefix else _computes(node):
            sources[node] = [name]
            kind: Any = "row" if prefix else "jagged" if _is_ours(node) else "call"
            yield Box(name, name_of(node) or str(node.target), kind, tuple(inputs))
        else:
            sources.setdefault(node, inputs)


def _is_ours(node: fx.Node) -> bool:
    return "jagfuse" in (getattr(node.target, "__module__", None) or "")


def nodes_of(module: fx.GraphModule) -> dict[fx.Node, None]:
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    return dict.fromkeys(node for graph in graphs for node in graph.nodes)


class Census:
    """Taken before a pass, since a node that is erased forgets its arguments."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._nodes = nodes_of(module)
        self._work = [node for node in self._nodes if _is_work(node)]
        self._loops = {
            origin.where: (Location.of(node), sum(map(_is_work, node.meta["body"].graph.nodes)))
            for node in self._nodes
            for origin in node.meta.get("origins", ())
            if origin.summary  # A body that is only a check may share its line with a loop.
        }

    def is_out_of_date(self, module: fx.GraphModule) -> bool:
        return list(nodes_of(module)) != list(self._nodes)

    def measured(self, findings: list[Finding], module: fx.GraphModule) -> list[Finding]:
        """Each node that came or went counts for the nearest of `findings`."""
        if not findings:
            return []
        now = nodes_of(module)
        anchors = {each: self._loops.get(each.where, (each.where,))[0] for each in findings}
        gone = _by_nearest((node for node in self._work if node not in now), anchors.values())
        new = _by_nearest((node for node in now if node not in self._nodes and _computes(node)), anchors.values())

        def change(finding: Finding) -> Change:
            is_loop = finding.where in self._loops
            # The lookups of one group may be on several lines, and have one call between them.
            peers = {at for each, at in anchors.items() if each.reason == finding.reason}
            places = peers if finding.pass_name in ("tables", "exchanges") else {anchors[finding]}
            added = [node for place in places for node in new[place]]
            before = self._loops[finding.where][1] if is_loop else sum(len(gone[place]) for place in places)
            plans = [Plan.of(node.args[0]) for node in added if node.target in (lookup_tables, lookup_shards)]
            tables = frozenset[str]().union(*(plan.table_names for plan in plans))
            return Change(before, is_loop, len(added), frozenset(map(Location.of, added)), tables)

        return [replace(finding, change=change(finding)) for finding in findings]


def _by_nearest(nodes: Iterable[fx.Node], places: Collection[Location]) -> dict[Location, list[fx.Node]]:
    groups = defaultdict(list)
    for node in nodes:
        where = Location.of(node)
        groups[min(places, key=lambda place: (place.file != where.file, abs(place.line - where.line)))].append(node)
    return groups
