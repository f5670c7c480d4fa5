"""Scans, order statistics and sets within a ragged row."""

from typing import Any

import torch
from torch import Tensor

from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.compat.targets import check_that
from jagfuse.ir.jagged import ops
from jagfuse.ir.reductions import REDUCTIONS, accumulator
from jagfuse.ir.row_loop import is_data_dependent
from jagfuse.ir.stand_ins.operators import running
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.rules.fallbacks import fall_back, unless_tied
from jagfuse.passes.batching.rules.table import composite, rule
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.views import View

aten = torch.ops.aten

# Up to this many on one side, to compare every pair is faster than to sort.
MAX_COMPARED = 256
# Above this, a float64 sum of exponentials has all its digits, and its reciprocal is finite.
_LEAST_SUM = 1e-280

_DENSE_SCANS: dict[str, Any] = {
    "prod": torch.cumprod,
    "amax": lambda *args: torch.cummax(*args).values,
    "amin": lambda *args: torch.cummin(*args).values,
}


def _is_ragged(tensor: Tensor, dim: int | None = None) -> bool:
    return bool(tensor.dim()) and is_data_dependent(tensor.numel() if dim is None else tensor.shape[dim])


@rule(running)
def _running(batch: Batch, step: Step, view: View, dim: int, kind: str) -> View:
    frame = batch.frame_for([view], view.shape, last=[dim])
    data = batch.read(view, frame)
    is_ragged = dim in frame.levels
    return batch.wrap(
        ops.scan(data, frame.bottom.lengths, kind) if is_ragged else _DENSE_SCANS[kind](data, dim + 1), frame
    )


@rule(aten.cumprod, aten.logcumsumexp, aten.cummax, aten.cummin)
def _along_dense(batch: Batch, step: Step, view: View, dim: int, **options: Any) -> Any:
    if not view.rank or batch.varies(view.shape[dim]):
        return fall_back(batch, step, view, dim, **options)
    frame = batch.frame_for([view], view.shape)
    result = step.op(batch.read(view, frame), dim % view.rank + 1, **options)
    return batch.wrap(result, frame) if isinstance(result, Tensor) else [batch.wrap(each, frame) for each in result]


