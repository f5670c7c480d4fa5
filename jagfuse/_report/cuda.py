"""Compiles a report's kernels for a named GPU, and reads what they need from the result."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, field

from jagfuse.ir.diagnostics import Kernel
from jagfuse.kernels import triton_loader

ARCHITECTURES = ("sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120")


@dataclass(frozen=True)
class CudaKernel:
    name: str
    architecture: str
    registers: int
    """The registers that each thread uses."""
    spilled_bytes: int
    """The local memory of each thread, which is where registers spill to."""
    source: str = field(repr=False)
    ptx: str = field(repr=False)


def require_triton() -> None:
    if importlib.util.find_spec("triton") is None:
        raise RuntimeError("CUDA output needs Triton: pip install triton")


def compile_for_cuda(kernels: Sequence[Kernel], architecture: str) -> list[CudaKernel]:
    if architecture not in ARCHITECTURES:
        raise ValueError(f"unknown CUDA architecture {architecture!r}; valid ones: {', '.join(ARCHITECTURES)}")
    require_triton()
    twins = [twin for kernel in kernels for twin in ([kernel] if kernel.target == "triton" else kernel.on_cuda)]
    return [_compile(kernel, architecture) for kernel in {(twin.name, twin.source): twin for twin in twins}.values()]


def _compile(kernel: Kernel, architecture: str) -> CudaKernel:
    capability, options = int(architecture.removeprefix("sm_")), dict(kernel.options)
    compiled = triton_loader.compile_for(kernel.source, kernel.name, dict(kernel.signature), capability, **options)
    return CudaKernel(kernel.name, architecture, *compiled.usage(), kernel.source, compiled.asm["ptx"])
