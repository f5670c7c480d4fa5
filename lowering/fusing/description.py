"""Schedules and renders a program, and describes its launch in a form that can live in a cached graph."""

from typing import Any

import torch
from torch import fx

from jagfuse.ir.symbols import expression, fake
from jagfuse.kernels.row_kernel import Result, RowKernel, Schedule, Size
from jagfuse.kernels.tuning import NARROWEST
from jagfuse.lowering.fusing.inline import is_aligned
from jagfuse.lowering.loops import Parallel
from jagfuse.lowering.program import Buffer, Expr, Output, Program
from jagfuse.lowering.rendering import render
from jagfuse.lowering.scheduling import Way, schedule


def describe(program: Program, target: str, device: torch.device, waits: bool, tuned: bool = True) -> RowKernel:
    """On a GPU, a failure is a device assert unless the launch `waits`. Unless `tuned`, there is one schedule."""

    def size(expr: Expr) -> Size:
        return expr.attr if expr.op == "const" else f"size{program.sizes.index(expr)}"

    def result(output: Output) -> Result:
        fill = output.initial.attr if isinstance(output.initial, Expr) else None
        copy = program.inputs.index(output.initial) if isinstance(output.initial, Buffer) else None
        return Result(_name(output.buffer.dtype), [size(extent) for extent in output.returned_shape], fill, copy)

    reports = bool(program.failures) and (waits or device.type == "cpu")
    ways = schedule(program, target, reports, tuned)
    schedules = [_on_gpu(way) for way in ways] if target == "triton" else []
    source = schedules[0].source if schedules else render(ways[0].nest, target)
    return RowKernel(
        name=program.name,
        target=target,
        device=str(device),
        source=source,
        parameters={name: None if dtype is None else _name(dtype) for name, dtype in program.parameters()},
        unit_dims=[buffer.unit_dim for buffer in program.inputs],
        results=[result(output) for output in program.outputs],
        rows=size(program.row.extent),
        schedules=list({repr(each): each for each in schedules}.values()),
        work_per_element=program.work_per_element(NARROWEST) if schedules else [],
        aligned=[name for buffer in program.inputs for name in _aligned_strides(program, buffer)],
        members=[buffer.members for buffer in program.inputs],
        failures=[[failure.error, failure.message] for failure in program.failures] if reports else [],
    )


def tensors_of(buffers: list[Any]) -> list[fx.Node]:
    """A stack is given as its first member. The others follow the last buffer."""
    groups = [each.key.args[0] if each.members else [each.key] for each in buffers]
    return [*(group[0] for group in groups), *(member for group in groups for member in group[1:])]


def _on_gpu(way: Way) -> Schedule:
    (grid,) = way.nest.body
    assert isinstance(grid, Parallel)
    phases = [render(each, "triton") for each in way.phases]
    return Schedule(
        render(way.nest, "triton"), way.nest.warps, way.registers, grid.step, way.least_parts, phases, way.workspace
    )


def _aligned_strides(program: Program, buffer: Buffer) -> list[str]:
    traced = [*zip(program.strides(buffer), fake(buffer.key).stride(), strict=True)][bool(buffer.members) :]
    return [name for name, stride in traced if name and is_aligned(expression(stride))]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
