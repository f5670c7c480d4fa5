"""Finds the floats that must be computed once, because they are compared with their own maximum or minimum.

    best = amax(x);  winners = x == best

That is how a gradient, or `argmax`, finds its item. If `x` were computed again for the comparison, a sum in it
might run in another order, and then no item would win. So both sides read one stored value. Only operators that
IEEE 754 defines to the last bit may be repeated on top of it.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, fx

from jagfuse.ir.jagged import ops
from jagfuse.ir.reductions import REDUCTIONS
from jagfuse.ir.symbols import fake
from jagfuse.lowering.fusing import inline

aten = torch.ops.aten

_COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
_EXACT = {
    *(ops.rows, ops.take, ops.broadcast, ops.transposed, aten.copy, torch.ops.prims.convert_element_type),
    *(aten.add, aten.sub, aten.mul, aten.div, aten.neg, aten.abs, aten.sqrt),
    *(aten.where, aten.maximum, aten.minimum, aten.relu, aten.clamp, aten.clamp_min, aten.clamp_max),
}


def compared_with_their_extreme(graph: fx.Graph, is_inlined: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """`is_inlined` tells the nodes that row kernels may compute where they are used."""

    def reach(roots: Iterable[fx.Node], around: fx.Node | None = None) -> set[fx.Node]:
        """The floats that `roots` are exact functions of, with all that lies between."""
        found, pending = set(), list(roots)
        while pending:
            if (node := pending.pop()) not in found and node is not around and _is_float(node):
                found.add(node)
                pending += node.all_input_nodes if is_inlined(node) and _is_exact(node) else ()
        return found

    shared: set[fx.Node] = set()
    for node in graph.nodes:
        if getattr(node.target, "overloadpacket", None) in _COMPARISONS and is_inlined(node):
            for extreme in filter(_is_extreme, reach(node.all_input_nodes)):
                shared |= reach(node.all_input_nodes, extreme) & reach(extreme.all_input_nodes)
    return {node for node in shared if node.op == "call_function" and not (is_inlined(node) and _is_exact(node))}


def _is_float(node: fx.Node) -> bool:
    return isinstance(fake(node), Tensor) and fake(node).is_floating_point()


def _is_extreme(node: fx.Node) -> bool:
    if node.target is ops.reduce.default:
        return REDUCTIONS[str(node.args[2])].picks
    return node.target in inline.DENSE_REDUCTIONS and inline.DENSE_REDUCTIONS[node.target].picks


def _is_exact(node: fx.Node) -> bool:
    return node.target in inline.VIEWS or getattr(node.target, "overloadpacket", None) in _EXACT or _is_extreme(node)