@composite(aten.cumprod.default)
def _cumprod(tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """The gradient of a scan is found by division, so zeros are left out of it. Only the first gets a gradient."""
    if not _is_ragged(tensor, dim):
        return NotImplemented
    tensor, dim = tensor.to(dtype or (tensor.dtype if tensor.is_floating_point() else torch.long)), dim % tensor.dim()
    if not tensor.is_floating_point():
        return running(tensor.long(), dim, "prod").to(tensor.dtype)
    is_zero = (wide := tensor.to(accumulator(tensor.dtype))) == 0
    zeros = is_zero.cumsum(dim)
    factor = torch.where(zeros == 0, 1, torch.where(is_zero, wide, 0).cumsum(dim) * (zeros == 1))
    others = running(torch.where(is_zero, 1, wide), dim, "prod")
    row_loop.require((zeros == 0) | (others.abs() < torch.inf), "a running product meets both zero and infinity")
    return (others * factor).to(tensor.dtype)


@composite(aten.logcumsumexp.default)
def _logcumsumexp(tensor: Tensor, dim: int) -> Any:
    if not _is_ragged(tensor, dim):
        return NotImplemented
    shift = body_ops.largest(wide := tensor.double(), dim).detach()
    sums = (wide - shift).exp().cumsum(dim)
    row_loop.require(sums > _LEAST_SUM, "the terms of `logcumsumexp` are not finite, or lie hundreds apart")
    return (sums.log() + shift).to(tensor.dtype)


@composite(aten.kthvalue.default)
def _kthvalue(tensor: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    if not _is_ragged(tensor, dim):
        return NotImplemented
    row_loop.require((k >= 1) & (k <= tensor.shape[dim]), "a row has no value of that rank")
    ordered, order = tensor.sort(stable=True, dim=dim)
    found = [body_ops.narrow(each, dim, k - 1, 1) for each in (ordered, order)]
    has_ties = (_is_tie(ordered, found[0]).sum(dim) > 1).any()
    found = found if keepdim else [each.squeeze(dim) for each in found]
    return unless_tied(has_ties, found, aten.kthvalue.default, tensor, k, dim, keepdim)


@composite(aten.topk.default)
def _top_by_sorting(tensor: Tensor, count: Any, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> Any:
    if not (is_sorted and (is_data_dependent(tensor.shape[dim]) or is_data_dependent(count))):
        return NotImplemented
    ordered, order = tensor.sort(stable=True, dim=dim, descending=largest)
    values, places = (body_ops.narrow(each, dim, 0, count) for each in (ordered, order))
    following = torch.arange(1, count + 1, device=tensor.device)
    has_next = (following < tensor.shape[dim])[(..., *[None] * (tensor.dim() - 1 - dim % tensor.dim()))]
    nexts = ordered.index_select(dim, following.clamp(max=tensor.shape[dim] - 1))
    has_ties = (_is_tie(values, nexts) & has_next).any()
    return unless_tied(has_ties, [values, places], aten.topk.default, tensor, count, dim, largest)


@rule(aten.topk.default)
def _top(batch: Batch, step: Step, view: View, count: Any, dim: int = -1, *flags: bool) -> Any:
    if batch.varies(view.shape[dim]) or batch.varies(batch.expr(count)):
        return fall_back(batch, step, view, count, dim, *flags)
    frame = batch.frame_for([view], view.shape)
    return [batch.wrap(each, frame) for each in batch.read(view, frame).topk(count, dim % view.rank + 1, *flags)]


def _is_tie(left: Tensor, right: Tensor) -> Tensor:
    return (left == right) | ((left != left) & (right != right))


@composite(aten.median.dim)
def _median(tensor: Tensor, dim: int, keepdim: bool = False) -> Any:
    """A line that holds NaN gives its first one."""
    if not _is_ragged(tensor, dim) or tensor.dtype == torch.bool:
        return NotImplemented
    numbers = (tensor == tensor).sum(dim, keepdim=True)
    row_loop.require(tensor.shape[dim] > 0, "an empty row has no median")
    rank = torch.where(numbers < tensor.shape[dim], numbers, (numbers - 1) // 2)
    places = tensor.detach().sort(stable=True, dim=dim).indices.gather(dim, rank)
    return [each if keepdim else each.squeeze(dim) for each in (tensor.gather(dim, places), places)]


@composite(aten.median.default)
def _median_of_all(tensor: Tensor) -> Any:
    """All items that equal it share its gradient."""
    if not _is_ragged(tensor) or tensor.dtype == torch.bool:
        return NotImplemented
    items = tensor.reshape(-1)
    median = items.detach().median(0).values
    row_loop.require(median == median, "a median is NaN")
    return torch.where(items == median, items, REDUCTIONS["amax"].identity(items.dtype)).amax()


def _runs(items: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For a vector: the value of each run of equal items, each item's run, and each run's length."""
    places = torch.arange(items.shape[0], device=items.device)
    is_first = (places == 0) | (items != items.index_select(0, (places - 1).clamp(min=0)))
    firsts, runs = is_first.nonzero().squeeze(1), is_first.cumsum(0) - 1
    return items.index_select(0, firsts), runs, torch.zeros_like(firsts).index_add_(0, runs, torch.ones_like(runs))


@composite(aten._unique2.default)
def _unique(tensor: Tensor, _: bool = True, has_inverse: bool = False, has_counts: bool = False) -> Any:
    if tensor.is_floating_point() or not tensor.dim():  # Eager's result raises in backward, and ours would not.
        return NotImplemented
    ordered, order = tensor.reshape(-1).sort()
    values, runs, counts = _runs(ordered)
    inverse = torch.zeros_like(runs).scatter_(0, order, runs).reshape(tensor.shape).clone() if has_inverse else None
    return values, runs.new_empty(0) if inverse is None else inverse, counts if has_counts else runs.new_empty(0)


@composite(aten.unique_consecutive.default)
def _unique_consecutive(tensor: Tensor, has_inverse: bool = False, has_counts: bool = False, dim: Any = None) -> Any:
    if tensor.is_floating_point() or tensor.dim() != 1:
        return NotImplemented
    values, runs, counts = _runs(tensor)
    return values, runs if has_inverse else runs.new_empty(0), counts if has_counts else runs.new_empty(0)


@composite(aten.bincount.default)
def _bincount(ids: Tensor, weights: Tensor | None = None, least: Any = 0) -> Any:
    if ids.dim() != 1 or ids.is_floating_point() or ids.dtype == torch.bool or weights is not None:
        return NotImplemented
    ids = ids.long()
    row_loop.require((least >= 0) & (ids >= 0).all(), "`bincount` is given a negative number")
    count = body_ops.item((body_ops.largest(ids, 0).clamp(min=-1) + 1).clamp(min=least).squeeze(0))
    check_that(count >= 0)
    return ids.new_zeros(count).index_add_(0, ids, torch.ones_like(ids))


@composite(aten.isin.Tensor_Tensor)
def _isin(elements: Tensor, tests: Tensor, assume_unique: bool = False, invert: bool = False) -> Any:
    is_exact = not (elements.is_floating_point() or tests.is_floating_point() or assume_unique)
    if not (is_exact and elements.dim() and tests.dim()) or torch.bool in (elements.dtype, tests.dtype):
        return NotImplemented
    tests = tests.reshape(-1)
    if any(isinstance(count, int) and count <= MAX_COMPARED for count in (elements.numel(), tests.numel())):
        return (elements.unsqueeze(-1) == tests).any(-1) != invert
    kinds = _unique(torch.cat([tests, elements.reshape(-1)]), True, True)[1]
    tested, own = kinds.split([tests.numel(), elements.numel()])
    seen = torch.zeros_like(kinds, dtype=torch.bool).index_fill_(0, tested, True)
    return seen.index_select(0, own).reshape(elements.shape) != invert


@rule(aten.bucketize.Tensor, aten.searchsorted.Tensor)
def _search(batch: Batch, step: Step, first: View, second: View, **options: Any) -> View:
    """In one vector of bounds, the items of all rows are looked for at once."""
    items, bounds = (first, second) if step.op is aten.bucketize.Tensor else (second, first)
    if not batch.is_shared(bounds) or bounds.rank != 1 or options.get("sorter") is not None:
        return fall_back(batch, step, first, second, **options)
    if items.dtype != bounds.dtype and not items.rank:  # With a batch dimension, it would count for more in promotion.
        return fall_back(batch, step, first, second, **options)

    def search(data: Tensor) -> Tensor:
        operands = data.contiguous(), batch.whole(bounds).contiguous()
        return step.op(*operands[:: 1 if items is first else -1], **options)

    return batch.map(search, items)
