"""Writes each launch of a Triton kernel out in the graph, so that Inductor compiles the kernel into the package."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from jagfuse.ir.compat.inductor import register_triton_kernel, triton_kernel_call
from jagfuse.ir.diagnostics import Kernel
from jagfuse.ir.editor import Editor, erase_unused
from jagfuse.ir.symbols import expression, fake
from jagfuse.kernels import launches, triton_loader
from jagfuse.kernels.row_kernel import PARTS, QUEUED_ROWS, Result, RowKernel, Size
from jagfuse.kernels.row_launchers import TritonLauncher, programs_to_fill

aten, prims = torch.ops.aten, torch.ops.prims
_REPORT = """#include "launch.h"
extern "C" int report(jf::Call& call) { return *static_cast<int32_t*>(call.describe(call.handle(0)).data); }
"""


def expand_triton_launches(graph: fx.Graph) -> None:
    for node in [node for node in graph.nodes if node.target in launches.OPERATORS]:
        if isinstance(launches.launcher_for(node.args[0]), TritonLauncher):
            results = _Launch(node).emit()
            for user in list(node.users):
                user.replace_all_uses_with(results[user.args[1]])
            erase_unused([node, *node.users])


class _Launch:
    """Does with nodes what `TritonLauncher` does with tensors. It cannot time schedules, and takes the first."""

    def __init__(self, node: Any) -> None:
        description, self._inputs, self._sizes = node.args
        self._kernel, self._edit = RowKernel.parse(description), Editor(node)
        self._device = torch.device(self._kernel.device)
        self._edit.learn_earlier_sizes()

    def emit(self) -> list[fx.Node]:
        kernel, schedule = self._kernel, self._kernel.schedules[0]
        first, *phases = kernel.launches_of(schedule)
        others, read = iter(self._inputs[len(kernel.members) :]), list(self._sizes)
        for tensor, unit_dim, count in zip(self._inputs, kernel.unit_dims, kernel.members, strict=False):
            members = [tensor, *(next(others) for _ in range(count - 1))]
            read += self._as_stack(members, unit_dim) if count else self._with_strides(tensor, unit_dim)
        written = [self._flat(self._start(each)) for each in kernel.results]
        written += [self._filled([1], 0, torch.int32) for _ in range(1 + bool(kernel.failures))]
        written += [self._filled([schedule.workspace], 0, torch.int64)] if phases else []

        programs = (fake(self._size(kernel.rows)) + schedule.rows_per_program - 1) // schedule.rows_per_program
        parts = torch.sym_max(schedule.least_parts, programs_to_fill(self._device) // torch.sym_max(programs, 1))
        written = self._call(first, [programs, parts if schedule.least_parts else 1], read, written)
        for phase in phases:
            written = self._call(phase, [QUEUED_ROWS, PARTS], read, written)
        if kernel.failures:
            self._report(written[len(kernel.results)])
        shapes = ([*map(self._size, each.shape)] for each in kernel.results)
        return [self._edit.call(aten.reshape.default, *pair) for pair in zip(written, shapes, strict=False)]

    def _call(self, kernel: Kernel, grid: Sequence[Any], read: list[Any], written: list[fx.Node]) -> list[fx.Node]:
        arguments = dict(zip((name for name, _ in kernel.signature), [*read, *written], strict=True))
        names = [*arguments][len(read) :]
        with fake(written[0]).fake_mode:
            value = {name: fake(arguments[name]).clone() for name in names}
        call = self._edit.call(
            triton_kernel_call,
            value=value,
            **register_triton_kernel(triton_loader.configured(kernel)),
            grid=[(*self._edit.shape(grid), 1)],
            kwargs=arguments,
            tensors_to_clone=names,
        )
        return [self._edit.call(operator.getitem, call, name, value=value[name]) for name in names]

    def _report(self, status: fx.Node) -> None:
        """The status is brought to the host, where a C++ kernel gives it as its own."""
        report = RowKernel("report", "cpp", "cpu", _REPORT, {}, [], [], 0, self._kernel.failures)
        on_host = self._edit.call(prims.device_put.default, status, torch.device("cpu"))
        self._edit.call(launches.operator_for(report, True), launches.prepare(report), [on_host], [])

    def _with_strides(self, tensor: fx.Node, unit_dim: int | None) -> list[Any]:
        """Inductor may lay a tensor out as it likes, unless it has one dimension. So each is given flat."""
        shape = fake(tensor).shape
        order = sorted(range(len(shape)), key=lambda dim: dim == unit_dim)
        strides = {dim: math.prod(shape[later] for later in order[at + 1 :]) for at, dim in enumerate(order)}
        flat = self._flat(self._edit.call(aten.permute.default, tensor, order))
        return [flat, *self._edit.shape([strides[dim] for dim in range(len(shape)) if dim != unit_dim])]

    def _as_stack(self, members: list[fx.Node], unit_dim: int | None) -> list[Any]:
        """A graph cannot tell where its tensors lie, so the members are joined."""
        laid_out = [self._with_strides(each, unit_dim and unit_dim - 1) for each in members]
        step, options = (
            self._edit.shape([fake(members[0]).numel()])[0],
            {"device": self._device, "requires_grad": False},
        )
        offsets = self._edit.call(prims.iota.default, len(members), start=0, step=step, dtype=torch.int64, **options)
        return [self._edit.call(aten.cat.default, [each[0] for each in laid_out]), offsets, *laid_out[0][1:]]

    def _start(self, result: Result) -> fx.Node:
        shape, dtype = [*map(self._size, result.shape)], getattr(torch, result.dtype)
        if result.fill is not None:
            return self._filled(shape, result.fill, dtype)
        if result.copy is None:
            return self._edit.call(aten.empty.memory_format, shape, dtype=dtype, device=self._device)
        source = self._flat(self._edit.call(prims.convert_element_type.default, self._inputs[result.copy], dtype))
        room = math.prod(map(fake, shape)) - fake(source).numel()
        if expression(room) == 0:
            return source
        return self._edit.call(aten.cat.default, [self._filled(self._edit.shape([room]), 0, dtype), source])

    def _filled(self, shape: list[Any], value: float, dtype: torch.dtype) -> fx.Node:
        return self._edit.call(aten.full.default, shape, value, dtype=dtype, device=self._device)

    def _flat(self, tensor: fx.Node) -> fx.Node:
        dense = self._edit.call(aten.clone.default, tensor, memory_format=torch.contiguous_format)
        return self._edit.call(aten.reshape.default, dense, self._edit.shape([fake(tensor).numel()]))

    def _size(self, size: Size) -> Any:
        return size if isinstance(size, int) else self._sizes[[*self._kernel.parameters].index(size)]
