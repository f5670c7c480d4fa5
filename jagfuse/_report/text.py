"""The report as text."""

from collections import Counter
from collections.abc import Iterator, Sequence

from jagfuse._report.cuda import CudaKernel
from jagfuse._report.entries import Entry
from jagfuse.ir.diagnostics import Kernel


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)


def facts(entry: Entry) -> Iterator[tuple[str, str]]:
    """What the text and the page both say under the source lines."""
    if change := entry.finding.change:
        if change.before:  # A loop may only pass its rows on.
            yield "before", count(change.before, "operator call") + " for each row" * change.is_per_row
        kernels = count(len(_named(entry.kernels)), "fused kernel")
        fused = f", with {kernels}" if entry.kernels and not change.tables else ""
        yield "after", count(change.after, "operator call") + " for the whole batch" * change.is_per_row + fused
    if entry.kernels:
        yield "runs in", ", ".join(_named(entry.kernels))
    if entry.finding.hint:
        yield "try", entry.finding.hint


def _named(kernels: Sequence[Kernel]) -> list[str]:
    """Code that is compiled again for other sizes gives a kernel another version."""
    versions = Counter((kernel.name, kernel.target, kernel.lines, kernel.tables) for kernel in kernels)
    return [f"{name} ({target}{f', {n} versions' * (n > 1)})" for (name, target, *_), n in versions.items()]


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
    lines += [f"kernel     {name}" for name in _named(kernels)]
    lines += [f"on CUDA    {kernel.name} for {resources(kernel)}" for kernel in cuda]
    return "\n".join(lines)
