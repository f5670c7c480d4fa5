"""Allocates a row kernel's results, runs it as C++ or Triton, and raises what it reports."""

import contextlib
import ctypes
import functools
import operator
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from jagfuse.ir.errors import CHECKS
from jagfuse.kernels import cache, cpp, triton_loader, watch
from jagfuse.kernels.memory import Allocator
from jagfuse.kernels.row_kernel import PARTS, QUEUED_ROWS, TRITON_OPTIONS, RowKernel, Schedule, Size
from jagfuse.kernels.tuning import Tuner

# With fewer elements than this in its largest tensor, a kernel is done before a second thread wakes.
PARALLEL_ELEMENTS = 32768


class Launcher:
    def __init__(self, kernel: RowKernel) -> None:
        self._kernel, self._record, self._device = kernel, kernel.record(), torch.device(kernel.device)
        self._names = list(kernel.parameters)
        self._starts_filled = any(each.fill is not None or each.copy is not None for each in kernel.results)

    def __call__(self, inputs: list[Tensor], sizes: list[int]) -> list[Tensor]:
        raise NotImplementedError

    def warm_up(self) -> None:
        """Starts whatever the first launch would otherwise wait for."""

    def allocate(self, sizes: Sequence[int]) -> list[Tensor]:
        return [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in self._forms(sizes)]

    def _size(self, size: Size, sizes: Sequence[int]) -> int:
        return size if isinstance(size, int) else sizes[self._names.index(size)]

    def _forms(self, sizes: Sequence[int]) -> list[tuple[list[int], torch.dtype]]:
        return [
            ([self._size(size, sizes) for size in result.shape], getattr(torch, result.dtype))
            for result in self._kernel.results
        ]

    def _fill(self, outputs: list[Tensor], inputs: Sequence[Tensor]) -> None:
        for output, result in zip(outputs, self._kernel.results, strict=True):
            if result.fill is not None:
                output.fill_(result.fill)
            elif result.copy is not None:
                output.copy_(inputs[result.copy])

    def _input_arguments(self, inputs: list[Tensor], pointer: Callable[[Tensor], Any]) -> tuple[list[Any], int]:
        """Also about the size of the largest. A tensor that must be copied is replaced in `inputs`."""
        arguments, largest = [], 0
        for place, unit_dim in enumerate(self._kernel.unit_dims):
            tensor = inputs[place]
            strides = tensor.stride()
            if unit_dim is not None:
                if strides[unit_dim] != 1:  # Inductor chose another layout than the one that was traced.
                    tensor = inputs[place] = tensor.movedim(unit_dim, -1).contiguous().movedim(-1, unit_dim)
                    strides = tensor.stride()
                strides = strides[:unit_dim] + strides[unit_dim + 1 :]
            arguments.append(pointer(tensor))
            arguments += strides
            largest |= tensor.numel()
        return arguments, largest

    def _raise(self, status: int) -> NoReturn:
        if status < 0:
            raise MemoryError(f"the kernel {self._kernel.name} could not allocate memory for one row")
        error, message = self._kernel.failures[status - 1]
        raise CHECKS[error](message)


class CppLauncher(Launcher):
    def __init__(self, kernel: RowKernel) -> None:
        super().__init__(kernel)
        self._pack = struct.Struct(f"{len(kernel.parameters)}q").pack
        self._allocators = functools.lru_cache(16)(lambda *sizes: [Allocator(*form) for form in self._forms(sizes)])
        self._lock = threading.Lock()
        self._function: Callable[..., int] | None = None

    def __call__(self, inputs: list[Tensor], sizes: list[int]) -> list[Tensor]:
        watch.launched(self._record)
        inputs, outputs = inputs[:], []
        arguments, largest = self._input_arguments(inputs, Tensor.data_ptr)
        for allocator in self._allocators(*sizes):
            outputs.append(output := allocator.new())
            arguments.append(output.data_ptr())
            largest |= allocator.elements
        if self._starts_filled:
            self._fill(outputs, inputs)
        threads = torch.get_num_threads() if largest >= PARALLEL_ELEMENTS else 1
        if status := (self._function or self._load())(self._pack(*sizes, *arguments), threads):
            self._raise(status)
        return outputs

    def warm_up(self) -> None:
        threading.Thread(target=self._load_quietly).start()

    def _load_quietly(self) -> None:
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


class TritonLauncher(Launcher):
    def __init__(self, kernel: RowKernel) -> None:
        super().__init__(kernel)
        self._tuner = Tuner(cache.digest(*(each.source for each in kernel.schedules)), len(kernel.schedules))

    def __call__(self, inputs: list[Tensor], sizes: list[int]) -> list[Tensor]:
        watch.launched(self._record)
        rows, schedules = self._size(self._kernel.rows, sizes), self._kernel.schedules
        arguments, _ = self._input_arguments(inputs[:], lambda tensor: tensor)
        status = [torch.zeros(1, dtype=torch.int32, device=self._device)] if self._kernel.failures else []
        work = max(map(operator.mul, map(Tensor.numel, inputs), self._kernel.work_per_element), default=0)

        def run(way: int) -> list[Tensor]:
            outputs = self.allocate(sizes)
            self._fill(outputs, inputs)
            self._launch(schedules[way], rows, [*sizes, *arguments, *outputs, *status, self._tuner.flag(self._device)])
            return outputs

        with triton_loader.on_device(self._device):
            outputs = run(self._tuner.choose(self._device, rows, work, run))
        if status and (code := int(status[0])):
            self._raise(code)
        return outputs

    def _launch(self, schedule: Schedule, rows: int, arguments: list[Any]) -> None:
        if not rows:
            return
        if schedule.phases:
            arguments.append(workspace := torch.empty(schedule.workspace, dtype=torch.int64, device=self._device))
            workspace[:1].zero_()
        grids = [(-(-rows // schedule.rows_per_program),), *[(QUEUED_ROWS, PARTS)] * len(schedule.phases)]
        for source, grid in zip([schedule.source, *schedule.phases], grids, strict=True):
            triton_loader.launch(source, self._kernel.name, grid, arguments, TRITON_OPTIONS)
