"""Takes the operators of `ir/gates.py` out of a graph that has been differentiated, where their work is done."""

import torch
from torch import fx

from jagfuse.ir.compat.operators import operator_behind
from jagfuse.ir.editor import Editor, replace
from jagfuse.ir.gates import gate, gated_product, mark
from jagfuse.ir.symbols import fake

aten = torch.ops.aten


def remove_gates(graph: fx.Graph) -> None:
    gates, marks, products = (
        graph.find_nodes(op="call_function", target=operator_behind(op)) for op in (gate, mark, gated_product)
    )
    for node in (*(part for each in gates for part in each.users if part.args[1] == 0), *marks):
        source = node.args[0] if node in marks else node.all_input_nodes[0].args[0]
        replace(
            node, Editor(node).call(aten.clone.default, source, memory_format=torch.contiguous_format, value=fake(node))
        )
    for node in products:
        replace(node, Editor(node).call(aten.mm.default, *node.args, value=fake(node)))
    if gates or marks or products:
        graph.eliminate_dead_code()
