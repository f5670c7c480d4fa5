"""Reuses large blocks of CPU memory, since page faults can cost more than the data does."""

import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

_WORTH_KEEPING = 1 << 20
_ALIGNMENT = 64


class Scratch:
    """Memory for sparse gradients. It keeps the last block that no tensor refers to any more, for the next step."""

    def __init__(self) -> None:
        self._free: deque[np.ndarray] = deque(maxlen=1)

    def take(self, size: int, device: torch.device) -> Tensor:
        """`size` bytes, not cleared."""
        if device.type != "cpu" or size < _WORTH_KEEPING:
            return torch.empty(size, dtype=torch.uint8, device=device)
        try:
            block = self._free.pop()
        except IndexError:
            block = np.empty(0, np.uint8)
        if not size + _ALIGNMENT <= len(block) <= 4 * size:
            block = np.empty(size + size // 8, np.uint8)  # The next batch may hold a few more ids.
        start = -block.ctypes.data % _ALIGNMENT
        loan = block[start : start + size]
        weakref.finalize(loan, self._free.append, block)
        return torch.from_numpy(loan)
