"""Convolution, pooling and other operators that slide a window along a ragged dimension."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from jagfuse.ir import row_loop
from jagfuse.ir.body_ops import fresh
from jagfuse.ir.compat.trees import tree_map_only
from jagfuse.ir.reductions import accumulator
from jagfuse.ir.row_loop import is_data_dependent
from jagfuse.ir.stand_ins.operators import first_largest
from jagfuse.ir.symbols import SYMBOLIC, is_one
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.rules.fallbacks import fall_back
from jagfuse.passes.batching.rules.indexing import lookup
from jagfuse.passes.batching.rules.table import composite, rule
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.views import ONE, View

aten = torch.ops.aten

# Each item is compared with the bounds of every bin, which pays only for a few.
MAX_ADAPTIVE_BINS = 16


class _Window(NamedTuple):
    size: Any
    stride: Any
    padding: Any
    dilation: Any = 1

    def count(self, length: Any) -> Any:
        return (length + 2 * self.padding - self.dilation * (self.size - 1) - 1) // self.stride + 1

    def places(self, length: Any, device: torch.device) -> Tensor:
        """`[count, size]`. Those in the padding are negative, or not below `length`."""
        fits = (length > 0) & (length + 2 * self.padding > self.dilation * (self.size - 1))
        row_loop.assume(fits, True, "AssumptionFailed", "a row is shorter than a window")
        starts = torch.arange(torch.sym_max(self.count(length), 0), device=device) * self.stride - self.padding
        return starts[:, None] + torch.arange(self.size, device=device) * self.dilation


def _windows(rank: int, *settings: Sequence[Any]) -> list[_Window]:
    """One for each of the last `rank` dimensions. A setting may be given once for all."""
    return [_Window(*(each[dim % len(each)] for each in settings)) for dim in range(rank)]


def _is_one_line(tensor: Tensor, windows: Sequence[_Window]) -> bool:
    """Whether the windows slide along one ragged dimension alone. For pictures, the vendor's kernels are faster."""
    pairs = list(zip(windows, tensor.shape[-len(windows) :], strict=True))
    ragged = sum(is_data_dependent(length) for _, length in pairs)
    is_fixed = not any(is_data_dependent(each) for window in windows for each in window)
    return is_fixed and ragged == 1 and all(is_data_dependent(n) or is_one(window.count(n)) for window, n in pairs)


def _slid(tensor: Tensor, windows: Sequence[_Window]) -> tuple[Tensor, Tensor, Tensor]:
    """The items under the windows, `[..., *counts, size]`, with each one's flat place and whether that is inside.

    In the padding stands the nearest item.
    """
    rank, indices = len(windows), []
    flat: Any = 0
    inside: Any = True
    for dim, (window, length) in enumerate(zip(windows, tensor.shape[-len(windows) :], strict=True)):
        key = [slice(None) if at % rank == dim else None for at in range(2 * rank)]
        places = window.places(length, tensor.device)[tuple(key)]
        indices.append(places.clamp(0, length - 1))
        flat, inside = flat * length + indices[-1], (places == indices[-1]) & inside
    items = lookup(tensor, [*[None] * (tensor.dim() - rank), *indices], False)
    return items.flatten(-rank), flat.flatten(-rank), inside.flatten(-rank)


