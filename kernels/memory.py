"""Allocates large tensors from Python. Paging can cost more than a kernel does."""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 1 << 21
# From this size on, glibc maps fresh pages for every allocation.
_ALWAYS_FRESH = 1 << 25


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.nbytes >= _ALWAYS_FRESH:
        prefer_huge_pages(tensor)
    return tensor


def prefer_huge_pages(tensor: Tensor) -> None:
    """For a new, still unwritten tensor: fewer faults, and fewer translations. Linux is free to ignore the advice."""
    start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
    size = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
    if tensor.device.type == "cpu" and size > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
