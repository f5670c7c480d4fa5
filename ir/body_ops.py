"""Stand-ins for what torch cannot trace with a data-dependent integer. A loop body calls these instead."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef

from jagfuse.ir import row_loop
from jagfuse.ir.compat.targets import check_that
from jagfuse.ir.compat.tensors import version_of
from jagfuse.ir.reductions import accumulator
from jagfuse.ir.symbols import expression, is_one

aten = torch.ops.aten


def item(tensor: Tensor) -> Any:
    """`tensor.item()`. Reading one place twice gives one symbol, so that sizes made from it are known to match."""
    place = (StorageWeakRef(tensor.untyped_storage()), expression(tensor.storage_offset()))
    version = None if tensor.is_inference() else version_of(tensor)
    return row_loop.unify(tensor.item(), (*place, version, tensor.dtype) if version is not None else object())


def is_integer_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 0 and not value.is_floating_point() and value.itemsize > 1


def _integer(value: Any) -> Any:
    return item(value) if isinstance(value, Tensor) else value


def sliced(tensor: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Tensor:
    """`aten.slice`. That `x[i : i + 1]` has size 1 decides how it broadcasts and what `squeeze` does."""
    start, stop, step = map(_integer, (start, end, 1 if step is None else step))
    is_single = isinstance(start, torch.SymInt) and stop is not None and is_one(stop - start) and is_one(step)
    if is_single and row_loop.is_always_inside(start, tensor.shape[dim]):
        return aten.select.int(tensor, dim, start).unsqueeze(dim)
    result = aten.slice.Tensor(tensor, dim, start, stop, step)
    bounds = (0 if start is None else start, tensor.shape[dim] if stop is None else stop, step, tensor.shape[dim])
    row_loop.unify(length := result.shape[dim], tuple(map(expression, bounds)))
    if start is None and isinstance(stop, int) and stop > 0 and row_loop.is_data_dependent(length):
        check_that(length <= stop)  # torch 2.11 does not know that.
    return result


def _dims_used(key: Any) -> int:
    if isinstance(key, Tensor) and key.dtype in (torch.bool, torch.uint8):
        return key.dim()
    return key is not None and key is not Ellipsis


def _basic_part(tensor: Tensor, key: Any) -> tuple[Tensor, list[Tensor | None]]:
    """The view that integers and slices give, and the index tensors that are left for it."""
    keys = key if isinstance(key, tuple) else (key,)
    skipped = tensor.dim() - sum(map(_dims_used, keys))
    if skipped < 0:
        raise IndexError(f"too many indices for tensor of dimension {tensor.dim()}")
    view, dim = aten.alias.default(tensor), 0
    indices: list[Tensor | None] = []
    for each in keys:
        if isinstance(each, bool) or (isinstance(each, Tensor) and not _dims_used(each)):
            raise NotImplementedError("a boolean scalar as an index")
        if isinstance(each, int | torch.SymInt) or is_integer_scalar(each):
            view = aten.select.int(view, dim, _integer(each))
        elif isinstance(each, Tensor | Sequence):
            index = each if isinstance(each, Tensor) else tensor_of(each, None if each else torch.long, view.device)
            indices.append(index.bool() if index.dtype == torch.uint8 else index)
            dim += _dims_used(indices[-1])
        else:
            if each is None:
                view = view.unsqueeze(dim)
            elif isinstance(each, slice) and any(bound is not None for bound in (each.start, each.stop, each.step)):
                view = sliced(view, dim, each.start, each.stop, each.step)
            indices += [None] * (skipped if each is Ellipsis else 1)
            dim += skipped if each is Ellipsis else 1
    while indices and indices[-1] is None:
        indices.pop()
    return view, indices


def subscript(tensor: Tensor, key: Any) -> Tensor:
    """`tensor[key]`."""
    view, indices = _basic_part(tensor, key)
    return aten.index.Tensor(view, indices) if indices else view


def assign(tensor: Tensor, key: Any, value: Any) -> None:
    """`tensor[key] = value`."""
    view, indices = _basic_part(tensor, key)
    source = value if isinstance(value, Tensor) else tensor_of(value, view.dtype, view.device)
    if indices:
        aten.index_put_.default(view, indices, source)
        return
    while source.dim() > view.dim() and is_one(source.shape[0]):
        source = source.squeeze(0)
    try:
        view.copy_(source)
    except GuardOnDataDependentSymNode:  # torch 2.11 wants to know whether the sizes are equal.
        view.copy_(source.expand(view.shape))


def tensor_of(data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    """`torch.tensor(data)`, for numbers and 0-d tensors in nested lists."""
    if isinstance(data, Tensor):
        return data.detach().to(device=device, dtype=dtype, copy=True)
    if isinstance(data, Sequence):
        parts = [tensor_of(each, dtype, device) for each in data]
        return torch.stack(parts) if parts else torch.empty(0, dtype=dtype, device=device)
    kind = row_loop.kind_of(data)
    default = torch.get_default_dtype() if kind is float else row_loop.SCALAR_DTYPES[kind]
    return aten.scalar_tensor.default(data, dtype=dtype or default, device=device or torch.get_default_device())


def narrow(input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    start, length = _integer(start), _integer(length)
    return narrowed(input, dim % input.dim(), start, length)


@row_loop.marker
def narrowed(tensor: Tensor, dim: int, start: int, length: int) -> Tensor:
    return row_loop.piece(tensor, dim, tensor, start, length)


@row_loop.marker
def unflattened(items: Tensor, shape: Sequence[Any]) -> Tensor:
    """`items.view(shape)`, for sizes that are known to fit."""
    for size in shape:
        check_that(size >= 0)
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return items.as_strided(shape, strides, items.storage_offset())


@row_loop.marker
def flattened(tensor: Tensor, scope: torch.SymInt) -> Tensor:
    """`tensor.flatten()`, as if within the closed `scope`."""
    return tensor.new_empty([tensor.numel()]).requires_grad_(tensor.requires_grad).clone()


def fresh(tensor: Tensor) -> Tensor:
    """For a result that is put together from views: contiguous, as eager's is, and sure to be a view of nothing."""
    return tensor.contiguous().clone()


