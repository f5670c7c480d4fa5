"""Joins each finding to the user's lines and to the kernels that run it."""

import ast
import functools
import linecache
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jagfuse.ir.diagnostics import Finding, Journal, Kernel, Location, Stage

MAX_SOURCE_LINES = 30


@dataclass(frozen=True)
class Entry:
    finding: Finding
    is_rewritten: bool
    source: dict[int, str]
    """By line number. Empty for code that has no file, such as that from `exec`."""
    kernels: list[Kernel]


@dataclass(frozen=True)
class Graph:
    entries: list[Entry]
    stages: list[Stage]


def entries_of(journal: Journal, kernels: Sequence[Kernel], retry_cause: str | None) -> list[Entry]:
    rewrites = list(dict.fromkeys(journal.rewrites))
    left = list(journal.declined)
    if retry_cause is not None:
        reason = f"it ran as written on this input, because {retry_cause}"
        left += [replace(finding, reason=reason, hint="", change=None) for finding in rewrites]
    entries = [Entry(each, True, source_at(each.where), _kernels_of(each, rewrites, kernels)) for each in rewrites]
    return entries + [Entry(each, False, source_at(each.where), []) for each in left]


def _kernels_of(finding: Finding, rewrites: Sequence[Finding], kernels: Sequence[Kernel]) -> list[Kernel]:
    if finding.change is None or not finding.change.after or finding.pass_name == "exchanges":
        return []
    if finding.change.tables:
        return [kernel for kernel in kernels if kernel.tables and kernel.tables <= finding.change.tables]
    if own := [kernel for kernel in kernels if finding.change.lines.intersection(kernel.lines)]:
        return own
    # A kernel from the disk cache carries the lines of whichever code first made the same graph.
    taken = {line for each in rewrites if each.change for line in each.change.lines}
    return [kernel for kernel in kernels if kernel.lines and taken.isdisjoint(kernel.lines)]


def source_at(where: Location) -> dict[int, str]:
    """The whole of the loop or simple statement at a line."""
    lines = linecache.getlines(where.file)
    spans = [span for span in _spans("".join(lines)) if span[0] <= where.line <= span[1]]
    first, last = min(spans, key=lambda span: span[1] - span[0], default=(where.line, where.line))
    shown = lines[max(first - 1, 0) : min(last, first + MAX_SOURCE_LINES - 1)]
    return dict(enumerate(textwrap.dedent("".join(shown)).split("\n")[: len(shown)], first))


@functools.lru_cache(16)
def _spans(source: str) -> list[tuple[int, int]]:
    try:
        statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    except (SyntaxError, ValueError):
        return []
    shown = [node for node in statements if isinstance(node, ast.For | ast.While) or not hasattr(node, "body")]
    return [(node.lineno, node.end_lineno or node.lineno) for node in shown]
