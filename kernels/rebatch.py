"""Joins requests on the CPU by copying each feature's block straight from where it lies."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jagfuse.ir.diagnostics import Kernel
from jagfuse.kernels import cpp
from jagfuse.kernels.native import NativeKernel

_KERNEL = NativeKernel(Kernel("rebatch", "cpp", '#include "rebatch.h"\n'))


def rebatch(requests: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor] | None:
    """The joined values and lengths, or None for requests that are not plain, alike and valid."""
    if not requests or requests[0][1].dim() != 2 or not requests[0][0].dim():
        return None
    first, first_lengths = requests[0]
    dtype, trailing, counts, features = first.dtype, first.shape[1:], first_lengths.dtype, first_lengths.shape[0]
    tracks_gradients, table = torch.is_grad_enabled() and first.is_floating_point(), list[int]()
    for values, lengths in requests:
        shape, grid = values.shape, lengths.shape
        is_plain = type(values) is type(lengths) is Tensor and values.is_cpu and lengths.is_cpu
        is_alike = values.dtype is dtype and lengths.dtype is counts and len(grid) == 2 and grid[0] == features
        if not (is_plain and is_alike and (shape[1:] == trailing if trailing else len(shape) == 1)):
            return None
        if not (values.is_contiguous() and lengths.is_contiguous()) or (tracks_gradients and values.requires_grad):
            return None
        table += (values.data_ptr(), shape[0], lengths.data_ptr(), grid[1])
    if counts not in (torch.int32, torch.int64) or first.is_complex() or not cpp.available():
        return None
    values, lengths = (
        first.new_empty((sum(table[1::4]), *trailing)),
        first_lengths.new_empty((features, sum(table[3::4]))),
    )
    sizes = features, trailing.numel() * dtype.itemsize, counts.itemsize
    return None if _KERNEL.fails(*sizes, values.data_ptr(), lengths.data_ptr(), *table) else (values, lengths)
