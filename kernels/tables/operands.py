"""Describes and joins tensors. With hundreds of tables, doing that from Python would cost more than the lookup."""

import ctypes
import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jagfuse.ir.diagnostics import Kernel
from jagfuse.kernels import cpp
from jagfuse.kernels.native import NativeKernel
from jagfuse.kernels.tables.records import FORMATS, Operand
from jagfuse.kernels.tables.sources import cpp_source

_MANY = 64
# A CUDA graph copies from the same host memory at every replay.
_read_by_cuda_graphs: list[Tensor] = []


def describe(tensors: Sequence[Tensor]) -> np.ndarray:
    """One `Operand` for each tensor. The caller keeps the tensors alive while the addresses are in use."""
    if cpp.compiler() is None:
        return describe_in_python(tensors)
    operands = np.empty((len(tensors), len(Operand)), np.int64)
    _helper("describe")(tensors, [address(operands)])
    return operands


def describe_in_python(tensors: Sequence[Tensor]) -> np.ndarray:
    def row(tensor: Tensor) -> tuple[int, ...]:
        if tensor.dim() not in (1, 2):
            return 0, 0, 0, 0, 0, -1
        device = (tensor.device.type != "cpu") + 256 * (tensor.get_device() + 1)
        form = tensor.dim() + 4 * device if has_whole_rows(tensor) else -1
        inner = tensor.shape[1] if tensor.dim() == 2 else 1
        return tensor.data_ptr(), len(tensor), inner, tensor.stride(0), FORMATS.get(tensor.dtype, -1), form

    return np.array([row(tensor) for tensor in tensors], np.int64).reshape(-1, len(Operand))


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """The elements of `tensors`, which have one type and one rank, end to end. `torch.cat` takes 1 us for each."""
    first = tensors[0]
    if len(tensors) >= _MANY and first.is_cpu and not first.is_floating_point() and cpp.compiler():
        status, results = _helper("join", 1)(tensors, ())
        if not status:
            return results[0]
    is_ragged = first.ndim > 1 and len({tensor.shape[1] for tensor in tensors}) > 1
    return torch.cat([tensor.flatten() for tensor in tensors] if is_ragged else list(tensors)).flatten()


def has_whole_rows(tensor: Tensor) -> bool:
    """Whether the elements of each row lie next to each other."""
    return tensor.dim() == 1 or tensor.stride(1) == 1 or tensor.shape[1] == 1 or not tensor.numel()


def address(array: np.ndarray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data)) if array.size else 0


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy from pinned memory does not wait for the device."""
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    staged = torch.empty_like(tensor, pin_memory=True)
    staged.numpy()[...] = array  # `copy_` would wake torch's threads for a few hundred tables.
    if torch.cuda.is_current_stream_capturing():
        _read_by_cuda_graphs.append(staged)
    return staged.to(device, non_blocking=True)


def upload_records(arrays: Sequence[np.ndarray], device: torch.device) -> Sequence[Tensor]:
    """Arrays of int64, each flat, in one copy."""
    return upload(np.concatenate(arrays, axis=None), device).split_with_sizes([each.size for each in arrays])


@functools.cache
def _helper(name: str, results: int = 0) -> NativeKernel:
    return NativeKernel(Kernel(name, "cpp", cpp_source(f"{name}.cpp")), results, is_reported=False)
