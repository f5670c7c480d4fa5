"""Runs a row kernel as C++ or Triton, and raises what it reports."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from jagfuse.ir.errors import CHECKS
from jagfuse.kernels import cache, on_device, triton_loader
from jagfuse.kernels.native import BAD_ARGUMENT, NativeKernel
from jagfuse.kernels.row_kernel import PARTS, QUEUED_ROWS, RowKernel, Schedule, Size
from jagfuse.kernels.tables.operands import upload
from jagfuse.kernels.tuning import Tuner


class RowLauncher:
    def __init__(self, kernel: RowKernel) -> None:
        self._kernel, self.record, self._device = kernel, kernel.record(), torch.device(kernel.device)
        self._names = list(kernel.parameters)

    def __call__(self, inputs: list[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        raise NotImplementedError

    def warm_up(self) -> None:
        """Starts whatever the first launch would otherwise wait for."""

    def allocate(self, inputs: list[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        return [
            torch.empty(
                [self._size(size, sizes) for size in each.shape], dtype=getattr(torch, each.dtype), device=self._device
            )
            for each in self._kernel.results
        ]

    def _size(self, size: Size, sizes: Sequence[int]) -> int:
        return size if isinstance(size, int) else sizes[self._names.index(size)]

    def _raise(self, status: int) -> NoReturn:
        if status == BAD_ARGUMENT:
            raise TypeError(f"the kernel {self._kernel.name} was given another kind of tensor than it was made for")
        error, message = self._kernel.failures[status - 1]
        raise CHECKS[error](message)


class CppLauncher(RowLauncher):
    def __init__(self, kernel: RowKernel) -> None:
        super().__init__(kernel)
        self._run = NativeKernel(self.record, len(kernel.results))

    def __call__(self, inputs: list[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        status, results = self._run(inputs, sizes)
        return self._raise(status) if status else results

    def warm_up(self) -> None:
        self._run.warm_up()


class TritonLauncher(RowLauncher):
    def __init__(self, kernel: RowKernel) -> None:
        super().__init__(kernel)
        self._tuner = Tuner(cache.digest(*(each.source for each in kernel.schedules)), len(kernel.schedules))

    def __call__(self, inputs: list[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        rows, schedules = self._size(self._kernel.rows, sizes), self._kernel.schedules
        others, arguments = iter(inputs[len(self._kernel.members) :]), list[Any]()
        for tensor, unit_dim, count in zip(inputs, self._kernel.unit_dims, self._kernel.members, strict=False):
            members = [tensor, *itertools.islice(others, max(count - 1, 0))]
            arguments += self._as_stack(members, unit_dim) if count else _with_strides(tensor, unit_dim)
        status = [on_device.new_status(self._device)] if self._kernel.failures else []
        work = max(map(operator.mul, map(Tensor.numel, inputs), self._kernel.work_per_element), default=0)

        def run(way: int) -> list[Tensor]:
            outputs = self._start_results(inputs, sizes)
            self._launch(schedules[way], rows, [*sizes, *arguments, *outputs, *status, self._tuner.flag(self._device)])
            return outputs

        with triton_loader.on_device(self._device):
            outputs = run(self._tuner.choose(self._device, rows, work, run))
        if status and (code := on_device.status_of(status[0])):
            self._raise(code)
        return outputs

    def _as_stack(self, members: list[Tensor], unit_dim: int | None) -> list[Any]:
        first = members[0]
        if not all(
            each.is_contiguous() and each.shape == first.shape and each.dtype == first.dtype for each in members
        ):
            self._raise(BAD_ARGUMENT)
        offsets = np.array([(each.data_ptr() - first.data_ptr()) // first.itemsize for each in members], np.int64)
        strides = (stride for dim, stride in enumerate(first.stride(), 1) if dim != unit_dim)
        return [first, upload(offsets, first.device), *strides]

    def _start_results(self, inputs: list[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        outputs = self.allocate(inputs, sizes)
        for output, result in zip(outputs, self._kernel.results, strict=True):
            if result.fill is not None:
                output.fill_(result.fill)
            elif result.copy is not None:
                output.copy_(inputs[result.copy])
        return outputs

    def _launch(self, schedule: Schedule, rows: int, arguments: list[Any]) -> None:
        if schedule.phases:
            arguments.append(workspace := torch.empty(schedule.workspace, dtype=torch.int64, device=self._device))
            workspace[:1].zero_()
        grid = -(-rows // schedule.rows_per_program), schedule.programs_per_row
        on_device.launch(self.record, grid, arguments, schedule.source)
        for source in schedule.phases:
            on_device.launch(self.record, (QUEUED_ROWS, PARTS), arguments, source)


def _with_strides(tensor: Tensor, unit_dim: int | None) -> list[Any]:
    """`tensor`, and its strides but for that which the kernel takes to be 1."""
    if unit_dim is not None and tensor.stride(unit_dim) != 1:  # Inductor chose another layout than was traced.
        tensor = tensor.movedim(unit_dim, -1).contiguous().movedim(-1, unit_dim)
    return [tensor, *(stride for dim, stride in enumerate(tensor.stride()) if dim != unit_dim)]
