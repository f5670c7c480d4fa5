"""Runs a row kernel as C++ or Triton, and raises what it reports."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from jagfuse.ir.diagnostics import log
from jagfuse.ir.errors import CHECKS
from jagfuse.kernels import cache, on_device
from jagfuse.kernels.native import BAD_ARGUMENT, NativeKernel
from jagfuse.kernels.row_kernel import PARTS, QUEUED_ROWS, Result, RowKernel, Size
from jagfuse.kernels.tables.operands import upload
from jagfuse.kernels.triton_loader import CannotCompile
from jagfuse.kernels.tuning import Tuner


class RowLauncher:
    def __init__(self, kernel: RowKernel) -> None:
        self._kernel, self.record, self._device = kernel, kernel.record(), torch.device(kernel.device)
        self._names = list(kernel.parameters)
        self.result_count, self.messages = len(kernel.results), [message for _, message in kernel.failures]

    def __call__(self, inputs: list[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        raise NotImplementedError

    def warm_up(self) -> None:
        """Starts whatever the first launch would otherwise wait for."""

    def allocate(self, inputs: list[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        return [self._new(torch.empty, each, sizes) for each in self._kernel.results]

    def _new(self, make: Callable[..., Tensor], result: Result, sizes: Sequence[int], *fill: float) -> Tensor:
        shape = [self._size(size, sizes) for size in result.shape]
        return make(shape, *fill, dtype=getattr(torch, result.dtype), device=self._device)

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
        self._ways = [(each, kernel.launches_of(each)) for each in kernel.schedules]
        self._tuner = Tuner(cache.digest(repr(kernel.schedules)), len(kernel.schedules))

    def __call__(self, inputs: list[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        kernel, device = self._kernel, self._device
        others, arguments = iter(inputs[len(kernel.members) :]), list[Any](sizes)
        for tensor, unit_dim, count in zip(inputs, kernel.unit_dims, kernel.members, strict=False):
            if count:
                arguments += self._as_stack([tensor, *itertools.islice(others, count - 1)], unit_dim)
            else:
                arguments += _with_strides(tensor, unit_dim)
        words = [*([on_device.status(device)] if kernel.failures else ()), self._tuner.flag(device)]
        rows = self._size(kernel.rows, sizes)

        def run(way: int) -> list[Tensor]:
            while True:
                outputs = [self._start(each, inputs, sizes) for each in kernel.results]
                try:
                    self._launch(way, rows, [*arguments, *outputs, *words])
                    return outputs
                except CannotCompile as error:
                    self._give_up(way, error)

        work = max(map(operator.mul, map(Tensor.numel, inputs), kernel.work_per_element), default=0)
        outputs = run(self._tuner.choose(device, rows, work, run))
        if kernel.failures and (code := on_device.await_status(device)):
            self._raise(code)
        return outputs

    def _give_up(self, way: int, error: CannotCompile) -> None:
        """Another schedule takes the place of one that does not compile, or needs more shared memory than there is.

        The last resort is a single warp, which leaves Triton few choices of layout to get wrong.
        """
        failed = self._ways[way][0]
        if not (others := [each for each in self._ways if each[0].source != failed.source]):
            if failed == (simplest := replace(self._kernel.schedules[0], warps=1)):
                raise error
            others = [(simplest, self._kernel.launches_of(simplest))]
        log.info("%s", str(error))
        self._ways = [each if each in others else others[0] for each in self._ways]

    def _as_stack(self, members: list[Tensor], unit_dim: int | None) -> list[Any]:
        first = members[0]
        if not all(
            each.is_contiguous() and each.shape == first.shape and each.dtype == first.dtype for each in members
        ):
            self._raise(BAD_ARGUMENT)
        offsets = np.array([(each.data_ptr() - first.data_ptr()) // first.itemsize for each in members], np.int64)
        strides = (stride for dim, stride in enumerate(first.stride(), 1) if dim != unit_dim)
        return [first, upload(offsets, first.device), *strides]

    def _start(self, result: Result, inputs: list[Tensor], sizes: Sequence[int]) -> Tensor:
        if result.fill is not None:
            return self._new(torch.full, result, sizes, result.fill)
        output = self._new(torch.empty, result, sizes)
        if result.copy is not None:
            source = inputs[result.copy]
            (output if output.numel() == source.numel() else output[len(output) - len(source) :]).copy_(source)
        return output

    def _launch(self, way: int, rows: int, arguments: list[Any]) -> None:
        schedule, (first, *phases) = self._ways[way]
        if phases:
            arguments.append(workspace := torch.empty(schedule.workspace, dtype=torch.int64, device=self._device))
            workspace[:1].zero_()
        programs = -(-rows // schedule.rows_per_program)
        parts = max(schedule.least_parts, programs_to_fill(self._device) // max(programs, 1))
        on_device.launch(self.record, self._device, (programs, parts if schedule.least_parts else 1), arguments, first)
        for phase in phases:
            on_device.launch(self.record, self._device, (QUEUED_ROWS, PARTS), arguments, phase)


@functools.cache
def programs_to_fill(device: torch.device) -> int:
    """With fewer, a GPU would be partly idle. The interpreter is given a few, so that it shares rows too."""
    return 16 * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def _with_strides(tensor: Tensor, unit_dim: int | None) -> tuple[Any, ...]:
    """`tensor`, and its strides but for that which the kernel takes to be 1."""
    strides = tensor.stride()
    if unit_dim is None:
        return tensor, *strides
    if strides[unit_dim] != 1:  # Inductor chose another layout than was traced.
        tensor = tensor.movedim(unit_dim, -1).contiguous().movedim(-1, unit_dim)
        strides = tensor.stride()
    return tensor, *strides[:unit_dim], *strides[unit_dim + 1 :]
