"""A finished graph as one sequence of nodes, with the bodies of its loops and its subgraphs spliced in."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.effects import has_changed, written
from jagfuse.ir.replay import tensors_in
from jagfuse.ir.symbols import fake, same

Scopes = tuple[fx.Node, ...]
"""The markers that open loops and branches within one another, outermost first."""

_LEARNS = "jagfuse_learns"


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
        return [each for each in map(self.source, node.all_input_nodes) if tensors_in(fake(each))]

    def value(self, argument: Any) -> Any:
        return fake(self.source(argument) if isinstance(argument, fx.Node) else argument)

    @functools.cached_property
    def scopes(self) -> dict[fx.Node, Scopes]:
        """The loops and branches that each node is in. A marker is in the one that it opens."""
        found, scopes = {}, Scopes()
        for node in self.nodes:
            scopes += (node,) if node.target in (row_loop.each, row_loop.when) else ()
            found[node] = scopes
            scopes = scopes[:-1] if node.target is row_loop.close else scopes
        return found

    def always_runs(self, scope: fx.Node) -> bool:
        is_loop = scope.target is row_loop.each
        return is_loop and (len(self.scopes[scope]) == 1 or statically_known_true(self.value(scope.args[0]) > 0))

    def loop_over_all(self, pick: fx.Node) -> tuple[fx.Node | None, Any]:
        """The loop in which `pick` takes every item of a list, forwards or backwards, and the index that it takes."""
        if pick.target in (row_loop.piece, body_ops.subscript):
            counted, index = pick.args[2:4] if pick.target is row_loop.piece else pick.args
            count, place = self.value(counted).shape[0], self.value(index)
            for loop in (each for each in self.scopes[pick] if each.target is row_loop.each):
                if same(place, fake(loop)) or same(place, self.value(loop.args[0]) - 1 - fake(loop)):
                    can_stop = any(user.target is row_loop.stop for user in loop.users)
                    return (loop if not can_stop and guard_or_false(self.value(loop.args[0]) == count) else None), index
        return None, None

    @staticmethod
    def is_replaced(start: fx.Node) -> bool:
        """Whether each row gives the variable of the `carried` marker `start` a value that owes nothing to the last."""
        end = next(user for user in start.users if user.target is row_loop.carry_out and user.args[1] is start).args[2]
        return not isinstance(end, fx.Node) or start not in ancestors(end, start)

    def operand(self, body: fx.Graph, outer: fx.Node) -> fx.Node:
        """What stands for `outer` in `body`, which gains it as an operand if need be."""
        loop, inputs = self.loops[body], body.find_nodes(op="placeholder")
        if outer in loop.args:
            return inputs[loop.args.index(outer)]
        loop.args += (outer,)
        with body.inserting_before(next(node for node in body.nodes if node.op != "placeholder")):
            return body.placeholder(outer.name)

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


def write_targets(node: Any) -> list[fx.Node]:
    if getattr(node.target, "__module__", None) in (row_loop.__name__, body_ops.__name__):
        return [node.args[0]] if node.target is body_ops.assign else []
    return [*filter(has_changed, written(node))] if node.op.startswith("call_") else []


def note_who_learns(graph: fx.Graph) -> None:
    """Call this as nodes are added. Later, a write may have made their fake values require a gradient."""
    for node in reversed(graph.nodes):
        if _LEARNS in node.meta:
            return
        if fake(node) is not None:
            node.meta[_LEARNS] = learns(node)


def learns(node: fx.Node) -> bool:
    """Whether the value of `node` required a gradient when it was made."""
    return node.meta[_LEARNS] if _LEARNS in node.meta else any(each.requires_grad for each in tensors_in(fake(node)))


def ancestors(node: fx.Node, after: fx.Node) -> set[fx.Node]:
    """`node` and all that it is computed from, as far back as `after`."""
    found, pending = set(), [node]
    while pending:
        if (each := pending.pop()) not in found and each.graph is after.graph and each >= after:
            found.add(each)
            pending += each.all_input_nodes
    return found
