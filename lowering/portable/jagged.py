"""The jagged operators, with no branch on data. They keep to ATen operators that ONNX has too, where they can."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.compat.targets import assert_on_device, check_that
from jagfuse.ir.groups import grouped
from jagfuse.ir.jagged import INDEX_OUT_OF_RANGE, LENGTHS_OUT_OF_RANGE
from jagfuse.ir.reductions import REDUCTIONS, accumulator, column

# A running sum takes a step for each bit of the longest row's length.
SCAN_STEPS = 24


def require(condition: Tensor, error: str, message: str) -> None:
    """On the host, since an assert on a GPU would end the process's use of it."""
    assert_on_device(condition.all().cpu(), message)


def starts(lengths: Tensor) -> Tensor:
    return lengths.cumsum(0) - lengths


def check_lengths(lengths: Tensor, total: int) -> None:
    require(((lengths >= 0) & (lengths <= total)).all() & (lengths.sum() == total), "", LENGTHS_OUT_OF_RANGE)


def _row_of_item(lengths: Tensor, total: int) -> Tensor:
    """An item's row is the number of rows that have ended before it."""
    check_lengths(lengths, total)
    endings = lengths.new_zeros(total + 1).scatter_add(0, lengths.cumsum(0), torch.ones_like(lengths))
    return endings.narrow(0, 0, total).cumsum(0)


def _total(lengths: Tensor) -> Any:
    require(lengths >= 0, "", LENGTHS_OUT_OF_RANGE)
    return _size(lengths.sum())


def _size(count: Tensor) -> Any:
    check_that((size := count.item()) >= 0)
    return size


def positions(lengths: Tensor, total: int) -> Tensor:
    return torch.arange(total, device=lengths.device) - broadcast(starts(lengths), lengths, total)


def broadcast(tensor: Tensor, lengths: Tensor, total: int) -> Tensor:
    return tensor.index_select(0, _row_of_item(lengths, total))


def _reduce(items: Tensor, lengths: Tensor, kind: str) -> Tensor:
    reduction, wide = REDUCTIONS[kind], items.to(accumulator(items.dtype))
    result = wide.new_full((lengths.shape[0], *items.shape[1:]), reduction.identity(items.dtype))
    index = column(_row_of_item(lengths, items.shape[0]), items).expand_as(items)
    return result.scatter_reduce(0, index, wide, reduction.scatter).to(items.dtype)


def _scan(items: Tensor, lengths: Tensor, kind: str = "sum") -> Tensor:
    """Doubling steps, each over the items that lie far enough into their rows. Soon there are none."""
    require(lengths <= 2**SCAN_STEPS, "", f"a running {kind} meets a row of more than {2**SCAN_STEPS} items")
    place, combine = positions(lengths, items.shape[0]), getattr(torch, REDUCTIONS[kind].combine)
    sums, later = items.to(accumulator(items.dtype), copy=True), torch.arange(items.shape[0], device=items.device)
    for step in (2**bit for bit in range(SCAN_STEPS)):
        later = later[place[later] >= step]
        sums[later] = combine(sums[later], sums[later - step])
    return sums.to(items.dtype)


def _transposed(
    pairs: Tensor, lengths: Tensor, heights: Tensor, widths: Tensor, own_lengths: Tensor, total: int
) -> Tensor:
    row, own_column = _row_of_item(widths, lengths.shape[0]), _row_of_item(lengths, total)
    tops = starts(heights * widths)[row] + positions(widths, lengths.shape[0])
    return _take(pairs, [tops[own_column] + positions(lengths, total) * widths[row][own_column]])


def _check_indices(tensor: Tensor, indices: Sequence[Tensor]) -> None:
    for index, size in zip(indices, tensor.shape, strict=False):
        require((index >= 0) & (index < size), "", INDEX_OUT_OF_RANGE)


def _take(tensor: Tensor, indices: Sequence[Tensor]) -> Tensor:
    _check_indices(tensor, indices)
    return tensor[tuple(indices)].contiguous()


def _put(tensor: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool) -> Tensor:
    _check_indices(tensor, indices)
    return _copy(tensor).index_put_(tuple(indices), values, accumulate)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def row_products(items: Tensor, lengths: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """One product for each weight, if their number is fixed."""
    if isinstance(lengths.shape[0], torch.SymInt):
        return (items.unsqueeze(2) * broadcast(torch.cat(list(weights)), lengths, items.shape[0])).sum(1)
    check_lengths(lengths, items.shape[0])
    pieces = items.split([*map(_size, lengths)])
    products = torch.cat([piece @ weight for piece, weight in zip(pieces, itertools.chain(*weights), strict=True)])
    return products.view(items.shape[0], products.shape[1])


SPELLINGS: dict[str, Any] = {
    "require": require,
    "rows": _copy,
    "total": _total,
    "read_integers": lambda vector, places: [vector[place].item() for place in places],
    "starts": starts,
    "positions": positions,
    "broadcast": broadcast,
    "reduce": _reduce,
    "scan": _scan,
    "transposed": _transposed,
    "take": _take,
    "put": _put,
    "group": grouped,
    "stacked": torch.stack,
    "row_products": row_products,
    "upload": Tensor.to,
    "gate": lambda tensor: (_copy(tensor), tensor.new_zeros(tensor.shape[0], dtype=torch.float32)),
    "mark": lambda tensor, token: _copy(tensor),
    "gated_product": torch.mm,
}
