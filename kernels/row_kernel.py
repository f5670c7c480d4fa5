"""Launches generated row kernels through `jagfuse::launch`.

The operator's first argument describes the kernel in full, source included. So a graph that comes out of
Inductor's cache in another process needs nothing else to run.
"""

import contextlib
import ctypes
import functools
import json
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor

from jagfuse.ir.diagnostics import Kernel, Location
from jagfuse.ir.jagged import ERRORS
from jagfuse.kernels import cpp, triton_loader, watch

# With fewer elements than this in its largest tensor, a kernel is done before a second thread wakes.
PARALLEL_ELEMENTS = 32768
TRITON_OPTIONS = {"num_warps": 4, "enable_fp_fusion": False, "debug": True, "sanitize_overflow": False}
_TRITON_TYPES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    "bool": "i1",
    "uint8": "u8",
}
_TRITON_TYPES |= {f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)}

Size = int | str
"""A constant, or the name of a size parameter."""


@dataclass(frozen=True)
class Result:
    """A contiguous output. Before the launch it holds `fill`, or a copy of the input numbered `copy`."""

    dtype: str
    shape: list[Size]
    fill: float | None
    copy: int | None


@dataclass(frozen=True)
class RowKernel:
    name: str
    target: str
    device: str
    source: str
    parameters: dict[str, str | None]
    """In launch order, each with its dtype if it is a pointer: the sizes, then every tensor and its strides."""
    unit_dims: list[int | None]
    """For each input and output, the dimension whose stride is compiled in as 1."""
    results: list[Result]
    rows: Size
    rows_per_program: int
    failures: list[list[str]]
    """The exception and message for each status from 1. Empty if the kernel reports no status."""
    lines: list[list[Any]] = field(default_factory=list)
    """For the report: the file and line of each node that it was made from."""
    on_cuda: str = ""
    """For the report: the description of the Triton kernel that would take the place of a C++ one."""

    def record(self) -> Kernel:
        lines, twin = tuple(Location(*line) for line in self.lines), self.on_cuda and RowKernel.parse(self.on_cuda)
        return Kernel(self.name, self.target, self.source, self.signature(), lines, twin.record() if twin else None)

    def signature(self) -> tuple[tuple[str, str], ...]:
        """The Triton type of each parameter."""
        parameters = self.parameters | ({"status": "int32"} if self.failures else {})
        return tuple((name, f"*{_TRITON_TYPES[dtype]}" if dtype else "i64") for name, dtype in parameters.items())

    @classmethod
    def parse(cls, description: str) -> "RowKernel":
        fields = json.loads(description)
        return cls(**fields | {"results": [Result(**result) for result in fields["results"]]})


def prepare(kernel: RowKernel) -> str:
    """The description to pass to `jagfuse::launch`. C++ starts to compile now, beside the rest of the graph."""
    description = json.dumps(asdict(kernel))
    if kernel.target == "cpp":
        threading.Thread(target=_launcher(description).warm_up).start()
    return description