@composite(aten.convolution.default)
def _convolution(
    tensor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _: Sequence[int],
    groups: int,
) -> Any:
    windows = _windows(weight.dim() - 2, weight.shape[2:], stride, padding, dilation)
    is_depthwise = is_one(weight.shape[1]) and groups > 1
    if transposed or not (groups == 1 or is_depthwise) or not _is_one_line(tensor, windows):
        return NotImplemented
    items, _places, inside = _slid(tensor, windows)
    items = torch.where(inside, items, 0).movedim(1, -2)
    if not is_depthwise:
        return fresh(F.linear(items.flatten(-2), weight.flatten(1), bias).movedim(-1, 1))
    filters = weight.reshape(groups, weight.shape[0] // groups, -1).to(accumulator(weight.dtype))
    sums = (items.unsqueeze(-2) * filters).sum(-1).flatten(-2)
    return fresh((sums if bias is None else sums + bias).to(tensor.dtype).movedim(-1, 1))


@composite(aten.max_pool2d_with_indices.default)
def _max_pool(
    tensor: Tensor, size: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil_mode: bool = False
) -> Any:
    windows = _windows(2, size, stride or size, padding, dilation)
    # The nearest item can stand for the padding only if the window holds it anyway.
    if ceil_mode or any(each.padding and each.dilation > 1 for each in windows) or not _is_one_line(tensor, windows):
        return NotImplemented
    items, places, _ = _slid(tensor, windows)
    values, winners = first_largest(items, -1)
    return fresh(values), places.expand(items.shape).gather(-1, winners.unsqueeze(-1)).squeeze(-1)


@composite(aten.avg_pool2d.default)
def _average_pool(
    tensor: Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Any:
    windows = _windows(2, size, stride or size, padding)
    if ceil_mode or not tensor.is_floating_point() or not _is_one_line(tensor, windows):
        return NotImplemented
    items, _, inside = _slid(tensor.to(accumulator(tensor.dtype)), windows)
    count = divisor or (items.shape[-1] if counts_padding else inside.sum(-1))
    return fresh((torch.where(inside, items, 0).sum(-1) / count).to(tensor.dtype))


@composite(aten._adaptive_avg_pool2d.default)
def _adaptive_average_pool(tensor: Tensor, bins: Sequence[Any]) -> Any:
    height, length = tensor.shape[-2:]
    is_line = is_one(height) and is_one(bins[0]) and is_data_dependent(length) and tensor.is_floating_point()
    if not is_line or isinstance(bins[1], SYMBOLIC) or not 0 < bins[1] <= MAX_ADAPTIVE_BINS:
        return NotImplemented
    row_loop.assume(length > 0, True, "AssumptionFailed", "an empty row is pooled")
    edges = torch.arange(bins[1], device=tensor.device)[:, None] * length
    first, stop = edges // bins[1], (edges + length + bins[1] - 1) // bins[1]
    places, wide = torch.arange(length, device=tensor.device), tensor.to(accumulator(tensor.dtype))
    sums = torch.where((first <= places) & (places < stop), wide.unsqueeze(-2), 0).sum(-1)
    return (sums / (stop - first).squeeze(1)).to(tensor.dtype)


@rule(aten.convolution.default, aten.max_pool2d_with_indices.default, aten.avg_pool2d.default)
@rule(aten._adaptive_avg_pool2d.default, aten.adaptive_max_pool2d.default)
def _sample_by_sample(batch: Batch, step: Step, samples: View, *args: Any) -> Any:
    """Where a row is a ragged batch of samples, those of all rows make one batch."""
    frame = batch.frame_for([samples], samples.shape)
    are_alike = all(batch.is_shared(each) for each in args if isinstance(each, View))
    are_plain = not any(isinstance(size, SYMBOLIC) for each in args if isinstance(each, list) for size in each)
    has_samples = step.op is aten.convolution.default or samples.rank == 4
    if [*frame.levels] != [0] or not (are_alike and are_plain and has_samples) or is_data_dependent(frame.bottom.size):
        return fall_back(batch, step, samples, *args)
    result = step.op(batch.read(samples, frame).squeeze(1), *tree_map_only(View, lambda v: batch.whole(v), args))
    return tree_map_only(Tensor, lambda data: batch.wrap(data.unsqueeze(1), frame), result)


@rule(aten.unfold.default)
def _unfold(batch: Batch, step: Step, view: View, dim: int, size: Any, stride: Any) -> View:
    if not view.rank or isinstance(size, SYMBOLIC) or isinstance(stride, SYMBOLIC):
        return fall_back(batch, step, view, dim, size, stride)
    length = view.shape[dim := dim % view.rank]
    batch.require_that(lambda n: n >= size, [length], "RuntimeError", "a row is shorter than a window")
    count = batch.count(batch.expr(step.result.shape[dim]))
    places = batch.map(lambda at, k: at * stride + k, batch.arange(count).unsqueezed(1), batch.arange(ONE * size))
    windows = batch.copy(view.indexed({dim: places}, dim, places.shape))
    return batch.borrow(windows.rearranged([*range(dim + 1), *range(dim + 2, view.rank + 1), dim + 1]), view)