def expand(tensor: Tensor, *sizes: Any, size: Sequence[Any] = ()) -> Tensor:
    """`tensor.expand(*sizes)`. Torch does not see that a slice such as `x[:1]` can only be stretched from size 1."""
    shape = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes or size
    for dim, (own, wanted) in enumerate(zip(reversed(tensor.shape), reversed(shape), strict=False), 1):
        is_kept = expression(wanted) in (-1, expression(own))
        if is_at_most_one(own) and not is_kept:
            tensor = narrow(tensor, -dim, 0, 1)
    return tensor.expand(shape)


def stretched(tensor: Tensor, other: Tensor) -> Tensor:
    """`tensor`, as it broadcasts beside `other`. Torch would take a slice such as `x[:1]` to be as long as that."""
    for dim, (own, wanted) in enumerate(zip(reversed(tensor.shape), reversed(other.shape), strict=False), 1):
        if is_at_most_one(own) and not (is_at_most_one(wanted) or is_one(wanted)):
            row_loop.require((own > 0) | (wanted == 0), "an empty slice is broadcast")
            tensor = tensor.index_select(-dim, torch.zeros(wanted, dtype=torch.long, device=tensor.device))
    return tensor


def is_at_most_one(size: Any) -> bool:
    """Whether it is 0 in some rows, and 1 in the others."""
    return row_loop.is_data_dependent(size) and statically_known_true(size <= 1)


def logsumexp(input: Tensor, dim: int | list[int], keepdim: bool = False) -> Tensor:
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    shift = largest(wide.detach(), dim).nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
    result = (wide - shift).exp().sum(dim, keepdim=True).log() + shift
    return (result if keepdim else result.squeeze(dim)).to(input.dtype if input.is_floating_point() else wide.dtype)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`."""
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    dtype = query.dtype
    if key.dtype == dtype:  # In half precision a score could overflow. Two dtypes are left for the product to refuse.
        query, key = query.to(accumulator(dtype)), key.to(accumulator(dtype))
    scores = (query @ key.transpose(-2, -1)) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
        attn_mask = columns <= rows[:, None]
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    weights, totals = softmax_parts(scores, -1)
    # It is less work to divide the result than the weights, but in half precision their sum could overflow.
    divides_last = weights.dtype == scores.dtype == dtype
    weights = (weights if divides_last else weights / totals).to(dtype)
    mixed = (torch.dropout(weights, dropout_p, True) if dropout_p else weights) @ value
    return mixed / totals if divides_last else mixed


def softmax_parts(scores: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The numerators and the denominator of attention's softmax, which gives zeros where everything is masked."""
    wide = scores.to(accumulator(scores.dtype))
    is_masked = (shift := largest(wide.detach(), dim)) == -torch.inf
    weights = (wide - torch.where(is_masked, 0, shift)).exp()
    return weights, torch.where(is_masked, 1, weights.sum(dim, keepdim=True))


def pad_sequence(tensors: Sequence[Tensor], batch_first: bool, value: Any, side: str) -> Tensor:
    """For a few tensors of one dtype, whose lengths differ by row."""
    longest = functools.reduce(torch.sym_max, (each.shape[0] for each in tensors))
    padded = tensors[0].new_full((len(tensors), longest, *tensors[0].shape[1:]), value)
    for place, each in enumerate(tensors):
        narrow(padded[place], 0, longest - each.shape[0] if side == "left" else 0, each.shape[0]).copy_(each)
    return padded if batch_first else fresh(padded.transpose(0, 1))


@row_loop.marker
def largest(tensor: Tensor, dim: int | list[int]) -> Tensor:
    """`tensor.amax(dim, keepdim=True)`, but minus infinity for an empty row."""
    return tensor.sum(dim, keepdim=True)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "item": item,
    "getitem": subscript,
    "setitem": assign,
    "slice": sliced,
    "narrow": narrow,
    "logsumexp": logsumexp,
}


def stand_in(name: str, first_argument: Any) -> Callable[..., Any] | None:
    """What a body calls in place of the function, method or operator called `name`."""
    return _STAND_INS.get(name) if isinstance(first_argument, Tensor) else None