class _Launcher:
    def __init__(self, kernel: RowKernel) -> None:
        self._kernel, self._device = kernel, torch.device(kernel.device)
        self._record = kernel.record()
        self._names = list(kernel.parameters)
        self._results = [
            (result, getattr(torch, result.dtype), all(isinstance(size, int) for size in result.shape))
            for result in kernel.results
        ]
        self._pack = struct.Struct(f"{len(kernel.parameters)}q").pack
        self._lock = threading.Lock()
        self._function: Callable[..., int] | None = None

    def _size(self, size: Size, sizes: Sequence[int]) -> int:
        return size if isinstance(size, int) else sizes[self._names.index(size)]

    def allocate(self, sizes: Sequence[int], inputs: Sequence[Tensor] | None = None) -> list[Tensor]:
        """The outputs. Given the inputs, they also get what they must hold before the launch."""
        outputs = []
        for result, dtype, is_static in self._results:
            shape: Any = result.shape if is_static else [self._size(size, sizes) for size in result.shape]
            outputs.append(output := torch.empty(shape, dtype=dtype, device=self._device))
            if inputs is not None and result.fill is not None:
                output.fill_(result.fill)
            elif inputs is not None and result.copy is not None:
                output.copy_(inputs[result.copy])
        return outputs

    def __call__(self, inputs: list[Tensor], sizes: list[int]) -> list[Tensor]:
        kernel, outputs = self._kernel, self.allocate(sizes, inputs)
        watch.launched(self._record)
        on_cpu, tensors, arguments, largest = kernel.target == "cpp", inputs + outputs, [*sizes], 0
        for place, unit_dim in enumerate(kernel.unit_dims):
            tensor = tensors[place]
            strides = tensor.stride()
            if unit_dim is not None:
                if strides[unit_dim] != 1 and place < len(inputs):
                    # Inductor chose another layout than the one that was traced.
                    tensor = tensors[place] = tensor.movedim(unit_dim, -1).contiguous().movedim(-1, unit_dim)
                    strides = tensor.stride()
                strides = strides[:unit_dim] + strides[unit_dim + 1 :]
            arguments.append(tensor.data_ptr() if on_cpu else tensor)  # type: ignore[arg-type]
            arguments += strides
            largest |= tensor.numel()
        if on_cpu:
            threads = torch.get_num_threads() if largest >= PARALLEL_ELEMENTS else 1
            status = (self._function or self._load())(self._pack(*arguments), threads)
        else:
            status = self._run_triton(arguments, sizes)
        if status < 0:
            raise MemoryError(f"the kernel {kernel.name} could not allocate memory for one row")
        if status:
            error, message = kernel.failures[status - 1]
            raise ERRORS[error](message)
        return outputs

    def warm_up(self) -> None:
        # A failure is met again, and raised, by the first launch.
        with contextlib.suppress(Exception):
            self._load()

    def _load(self) -> Callable[..., int]:
        with self._lock:
            if self._function is None:
                function = getattr(cpp.load(self._kernel.source), self._kernel.name)
                function.argtypes, function.restype = (ctypes.c_char_p, ctypes.c_int), ctypes.c_int
                self._function = function
            return self._function

    def _run_triton(self, arguments: list[Any], sizes: Sequence[int]) -> int:
        kernel = self._kernel
        programs = -(-self._size(kernel.rows, sizes) // kernel.rows_per_program)
        if not programs:
            return 0
        status = [torch.zeros(1, dtype=torch.int32, device=self._device)] if kernel.failures else []
        with torch.cuda.device(self._device) if self._device.type == "cuda" else numpy.errstate(all="ignore"):
            triton_loader.load(kernel.source, kernel.name)[(programs,)](*arguments, *status, **TRITON_OPTIONS)
        return int(status[0]) if status else 0


@functools.cache
def _launcher(description: str) -> _Launcher:
    return _Launcher(RowKernel.parse(description))


def _skip_dispatcher(op: Any) -> None:
    """A trip through the dispatcher takes longer than a small kernel. Only tracing and profiling need it."""
    dispatch = op._op

    def call(kernel: str, inputs: list[Tensor], sizes: list[int]) -> list[Tensor]:
        is_real = inputs and type(inputs[0]) in (Tensor, torch.nn.Parameter)
        if is_real and not torch._C._len_torch_dispatch_stack() and not torch.autograd.profiler._is_profiler_enabled:
            return _launcher(kernel)(inputs, sizes)
        return dispatch(kernel, inputs, sizes)

    op._op = call


_library = torch.library.Library("jagfuse", "FRAGMENT")
for _name in ("launch", "launch_checks"):
    _schema = f"{_name}(str kernel, Tensor[] inputs, SymInt[] sizes) -> Tensor[]"
    _library.define(_schema, tags=(torch.Tag.needs_fixed_stride_order,))
    _library.impl(_name, lambda kernel, inputs, sizes: _launcher(kernel)(inputs, sizes), "CompositeExplicitAutograd")
    torch.library.register_fake(f"jagfuse::{_name}", lambda kernel, inputs, sizes: _launcher(kernel).allocate(sizes))
    _skip_dispatcher(getattr(torch.ops.jagfuse, _name).default)
# A kernel that holds a requirement must run even if nothing reads its results.
torch.fx.node.has_side_effect(torch.ops.jagfuse.launch_checks.default)
