"""Launches a Triton kernel, and learns whether it failed."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.compat.targets import assert_on_device
from jagfuse.ir.diagnostics import Kernel
from jagfuse.kernels import triton_loader, watch

_of_this_thread = threading.local()


class HostWord:
    """An int32 that a kernel writes and the host reads, with no copy between them: a GPU can reach pinned memory."""

    def __init__(self, device: torch.device) -> None:
        self.tensor = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self._cell = self.tensor.numpy().data

    def exchange(self, value: int) -> int:
        before, self._cell[0] = self._cell[0], value
        return before


def launch(
    kernel: Kernel, device: torch.device, grid: tuple[int, int], arguments: Sequence[Any], variant: Kernel | None = None
) -> None:
    """On the device's current stream. A `variant` is another schedule of the same kernel."""
    if all(grid):
        watch.launched(kernel)
        triton_loader.launch(variant or kernel, device, grid, arguments)


def status(device: torch.device, initial: int = 0) -> Tensor:
    """The word for a launch to report in. `await_status` must follow, since the next launch gets the same word."""
    word = _status_word(device)
    word.exchange(initial)
    return word.tensor


def await_status(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return _status_word(device).exchange(0)


def _status_word(device: torch.device) -> HostWord:
    words = vars(_of_this_thread)
    return words.get(device.type) or words.setdefault(device.type, HostWord(device))


def soundness(device: torch.device, waits: bool) -> Tensor:
    """A word that holds 1, for a kernel to clear if its input is bad. `proved_sound` must follow the launch."""
    if waits or device.type != "cuda":
        return status(device, 1)
    from triton.runtime import driver

    if torch.cuda.is_current_stream_capturing():  # What a graph makes holds nothing until it is replayed.
        return torch.ones(1, dtype=torch.int32, device=device)
    return _one(device, driver.active.get_current_stream(device.index))


def proved_sound(word: Tensor, device: torch.device, message: str) -> bool:
    """If the launch does not wait, a failure is a device assert with `message`."""
    if word.is_cuda:
        assert_on_device(word, message)
    return word.is_cuda or bool(await_status(device))


@functools.cache
def _one(device: torch.device, stream: int) -> Tensor:
    """For launches on one stream. It need never be set again, since no kernel runs after a device assert."""
    return torch.ones(1, dtype=torch.int32, device=device)
