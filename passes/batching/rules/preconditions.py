"""What an eager kernel demands of its arguments, where the decomposition that stands for it takes that on trust."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir import row_loop
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.row_loop import is_data_dependent
from jagfuse.passes.batching.rules.table import precondition

aten = torch.ops.aten


def _require(condition: Any, message: str) -> None:
    """A condition on dense sizes has been checked by the trace."""
    if is_data_dependent(condition):
        row_loop.require(condition, message)


def _require_items(*tensors: Tensor | None) -> None:
    for size in (size for tensor in tensors if tensor is not None for size in tensor.shape):
        _require(size > 0, "a row is empty where an operator needs items")


@precondition(aten._unsafe_index)
def _resampling(tensor: Tensor, indices: Sequence[Tensor | None]) -> None:
    """Resizing and padding from the edge both come down to this."""
    if tensor.dtype == torch.uint8:
        raise Declined("the loop resamples a uint8 tensor, which eager rounds in its own way", "convert it to float")
    _require_items(tensor, *indices)


@precondition(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def _reflecting(tensor: Tensor, widths: Sequence[int]) -> None:
    for place, width in enumerate(widths):
        _require(tensor.shape[-1 - place // 2] > width, "a row is too short to reflect")


@precondition(aten.glu)
def _halving(tensor: Tensor, dim: int = -1) -> None:
    _require(tensor.shape[dim] % 2 == 0, "a row of odd length is halved")


@precondition(aten.select_scatter)
def _selecting(tensor: Tensor, source: Tensor, dim: int, index: int) -> None:
    _require(tensor.shape[dim] > torch.sym_max(index, -1 - index), "an index is outside a row")


@precondition(aten.native_layer_norm)
def _normalising(tensor: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> None:
    for operand in (each for each in (tensor, weight, bias) if each is not None):
        for own, size in zip(operand.shape[-len(shape) :], shape, strict=True):
            _require(own == size, "a row does not have the shape that is normalised")


@precondition(aten._chunk_cat)
def _chunking(tensors: Sequence[Tensor], *_: Any) -> None:
    _require_items(*tensors)


@precondition(aten.addmm, aten.addmv, aten.baddbmm)
def _scaling(bias: Tensor, *_: Any, **scales: Any) -> None:
    if not bias.is_floating_point() and any(isinstance(scale, float) for scale in scales.values()):
        raise Declined("the loop scales a product of integers by a float, which eager truncates")


@precondition(aten.linspace, aten.logspace)
def _spacing(*_: Any, dtype: torch.dtype | None = None, **__: Any) -> None:
    if dtype is not None and not dtype.is_floating_point:
        raise Declined("the loop spaces integers evenly, which eager rounds in its own way", "use arange")


@precondition(aten.addbmm)
def _summing_products(bias: Tensor, *_: Any, **__: Any) -> None:
    if bias.dtype not in (torch.float32, torch.float64):
        raise Declined("the loop calls addbmm on a type that eager rounds after each product")


@precondition(aten.gather, aten.index_select, aten.index_add_, aten.index_copy_, aten.index_fill_, aten.nonzero)
@precondition(aten.scatter_, aten.scatter_add_, aten.masked_select, aten.topk)
def _indexing(tensor: Tensor, *_: Any, **__: Any) -> None:
    if not tensor.dim():
        raise Declined("the loop indexes a tensor that has no dimensions")
