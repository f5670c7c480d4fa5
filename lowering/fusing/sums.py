"""Lets the gradients of several reads of one tensor, such as `x[i, t]` and `x[i, t + 1]`, add to one buffer.

    before:  put(zeros, here, a, True) + put(zeros, there, b, True)
    after:   put(put(zeros, here, a, True), there, b, True)

Where each row adds only to its own part, one kernel then makes both scatters, and nothing is copied between them.
"""

from typing import Any

import torch
from torch import fx

from jagfuse.ir.editor import Editor
from jagfuse.ir.jagged import ops
from jagfuse.ir.symbols import fake, same, same_sizes
from jagfuse.lowering.fusing import inline

aten = torch.ops.aten

_KEEP_ROWS = (*inline.CONTIGUOUS_VIEWS, aten.expand.default, ops.rows.default)


def chain_scatters(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        operands: Any = node.all_input_nodes
        if len(operands) == 2 and not node.kwargs and all(map(_adds_to_own_rows, operands)):
            first, second = operands
            is_alike = fake(first).dtype == fake(second).dtype and same_sizes(fake(first).shape, fake(second).shape)
            if is_alike and len(first.users) == len(second.users) == 1 and constant_of(second.args[0]) == 0:
                node.replace_all_uses_with(Editor(node).call(ops.put.default, first, *second.args[1:]))
                graph.erase_node(node)


def shares_its_buffer(put: fx.Node) -> bool:
    """Whether the scatter that `put` adds to is best made by the same kernel."""
    base = put.all_input_nodes[0]
    return len(base.users) == 1 and _adds_to_own_rows(put) and _adds_to_own_rows(base)


def constant_of(tensor: Any) -> Any:
    """The number that `tensor` is full of, or None."""
    while tensor.target in inline.VIEWS and tensor.all_input_nodes[:1] == [tensor.args[0]]:
        tensor = tensor.args[0]
    return tensor.args[1] if tensor.target is aten.full.default and not isinstance(tensor.args[1], fx.Node) else None


def _adds_to_own_rows(node: Any) -> bool:
    if node.target is not ops.put.default or not node.args[3]:
        return False
    rows = node.args[1][0]
    while rows.target is ops.broadcast.default or (rows.target in _KEEP_ROWS and _has_as_many_rows(rows, rows.args[0])):
        rows = rows.args[0]
    counts = rows.target is torch.ops.prims.iota.default and (rows.kwargs["start"], rows.kwargs["step"]) == (0, 1)
    return counts and _has_as_many_rows(rows, node)


def _has_as_many_rows(one: fx.Node, other: fx.Node) -> bool:
    return fake(one).dim() > 0 and fake(other).dim() > 0 and same(fake(one).shape[0], fake(other).shape[0])
