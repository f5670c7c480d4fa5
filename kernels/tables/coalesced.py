"""Recognises the sparse gradients that a kernel wrote, without reading them from their device.

They hold each row once, in order, but autograd drops the flag that says so when it stores one in `.grad`.
"""

import weakref
from collections.abc import Iterable

from torch import Tensor, UntypedStorage

from jagfuse.ir.compat.autograd import gradient_hooks
from jagfuse.ir.compat.tensors import sparse_parts, version_of

_written: "weakref.WeakKeyDictionary[UntypedStorage, dict[int, int]]" = weakref.WeakKeyDictionary()


def remember(memory: Tensor, runs: Iterable[tuple[int, int]]) -> None:
    """Each run is the start and the length, in int64 words of `memory`, of strictly rising row numbers."""
    _written[memory.untyped_storage()] = dict(runs)


def is_coalesced(gradient: Tensor, table: Tensor) -> bool:
    """Whether `gradient`, the sparse `.grad` of `table`, is known to have strictly rising rows."""
    # A write may have been to its rows, and leaves torch's flag as it was.
    if gradient.is_inference() or version_of(gradient):
        return False
    if gradient.is_coalesced():
        return True
    if gradient_hooks(table):  # These run before the gradient is stored, so their writes raise no version.
        return False
    numbers, _ = sparse_parts(gradient)
    return _written.get(numbers.untyped_storage(), {}).get(int(numbers.storage_offset())) == numbers.numel()
