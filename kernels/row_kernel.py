"""Describes a generated row kernel in full, source included, as text that can live in a cached graph."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from jagfuse.ir.diagnostics import Kernel, Location

TRITON_OPTIONS = {"num_stages": 1, "enable_fp_fusion": False, "debug": True, "sanitize_overflow": False}
_TRITON_TYPES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    "bool": "i1",
    "uint8": "u8",
}
_TRITON_TYPES |= {f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)}

# The launch of a phase: how many long rows can be queued, how many programs share each, and their warps.
QUEUED_ROWS, PARTS, PHASE_WARPS = 32, 128, 4

Size = int | str
"""A constant, or the name of a size parameter."""


@dataclass(frozen=True)
class Result:
    """A contiguous output. Before the launch it holds `fill`, or ends in a copy of the input numbered `copy`."""

    dtype: str
    shape: list[Size]
    fill: float | None
    copy: int | None


@dataclass(frozen=True)
class Schedule:
    """One way to run a Triton kernel."""

    source: str
    warps: int
    registers: int
    rows_per_program: int
    least_parts: int = 0
    """How many programs at least take turns at the items of the same rows, or 0 if they cannot."""
    phases: list[str] = field(default_factory=list)
    """If there are any, `source` only queues the long rows, and these then share each among many programs."""
    workspace: int = 0
    """The int64 words of the queue and the partial results."""


@dataclass(frozen=True)
class RowKernel:
    name: str
    target: str
    device: str
    source: str
    parameters: dict[str, str | None]
    """In launch order, each with its dtype if it is a pointer: the sizes, each input and its strides, the outputs."""
    unit_dims: list[int | None]
    """For each input, the dimension whose stride is compiled in as 1."""
    results: list[Result]
    rows: Size
    failures: list[list[str]]
    """The exception and message for each status from 1. Empty if the kernel reports no status."""
    schedules: list[Schedule] = field(default_factory=list)
    """For Triton: those to choose from. The first is that of `source`."""
    work_per_element: list[int] = field(default_factory=list)
    """For Triton: about how much work there is for each element of each input, which tells if tuning can pay."""
    aligned: list[str] = field(default_factory=list)
    """The strides that were traced as multiples of 16. Triton specialises on that at a launch."""
    members: list[int] = field(default_factory=list)
    """For each input: how many tensors it is a stack of, or 0. All but the first of each follow the last input."""
    lines: list[list[Any]] = field(default_factory=list)
    """For the report: the file and line of each node that it was made from."""
    on_cuda: str = ""
    """For the report: the description of the Triton kernel that would take the place of a C++ one."""

    def record(self) -> Kernel:
        lines = tuple(Location(*line) for line in self.lines)
        twins = (RowKernel.parse(self.on_cuda).record(),) if self.on_cuda else ()
        options = self.launches_of(self.schedules[0])[0].options if self.schedules else ()
        return Kernel(self.name, self.target, self.source, self.signature(), lines, twins, options=options)

    def launches_of(self, schedule: Schedule) -> list[Kernel]:
        """The schedule's first launch, and then its phases."""
        signature = (*self.signature(), *[("workspace", "*i64")] * bool(schedule.phases))
        sources = [(schedule.source, schedule.warps), *((each, PHASE_WARPS) for each in schedule.phases)]
        return [
            Kernel(self.name, self.target, source, signature, options=_options(warps, schedule.registers))
            for source, warps in sources
        ]

    def signature(self) -> tuple[tuple[str, str], ...]:
        """The Triton type of each parameter."""
        parameters = self.parameters | ({"status": "int32"} if self.failures else {}) | {"saw_long_row": "int32"}
        return tuple(
            (name, f"*{_TRITON_TYPES[dtype]}" if dtype else "i64:16" if name in self.aligned else "i64")
            for name, dtype in parameters.items()
        )

    def description(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def parse(cls, description: str) -> "RowKernel":
        fields = json.loads(description)
        fields["results"] = [Result(**each) for each in fields["results"]]
        fields["schedules"] = [Schedule(**each) for each in fields["schedules"]]
        return cls(**fields)


def _options(warps: int, registers: int) -> tuple[tuple[str, Any], ...]:
    return tuple((TRITON_OPTIONS | {"num_warps": warps, "maxnreg": registers}).items())
