"""Gives a rewritten result the strides of the one that it replaces, since the code after it was traced with those."""

from typing import Any

import sympy
import torch
from torch import Tensor, fx

from jagfuse.ir.editor import Editor, set_fake
from jagfuse.ir.symbols import expression, fake, is_one

aten = torch.ops.aten

_LARGE = sympy.Integer(1 << 32)


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions of a tensor with no gaps or overlaps, outermost first. Those of size 1 stay in their places."""
    dims = [dim for dim in range(tensor.dim()) if not is_one(tensor.shape[dim])]
    order = iter(sorted(dims, key=lambda dim: -_typical(tensor.stride(dim), tensor)))
    return [next(order) if dim in dims else dim for dim in range(tensor.dim())]


def _typical(stride: Any, tensor: Tensor) -> int:
    """Such strides are products of ever more sizes, so any sizes above 1 put them in order, and no guard is needed."""
    sizes = [expression(size) for size in tensor.shape if isinstance(size, torch.SymInt)]
    formula = expression(stride).xreplace(dict.fromkeys((size for size in sizes if size.free_symbols), _LARGE))
    return int(formula.xreplace(dict.fromkeys(formula.free_symbols, _LARGE)))


def is_row_major(tensor: Tensor) -> bool:
    return memory_order(tensor) == list(range(tensor.dim()))


def replace_keeping_layout(old: fx.Node, new: fx.Node) -> None:
    """Makes the users of `old` use `new`, which is row-major and comes before it."""
    edit, value = Editor(old), fake(old)
    with value.fake_mode:
        set_fake(new, value if is_row_major(value) else value.clone(memory_format=torch.contiguous_format))
        if not is_row_major(value):
            order = memory_order(value)
            new = edit.call(aten.permute.default, new, order, value=fake(new).permute(order))
            new = edit.call(aten.clone.default, new, memory_format=torch.contiguous_format, value=value.permute(order))
            new = edit.call(aten.permute.default, new, [*map(order.index, range(value.dim()))], value=value)
            # Eager's result is no view, which matters to a caller that changes it in place.
            new = edit.call(aten.clone.default, new, value=value)
    old.replace_all_uses_with(new)
