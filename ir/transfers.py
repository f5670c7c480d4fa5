"""The copy of a host tensor to a GPU that does not wait for it."""

from typing import Any

import torch
from torch import Tensor


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """The device reads a pinned copy, so the caller may change `tensor` at once."""
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=device.type == "cuda")
    return staged.copy_(tensor).to(device, non_blocking=True)


upload = torch.library.custom_op("jagfuse::upload", copy_to_device, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
upload.register_fake(lambda tensor, device: tensor.new_empty(tensor.shape, device=device))


@upload.register_autograd
def _download(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    return gradient.cpu(), None


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, with no wait if that is an upload."""
    return upload(tensor, device) if tensor.is_cpu and device.type != "cpu" else tensor.to(device)
