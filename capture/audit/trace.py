"""A finished graph as one sequence of nodes, with the bodies of its loops and its subgraphs spliced in."""

import operator
from collections.abc import Iterator

from torch import Tensor, fx

from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.effects import has_changed, written
from jagfuse.ir.symbols import fake


class Trace:
    def __init__(self, module: fx.GraphModule) -> None:
        self.graph = module.graph
        self.loops: dict[fx.Graph, fx.Node] = {}
        """For each body, its `row_loop` call."""
        self._sources: dict[fx.Node, fx.Node] = {}
        self.nodes = list(self._spliced(module))
        self.output = self.graph.output_node()

    def source(self, node: fx.Node) -> fx.Node:
        """The node that makes the value of `node`, which may only hand it into a body or out of one."""
        while node in self._sources:
            node = self._sources[node]
        return node

    def tensor_inputs(self, node: fx.Node) -> list[fx.Node]:
        return [each for each in map(self.source, node.all_input_nodes) if isinstance(fake(each), Tensor)]

    def _spliced(self, module: fx.GraphModule) -> Iterator[fx.Node]:
        for node in module.graph.nodes:
            if node.target is row_loop.row_loop:
                body = node.meta["body"]
                self.loops[body.graph] = node
                self._sources |= zip(body.graph.find_nodes(op="placeholder"), node.args, strict=True)
                self._sources |= {user: body.graph.output_node().args[0][user.args[1]] for user in node.users}
                yield from self._spliced(body)
            elif node.op == "get_attr" and isinstance(part := operator.attrgetter(node.target)(module), fx.GraphModule):
                yield from self._spliced(part)
            elif node.op != "output" and node not in self._sources:
                yield node


def is_write(node: fx.Node) -> bool:
    if getattr(node.target, "__module__", None) in (row_loop.__name__, body_ops.__name__):
        return node.target is body_ops.assign
    return node.op.startswith("call_") and any(map(has_changed, written(node)))


def ancestors(node: fx.Node, after: fx.Node) -> set[fx.Node]:
    """`node` and all that it is computed from, as far back as `after`."""
    found, pending = set(), [node]
    while pending:
        if (each := pending.pop()) not in found and each.graph is after.graph and each >= after:
            found.add(each)
            pending += each.all_input_nodes
    return found
