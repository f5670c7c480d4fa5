"""Stand-ins for operators."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.compat.targets import check_that
from jagfuse.ir.reductions import accumulator
from jagfuse.ir.stand_ins.table import stands_for
from jagfuse.ir.symbols import SYMBOLIC, is_one


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value]


@stands_for(torch.roll, Tensor.roll)
def _roll(input: Tensor, shifts: Any, dims: Any = None) -> Any:
    if not (dims := [0] if dims is None and input.dim() == 1 else dims) and dims != 0:
        return NotImplemented
    for shift, dim in zip(_listed(shifts), _listed(dims), strict=True):
        places = torch.arange(size := input.shape[dim], device=input.device)
        input = input.index_select(dim, (places - shift) % torch.sym_max(size, 1))
    return input


@stands_for(torch.diff, Tensor.diff)
def _diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if not isinstance(n, int) or n < 1:
        return NotImplemented
    input = torch.cat([each for each in (prepend, input, append) if each is not None], dim)
    for _ in range(n):
        length = torch.sym_max(input.shape[dim] - 1, 0)
        later, earlier = (body_ops.narrow(input, dim, start, length) for start in (input.shape[dim] - length, 0))
        input = later ^ earlier if input.dtype == torch.bool else later - earlier
    return input


@row_loop.marker
def running(tensor: Tensor, dim: int, kind: str) -> Tensor:
    """The running "amax" or "amin", of a tensor that needs no gradient, or the "prod" of one that holds no zero."""
    return tensor.new_empty(tensor.shape)


def _running_extreme(kind: str, input: Tensor, dim: int) -> Any:
    """The last item that is as extreme as all before it wins, and so does a NaN."""
    dim %= input.dim()
    items = input.detach().to(accumulator(input.dtype) if input.is_floating_point() else torch.long)
    counting = torch.arange(input.shape[dim], device=input.device)
    before = running(items, dim, kind).index_select(dim, (counting - 1).clamp(min=0))
    wins = (items >= before if kind == "amax" else items <= before) | (items != items)
    places = running(torch.where(wins, counting[(..., *[None] * (input.dim() - 1 - dim))], 0), dim, "amax")
    return getattr(torch.return_types, f"cum{kind[1:]}")((input.gather(dim, places), places))


stands_for(torch.cummax, Tensor.cummax)(functools.partial(_running_extreme, "amax"))
stands_for(torch.cummin, Tensor.cummin)(functools.partial(_running_extreme, "amin"))


@stands_for(torch.quantile, Tensor.quantile)
def _quantile(input: Tensor, q: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    if not isinstance(q, int | float) or not 0 <= q <= 1 or input.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    items, axis = (input.reshape(-1), 0) if dim is None else (input, dim)
    row_loop.assume(items.shape[axis] > 0, True, "RuntimeError", "an empty row has no quantile")
    last, ordered = items.shape[axis] - 1, items.sort(axis).values
    rank = torch.where(items.isnan().any(axis, keepdim=True), last, items.new_full((), q) * last)
    below, above = (ordered.gather(axis, place.long()) for place in (rank, rank.ceil()))
    result = torch.lerp(below, above, rank - rank.floor())
    return result.squeeze(axis) if not keepdim else result.reshape([1] * input.dim()) if dim is None else result


@stands_for(torch.cdist)
def _cdist(x1: Tensor, x2: Tensor, p: Any = 2.0, compute_mode: str = "donot_use_mm_for_euclid_dist") -> Any:
    is_plain = x1.dtype == x2.dtype in (torch.float32, torch.float64) and min(x1.dim(), x2.dim()) > 1
    if not is_plain or isinstance(p, SYMBOLIC) or p not in (1, 2) or "mm_for_euclid_dist" not in compute_mode:
        return NotImplemented
    row_loop.assume(x1.shape[-1] == x2.shape[-1], True, "RuntimeError", "the points differ in width")
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


@stands_for(F.cosine_similarity)
def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    def unit(vectors: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(vectors, 2, dim, keepdim=True)
        return vectors / (norm + (norm.clamp_min(eps) - norm).detach())  # Eager hides the floor from autograd.

    if x1.dtype != x2.dtype or not x1.is_floating_point():
        return NotImplemented
    shape = (x1 * x2).shape
    return (unit(x1.expand(shape)) * unit(x2.expand(shape))).sum(dim)


@stands_for(torch.take_along_dim, Tensor.take_along_dim)
def _take_along_dim(input: Tensor, indices: Tensor, dim: int) -> Any:
    if dim is None or input.dim() != indices.dim() or indices.dtype != torch.long:
        return NotImplemented
    common = [other if is_one(own) else own for own, other in zip(input.shape, indices.shape, strict=True)]
    common[dim] = -1
    return input.expand(common).gather(dim, indices.expand(common))


@stands_for(torch.chunk, Tensor.chunk)
def _chunk(input: Tensor, chunks: int, dim: int = 0) -> Any:
    if not isinstance(chunks, int) or chunks < 1:
        return NotImplemented
    size = (input.shape[dim] + chunks - 1) // chunks
    row_loop.require(
        (last := input.shape[dim] - (chunks - 1) * size) > 0, "a row gives fewer chunks than are asked for"
    )
    lengths = [*[size] * (chunks - 1), last]
    return tuple(body_ops.narrow(input, dim, place * size, length) for place, length in enumerate(lengths))


@stands_for(F.one_hot)
def _one_hot(tensor: Tensor, num_classes: int = -1) -> Any:
    if num_classes != -1 or tensor.dtype != torch.long:
        return NotImplemented
    row_loop.require(tensor >= 0, "a class is negative")
    check_that((classes := body_ops.item(tensor.amax()) + 1) >= 0)
    return (tensor.unsqueeze(-1) == torch.arange(classes, device=tensor.device)).long()


@stands_for(torch.cov, Tensor.cov)
def _cov(input: Tensor, *, correction: int = 1) -> Any:
    if input.dim() != 2 or not isinstance(input.shape[0], int) or not input.is_floating_point():
        return NotImplemented
    row_loop.require(input.shape[1] > correction, "a row has too few observations for a covariance")
    centred = input - input.mean(1, keepdim=True)
    return (centred @ centred.T / (input.shape[1] - correction)).squeeze()


@stands_for(Tensor.copy_)
def _copy(input: Tensor, src: Tensor) -> Any:
    """Torch 2.11 wants to know whether the sizes are equal."""
    return input.copy_(src.expand(input.shape))


@stands_for(Tensor.fill_diagonal_)
def _fill_diagonal(input: Tensor, fill_value: Any) -> Any:
    if input.dim() != 2:
        return NotImplemented
    rows, columns = (torch.arange(size, device=input.device) for size in input.shape)
    return input.masked_fill_(rows[:, None] == columns, fill_value)


@stands_for(F.max_pool1d, torch.max_pool1d)
def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if return_indices or ceil_mode or not input.is_floating_point():
        return NotImplemented
    stride = kernel_size if stride is None or not _listed(stride) else stride
    window = [[1, *_listed(kernel_size)], [1, *_listed(stride)], [0, *_listed(padding)], [1, *_listed(dilation)]]
    return torch.ops.aten.max_pool2d_with_indices(input.unsqueeze(-2), *window)[0].squeeze(-2)


@stands_for(F.adaptive_max_pool1d)
def _adaptive_max_pool1d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    if return_indices or _listed(output_size) != [1] or input.dim() not in (2, 3):
        return NotImplemented
    return first_largest(input, -1)[0].unsqueeze(-1)


def first_largest(tensor: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """`tensor.max(dim)` as pooling takes it. That prefers the last NaN, and so is left to eager."""
    values, places = tensor.max(dim)
    row_loop.assume((values == values).all(), True, "AssumptionFailed", "max pooling meets a NaN")
    return values, places
