"""Joins requests on the CPU by copying each feature's block straight from where it lies."""

import array
import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.diagnostics import Kernel
from jagfuse.kernels import cpp, watch

_KERNEL = Kernel("rebatch", "cpp", '#include "rebatch.h"\n')


@functools.cache
def _function() -> Any:
    function = cpp.load(_KERNEL.source).rebatch
    function.argtypes = (ctypes.c_void_p, *[ctypes.c_int64] * 4, ctypes.c_void_p, ctypes.c_void_p)
    return function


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
    words, item_bytes = array.array("q", table), trailing.numel() * dtype.itemsize
    watch.launched(_KERNEL)
    is_valid = _function()(
        words.buffer_info()[0],
        len(requests),
        features,
        item_bytes,
        counts.itemsize,
        values.data_ptr(),
        lengths.data_ptr(),
    )
    return (values, lengths) if is_valid else None
