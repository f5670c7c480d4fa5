"""The report as text."""

from collections.abc import Iterator, Sequence

from jagfuse._report.cuda import CudaKernel
from jagfuse._report.entries import Entry
from jagfuse.ir.diagnostics import Kernel


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)


def facts(entry: Entry) -> Iterator[tuple[str, str]]:
    """What the text and the page both say under the source lines."""
    if change := entry.finding.change:
        yield "before", count(change.before, "operator call") + " for each row" * change.is_per_row
        fused = f", with {count(len(entry.kernels), 'fused kernel')}" if entry.kernels and not change.tables else ""
        yield "after", count(change.after, "operator call") + " for the whole batch" * change.is_per_row + fused
    if entry.kernels:
        yield "runs in", ", ".join(f"{kernel.name} ({kernel.target})" for kernel in entry.kernels)
    if entry.finding.hint:
        yield "try", entry.finding.hint


def resources(kernel: CudaKernel) -> str:
    return f"{kernel.architecture}: {kernel.registers} registers, {kernel.spilled_bytes} bytes spilled"


def render(summary: str, entries: Sequence[Entry], kernels: Sequence[Kernel], cuda: Sequence[CudaKernel]) -> str:
    lines = [f"jagfuse: {summary}"]
    for entry in entries:
        finding = entry.finding
        lines += ["", f"{'rewritten' if entry.is_rewritten else 'left':9}  {finding.where}: {finding.reason}"]
        lines += [f"{number:9} | {line}".rstrip() for number, line in entry.source.items()]
        lines += [f"{label:>9}  {fact}" for label, fact in facts(entry)]
    lines += [""] * bool(kernels or cuda)
    lines += [f"kernel     {kernel.name} ({kernel.target})" for kernel in kernels]
    lines += [f"on CUDA    {kernel.name} for {resources(kernel)}" for kernel in cuda]
    return "\n".join(lines)
