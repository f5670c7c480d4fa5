"""Launches a C++ kernel from Python. The interface is that of `include/launch.h`, which does the checks."""

import contextlib
import ctypes
import functools
import threading
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from jagfuse.ir.compat.runtime import implementation_of, implementation_offset, tensors_from_handles
from jagfuse.ir.diagnostics import Kernel
from jagfuse.kernels import cpp, watch

OUT_OF_MEMORY, BAD_ARGUMENT = -1, -4

TORCH_LIBRARIES = Path(torch.__file__).parent / "lib"
DTYPE_NUMBERS = {
    **{torch.uint8: 0, torch.int8: 1, torch.int16: 2, torch.int32: 3, torch.int64: 4},
    **{torch.float16: 5, torch.float32: 6, torch.float64: 7, torch.bool: 11, torch.bfloat16: 15},
}
"""The number of each dtype in torch's C interface."""
DEVICE_NUMBERS = {"cpu": 0, "cuda": 1}

_TORCH_FUNCTIONS = (
    *(f"get_{name}" for name in ("data_ptr", "dim", "sizes", "strides", "dtype", "device_type", "device_index")),
    *("empty_strided", "copy_", "delete_tensor_object"),
)
_HEADER_WORDS = 5
_MANY_TENSORS = 128
_GATHER = """
extern "C" void gather(const char* const* objects, long count, long offset, long* found) {
  for (long k = 0; k < count; ++k) found[k] = *reinterpret_cast<const long*>(objects[k] + offset);
}
"""


@functools.cache
def _torch() -> array:
    """A `jf::Torch`."""
    library = ctypes.CDLL(str(next(TORCH_LIBRARIES.glob("libtorch_cpu.*"))))
    addresses = (ctypes.cast(library[f"aoti_torch_{name}"], ctypes.c_void_p).value for name in _TORCH_FUNCTIONS)
    return array("q", filter(None, addresses))


@functools.cache
def _gather() -> Callable[..., None]:
    function = cpp.load(_GATHER).gather
    function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_long, ctypes.c_long, ctypes.c_void_p], None
    return function


def _implementations(tensors: tuple[Tensor, ...]) -> memoryview:
    """`implementation_of` each, read from the objects. To ask 900 tensors takes half as long as their lookup."""
    found = array("q", bytes(8 * len(tensors)))
    _gather()(id(tensors) + tuple.__basicsize__, len(tensors), implementation_offset(), found.buffer_info()[0])
    return memoryview(found).cast("B")


def packed_call(tensors: Sequence[Tensor], words: Sequence[int], room: Sequence[int] = ()) -> array:
    """A `jf::Call`, with a zero of `room` for each result."""
    header = _torch().buffer_info()[0], torch.get_num_threads(), len(room), len(tensors), len(words)
    if len(tensors) < _MANY_TENSORS:
        call = array("q", [*header, *room, *map(implementation_of, tensors)])
    else:
        (call := array("q", [*header, *room])).frombytes(_implementations(tuple(tensors)))
    call.extend(words)
    return call


class NativeKernel:
    """A C++ kernel, which is compiled on first use."""

    def __init__(self, kernel: Kernel, results: int = 0, is_reported: bool = True) -> None:
        self._kernel, self._is_reported, self._room = kernel, is_reported, [0] * results
        self._lock = threading.Lock()
        self._function: Callable[[int], int] | None = None

    def __call__(self, tensors: Sequence[Tensor], words: Sequence[int]) -> tuple[int, list[Tensor]]:
        """The kernel's status, and the results that it made. Many `words` are best given as an `array`."""
        if self._is_reported:
            watch.launched(self._kernel)
        call = packed_call(tensors, words, self._room)
        status = (self._function or self._load())(call.buffer_info()[0])
        results = tensors_from_handles(call[_HEADER_WORDS : _HEADER_WORDS + len(self._room)])
        if status == OUT_OF_MEMORY:
            raise MemoryError(f"the kernel {self._kernel.name} could not allocate memory")
        return status, results

    def fails(self, *words: int) -> bool:
        """Runs a kernel that is given addresses, and makes no results."""
        return self((), words)[0] != 0

    def warm_up(self) -> None:
        """Starts to compile it, beside whatever the caller does next."""
        threading.Thread(target=self._load_quietly).start()

    def _load_quietly(self) -> None:
        # A failure is met again, and raised, by the first launch.
        with contextlib.suppress(Exception):
            self._load()

    def _load(self) -> Callable[[int], int]:
        with self._lock:
            if self._function is None:
                function = cpp.load(self._kernel.source)[self._kernel.name]
                function.argtypes, function.restype = [ctypes.c_void_p], ctypes.c_int
                self._function = function
            return self._function
