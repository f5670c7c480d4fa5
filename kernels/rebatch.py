"""Joins requests on the CPU by copying each feature's block straight from where it lies."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jagfuse.ir.diagnostics import Kernel
from jagfuse.kernels import cpp
from jagfuse.kernels.native import NativeKernel

_KERNEL = NativeKernel(Kernel("rebatch", "cpp", '#include "rebatch.h"\n'), results=2)


def rebatch(requests: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor] | None:
    """The joined values and lengths, or None for requests that are not plain, alike and valid."""
    tensors = [tensor for values, lengths in requests for tensor in (values, lengths)]
    if set(map(type, tensors)) != {Tensor} or not tensors[0].is_cpu or not cpp.available():
        return None
    if any(map(Tensor.is_neg, tensors)) or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors)):
        return None
    status, results = _KERNEL(tensors, ())
    return None if status else (results[0], results[1])
