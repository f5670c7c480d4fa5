"""Takes the operators of `ir/gates.py` out of a graph that has been differentiated, where their work is done."""

import torch
from torch import fx

from jagfuse.ir.gates import gate, gated_product, mark

aten = torch.ops.aten


def remove_gates(graph: fx.Graph) -> None:
    gates, marks, products = (
        graph.find_nodes(op="call_function", target=op._opoverload) for op in (gate, mark, gated_product)
    )
    for node in (*(part for each in gates for part in each.users if part.args[1] == 0), *marks):
        source = node.args[0] if node in marks else node.all_input_nodes[0].args[0]
        _replace(node, aten.clone.default, source, memory_format=torch.contiguous_format)
    for node in products:
        _replace(node, aten.mm.default, *node.args)
    if gates or marks or products:
        graph.eliminate_dead_code()


def _replace(node: fx.Node, target: torch._ops.OpOverload, *args: fx.node.Argument, **kwargs: fx.node.Argument) -> None:
    with node.graph.inserting_before(node):
        node.replace_all_uses_with(node.graph.call_function(target, args, kwargs), propagate_meta=True)
