"""Decides which sizes of an export's arguments may vary."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ShapesCollection

from jagfuse.ir.compat.trees import tree_leaves
from jagfuse.ir.jagged import is_ours, ops
from jagfuse.ir.symbols import expression, fake

Dims = dict[int, set[int]]
"""Some dimensions of each tensor, by the tensor's place among the leaves of the arguments."""


def tensors_in(args: Sequence[Any]) -> Iterator[tuple[int, Tensor]]:
    return ((place, leaf) for place, leaf in enumerate(tree_leaves(args)) if isinstance(leaf, Tensor))


def all_dims(args: Sequence[Any]) -> Dims:
    """But for the later ones of size 1, which are there to be broadcast."""
    return {
        place: {dim for dim, size in enumerate(tensor.shape) if size != 1 or not dim} for place, tensor in tensors_in(args)
    }


def dims_named_by(dynamic_shapes: Any, args: tuple[Any, ...], as_module: Callable[[Any], nn.Module]) -> Dims:
    """torch has many ways to spell them, so it is asked: this exports a function that does nothing."""
    program = torch.export.export(as_module(lambda *_: None), args, dynamic_shapes=dynamic_shapes)
    values = dict(enumerate(map(fake, program.graph.find_nodes(op="placeholder")[-len(tree_leaves(args)) :])))
    return {
        place: {dim for dim, size in enumerate(values[place].shape) if expression(size).free_symbols}
        for place, _ in tensors_in(args)
    }


def without_widths(args: Sequence[Any], is_width: Callable[[Tensor], bool] = lambda tensor: True) -> Dims:
    """All dimensions but the last of those floating matrices, or tensors of higher rank, that `is_width` picks."""
    dims = all_dims(args)
    for place, tensor in tensors_in(args):
        if tensor.dim() > 1 and tensor.is_floating_point() and is_width(tensor):
            dims[place].discard(tensor.dim() - 1)
    return dims


def widths_in(module: fx.GraphModule, sizes: Mapping[int, Sequence[Any]]) -> Callable[[Tensor], bool]:
    """Whether a tensor's last size is free, and yet a dense dimension of jagged items. Kernels are built for those."""
    calls = [node for node in module.graph.nodes if is_ours(node.target) and node.target not in _OF_WHOLE_ROWS]
    values = (value for node in calls for value in tree_leaves(fake(node)) if isinstance(value, Tensor))
    lanes = {symbol for value in values for size in value.shape[1:] for symbol in expression(size).free_symbols}
    return lambda tensor: id(tensor) in sizes and expression(sizes[id(tensor)][-1]) in lanes


_OF_WHOLE_ROWS: Collection[Any] = (ops.rows.default, ops.put.default)


def as_dynamic_shapes(dims: Dims, args: Sequence[Any]) -> ShapesCollection:
    shapes = ShapesCollection()
    for place, tensor in tensors_in(args):
        shapes[tensor] = dict.fromkeys(dims[place], Dim.AUTO)
    return shapes
