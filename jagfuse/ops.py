"""What the passes do, as plain functions. They work eagerly, and fuse with their neighbours when compiled.

Jagged data is `values` of shape `[total, ...]`, cut into rows by integer `lengths`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from jagfuse.ir import jagged
from jagfuse.ir.compat.dispatch import is_fake
from jagfuse.ir.reductions import accumulator, column
from jagfuse.ir.transfers import moved
from jagfuse.kernels import rebatch as rebatch_kernel

__all__ = [
    "rebatch",
    "segment_broadcast",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_softmax",
    "segment_sum",
    "unbatch",
    "unpad",
]


def unpad(values: Tensor, lengths: Tensor) -> Tensor:
    """The first `lengths.sum()` rows of a padded reply, as a view. `lengths` may have any shape."""
    lengths = _checked(lengths, values.shape[0], "the reply", exact=False)
    return values[: int(lengths.sum())]


def rebatch(requests: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Joins requests, each feature-major `values` with `[F, B]` lengths, into one that is feature-major too."""
    if not torch.compiler.is_compiling() and (joined := rebatch_kernel.rebatch(requests)) is not None:
        return joined
    if not requests:
        raise ValueError("rebatch needs at least one request")
    features = _features(requests[0][1], "request 0")
    sizes = []
    for number, (values, lengths) in enumerate(requests):
        if (own := _features(lengths, f"request {number}")) != features:
            raise ValueError(f"request {number} has {own} features, but request 0 has {features}")
        sizes.append(_checked(lengths, values.shape[0], f"request {number}").sum(1))
    values = _transposed(torch.cat([values for values, _ in requests]), torch.stack(sizes))
    return values, torch.cat([lengths for _, lengths in requests], 1)


def unbatch(values: Tensor, lengths: Tensor, batch_sizes: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
    """The inverse of `rebatch`: `(values, lengths)` for each request, given the batch size of each."""
    _features(lengths, "the batch")
    if not batch_sizes or min(batch_sizes) < 0 or sum(batch_sizes) != lengths.shape[1]:
        raise ValueError(
            f"the batch sizes {batch_sizes} add up to {sum(batch_sizes)}, but the batch has {lengths.shape[1]} samples"
        )
    counts = _checked(lengths, values.shape[0], "the batch").split(list(batch_sizes), 1)
    sizes = torch.stack([count.sum(1) for count in counts], 1)
    pieces = _transposed(values, sizes).split(sizes.sum(0).tolist())
    return [(piece, part.contiguous()) for piece, part in zip(pieces, lengths.split(list(batch_sizes), 1), strict=True)]


def segment_sum(values: Tensor, lengths: Tensor) -> Tensor:
    """`[total, ...]` to `[rows, ...]`. An empty row gives zeros. Integers are summed as int64."""
    return jagged.reduce(values if values.is_floating_point() else values.long(), _rows(lengths, values), "sum")


def segment_mean(values: Tensor, lengths: Tensor) -> Tensor:
    """An empty row gives NaN, as `mean` does."""
    total = segment_sum(values.to(accumulator(values.dtype)), lengths)
    return (total / column(moved(lengths, total.device), total)).to(
        values.dtype if values.is_floating_point() else torch.get_default_dtype()
    )


def segment_max(values: Tensor, lengths: Tensor) -> Tensor:
    """An empty row gives the lowest value of the dtype. Ties share the gradient, as with `amax`."""
    return jagged.reduce(values, _rows(lengths, values), "amax")


def segment_min(values: Tensor, lengths: Tensor) -> Tensor:
    """An empty row gives the highest value of the dtype. Ties share the gradient, as with `amin`."""
    return jagged.reduce(values, _rows(lengths, values), "amin")


def segment_softmax(values: Tensor, lengths: Tensor) -> Tensor:
    """A softmax over the items of each row."""
    lengths, wide, total = _rows(lengths, values), values.to(accumulator(values.dtype)), values.shape[0]
    weights = (wide - jagged.broadcast(jagged.reduce(wide.detach(), lengths, "amax"), lengths, total)).exp()
    return (weights / jagged.broadcast(jagged.reduce(weights, lengths, "sum"), lengths, total)).to(values.dtype)


def segment_broadcast(per_row: Tensor, lengths: Tensor, total: int | None = None) -> Tensor:
    """`[rows, ...]` to `[total, ...]`. Given `total`, it need not read the lengths to find its result's size."""
    if lengths.shape != per_row.shape[:1]:
        raise ValueError(f"there are {per_row.shape[0]} rows, but lengths has the shape {tuple(lengths.shape)}")
    total = int(lengths.clamp(min=0).sum()) if total is None else total
    return jagged.broadcast(per_row, moved(_checked(lengths, total, "the result"), per_row.device), total)


def _transposed(values: Tensor, sizes: Tensor) -> Tensor:
    """`values` holds blocks of `sizes[i, j]` items, row after row. The result holds them column after column."""
    sizes, total = moved(sizes, values.device), values.shape[0]
    starts, wanted = jagged.starts(sizes.flatten()).view(sizes.shape).T.flatten(), sizes.T.flatten()
    return jagged.take(values, [jagged.broadcast(starts, wanted, total) + jagged.positions(wanted, total)])


def _features(lengths: Tensor, owner: str) -> int:
    if lengths.dim() != 2:
        raise ValueError(f"the lengths of {owner} must have the shape [features, batch], not {tuple(lengths.shape)}")
    return lengths.shape[0]


def _rows(lengths: Tensor, values: Tensor) -> Tensor:
    if lengths.dim() != 1:
        raise ValueError(f"lengths must have one dimension, not the shape {tuple(lengths.shape)}")
    return moved(_checked(lengths, values.shape[0], "values"), values.device)


def _checked(lengths: Tensor, total: int, owner: str, exact: bool = True) -> Tensor:
    """`lengths` as int64, if they are not negative and add up to `total`, or to no more if that is not `exact`."""
    if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool:
        raise TypeError(f"lengths must be integers, not {lengths.dtype}")
    lengths = lengths.long()
    capped = lengths.clamp(0, total + 1)  # so that the sum cannot overflow
    fits = (capped == lengths).all() & (capped.sum() == total if exact else capped.sum() <= total)
    if torch.compiler.is_compiling() or is_fake(fits):  # A batching rule runs on fake tensors.
        # If this fails, the function runs again eagerly, and gives the numbers.
        jagged.require(fits.reshape(1), "ValueError", f"the lengths are negative or do not fit {owner}")
    elif not fits:
        numbers = lengths.flatten().tolist()
        if min(numbers, default=0) < 0:
            raise ValueError(f"the lengths of {owner} hold {min(numbers)}, at position {numbers.index(min(numbers))}")
        raise ValueError(f"the lengths add up to {sum(numbers)}, but {owner} has {total} items")
    return lengths
