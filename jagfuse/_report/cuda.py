"""Compiles a report's kernels for a named GPU, and reads what they need from the result."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jagfuse._report.entries import Entry
from jagfuse.ir.diagnostics import Kernel
from jagfuse.kernels import row_kernel, triton_loader
from jagfuse.kernels.tables.on_triton import TritonLauncher

ARCHITECTURES = ("sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120")
_LOOKUP_SIGNATURE = (*((name, "*i64") for name in ("features", "operands", "places")), ("status", "*i32"))


@dataclass(frozen=True)
class CudaKernel:
    name: str
    architecture: str
    registers: int
    """For each thread."""
    spilled_bytes: int
    """The local memory of each thread, which is where registers spill to."""
    source: str = field(repr=False)
    ptx: str = field(repr=False)


def compile_for_cuda(entries: Sequence[Entry], kernels: Sequence[Kernel], architecture: str) -> list[CudaKernel]:
    if architecture not in ARCHITECTURES:
        raise ValueError(f"unknown CUDA architecture {architecture!r}; valid ones: {', '.join(ARCHITECTURES)}")
    if importlib.util.find_spec("triton") is None:
        raise RuntimeError("CUDA output needs Triton: pip install triton")
    twins = [kernel.on_cuda or kernel for kernel in kernels]
    rows = [kernel for kernel in twins if kernel.target == "triton" and kernel.signature]
    plans = [plan for entry in entries if entry.finding.change for plan in entry.finding.change.plans]
    launchers = [TritonLauncher(plan, False) for plan in plans]
    texts = dict.fromkeys(launcher.source("lookup", launcher.best_alignment) for launcher in launchers)
    lookups = [Kernel("lookup_tables", "triton", text, (*_LOOKUP_SIGNATURE, ("blocks", "i32"))) for text in texts]
    return [
        *(_compile(kernel, architecture, row_kernel.TRITON_OPTIONS) for kernel in rows),
        *(_compile(kernel, architecture, triton_loader.NO_SPILLS) for kernel in lookups),
    ]


def _compile(kernel: Kernel, architecture: str, options: dict[str, Any]) -> CudaKernel:
    capability = int(architecture.removeprefix("sm_"))
    compiled = triton_loader.compile_for(kernel.source, kernel.name, dict(kernel.signature), capability, **options)
    return CudaKernel(kernel.name, architecture, *compiled.usage(), kernel.source, compiled.asm["ptx"])
