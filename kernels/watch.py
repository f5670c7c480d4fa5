"""Tells `explain` which kernels run. Launches report here, so the list is whole on a cache hit too."""

import contextlib
from collections.abc import Iterator

from jagfuse.ir.diagnostics import Kernel

_watchers: dict[int, dict[Kernel, None]] = {}


def launched(kernel: Kernel) -> None:
    if _watchers:
        for seen in list(_watchers.values()):
            seen[kernel] = None


@contextlib.contextmanager
def launches() -> Iterator[dict[Kernel, None]]:
    """The kernels launched in the block, in order. Not per thread, since autograd has threads of its own."""
    seen: dict[Kernel, None] = {}
    _watchers[id(seen)] = seen
    try:
        yield seen
    finally:
        del _watchers[id(seen)]
