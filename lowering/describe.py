"""Renders a program, and describes its launch in a form that can live in a cached graph."""

import torch

from jagfuse.ir.jagged import AssumptionFailed
from jagfuse.kernels.row_kernel import Result, RowKernel, Size
from jagfuse.lowering.cpp import CppRenderer
from jagfuse.lowering.program import Buffer, Expr, Output, Program
from jagfuse.lowering.triton import TritonRenderer


def describe(program: Program, target: str, device: torch.device, check: bool) -> RowKernel:
    def size(expr: Expr) -> Size:
        return expr.attr if expr.op == "const" else f"size{program.sizes.index(expr)}"

    def result(output: Output, filled_by_kernel: bool) -> Result:
        initial = None if filled_by_kernel else output.initial
        fill = initial.attr if isinstance(initial, Expr) else None
        copy = program.inputs.index(initial) if isinstance(initial, Buffer) else None
        return Result(_name(output.buffer.dtype), [size(extent) for extent in output.buffer.shape], fill, copy)

    # A failed assumption is no error, so it cannot be left to a device assert.
    assumes = any(failure.error == AssumptionFailed.__name__ for failure in program.failures)
    reports = bool(program.failures) and (check or assumes or device.type == "cpu")
    renderer = CppRenderer(program) if target == "cpp" else TritonRenderer(program, reports)
    return RowKernel(
        name=program.name,
        target=target,
        device=str(device),
        source=renderer.render(),
        parameters={name: None if dtype is None else _name(dtype) for name, dtype in program.parameters()},
        unit_dims=[buffer.unit_dim for buffer in program.names],
        results=[result(output, output.buffer in renderer.fills) for output in program.outputs],
        rows=size(program.row.extent),
        rows_per_program=renderer.rows_per_program,
        failures=[[failure.error, failure.message] for failure in program.failures] if reports else [],
    )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
