"""Short cuts for a launch, where the usual way would take longer than a small kernel does."""

import ctypes
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir as inductor_cache_dir

implementation_of = operator.attrgetter("_cdata")
"""The address of a tensor's C++ object. The address of this number is a handle for torch's stable C interface."""


@functools.cache
def implementation_offset() -> int:
    """Where that address lies in every tensor's Python object."""
    tensor = torch.empty(0, device="cpu")
    words = (ctypes.c_int64 * (torch.Tensor.__basicsize__ // 8)).from_address(id(tensor))
    return 8 * [*words].index(implementation_of(tensor))


_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
# Its sibling for one handle never frees that, and so never the tensor.
_steal = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs
_modes, _profiler = torch._C._len_torch_dispatch_stack, torch.autograd.profiler


def tensors_from_handles(handles: Iterable[int]) -> list[torch.Tensor]:
    """Takes over the tensors that were made through torch's stable C interface. Null handles are passed over."""
    return _steal([_capsule(handle, None, None) for handle in handles if handle])


def is_watched() -> bool:
    """Whether a dispatch mode or the profiler wants to see each operator that is called."""
    return bool(_modes()) or _profiler._is_profiler_enabled


def shorten(op: Any, wrap: Callable[[Any], Any]) -> None:
    """Makes a call of the operator `op` from Python go to `wrap(dispatch)`, where it would go to `dispatch`."""
    op._op = wrap(op._op)


def trace_artifact(name: str, encoding: str, payload: str) -> None:
    """Adds a file to what `TORCH_TRACE` records."""
    about = {"name": name, "encoding": encoding}
    torch._logging.trace_structured("artifact", lambda: about, payload_fn=lambda: payload, expect_trace_id=False)
