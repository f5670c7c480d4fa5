"""Checks each index before Inductor's code uses it. A bad one would abort the server, or end its use of the GPU."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from jagfuse.ir.editor import Editor
from jagfuse.ir.jagged import ops
from jagfuse.ir.symbols import expression, fake

aten, prims = torch.ops.aten, torch.ops.prims
_BY_LIST = (aten.index, aten.index_put, aten.index_put_)
_ALONG_A_DIM = (aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce)


def check_indices(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        _check_operands(node)


def _check_operands(node: Any) -> None:
    operator, args = getattr(node.target, "overloadpacket", None), list(node.args)
    if operator is aten.embedding:
        args[1] = _checked(node, 0, args[1])
    elif operator in _ALONG_A_DIM:
        args[2] = _checked(node, args[1], args[2])
    elif operator in _BY_LIST:
        args[1] = [index and _checked(node, dim, index, wraps=True) for dim, index in _with_dims(args[1])]
    node.args = tuple(args)


def _with_dims(indices: list[fx.Node | None]) -> Iterator[tuple[int, Any]]:
    dim = 0
    for index in indices:
        yield dim, index
        dim += fake(index).dim() if index and _is_mask(index) else 1


def _is_mask(index: fx.Node) -> bool:
    return fake(index).dtype in (torch.bool, torch.uint8)


def _checked(node: Any, dim: int, index: fx.Node, wraps: bool = False) -> fx.Node:
    """`index`, as read through `take` from the numbers that it may be. So its use cannot come before its check."""
    if _is_mask(index):
        return index
    edit, tensor = Editor(node), fake(node.args[0])
    edit.learn_earlier_sizes()
    size = edit.sizes.node(expression(tensor.shape[dim] if tensor.dim() else 1))
    flat = edit.call(aten.reshape.default, edit.call(prims.convert_element_type.default, index, torch.int64), [-1])
    if wraps:
        flat = edit.call(
            aten.where.self, edit.call(aten.lt.Scalar, flat, 0), edit.call(aten.add.Tensor, flat, size), flat
        )
    options = {"dtype": torch.int64, "device": fake(index).device, "requires_grad": False}
    numbers = edit.call(prims.iota.default, size, start=0, step=1, **options)
    return edit.call(aten.reshape.default, edit.call(ops.take.default, numbers, [flat]), edit.shape(fake(index).shape))
