"""Launches a Triton kernel, and reports its status."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.compat.targets import assert_on_device
from jagfuse.ir.diagnostics import Kernel
from jagfuse.kernels import triton_loader, watch


def launch(kernel: Kernel, grid: tuple[int, ...], arguments: Sequence[Any], source: str | None = None) -> None:
    """On the current stream of its tensors' device. `source` is that of another schedule of the same kernel."""
    if all(grid):
        watch.launched(kernel)
        with triton_loader.on_device(next(each.device for each in arguments if isinstance(each, Tensor))):
            triton_loader.launch(source or kernel.source, kernel.name, grid, arguments, dict(kernel.options))


def new_status(device: torch.device) -> Tensor:
    return torch.zeros(1, dtype=torch.int32, device=device)


def status_of(status: Tensor, waits: bool = True, message: str = "") -> int:
    """Unless it `waits`, a failure on CUDA is a device assert with `message`, and this gives 0."""
    if status.is_cuda and not waits:
        assert_on_device(status == 0, message)
        return 0
    return int(status[0])
