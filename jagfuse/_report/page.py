"""The report as one HTML page, with no script and nothing to fetch. All that comes from the user is escaped."""

import itertools
from collections.abc import Sequence
from html import escape

from jagfuse._report import picture, text
from jagfuse._report.cuda import CudaKernel
from jagfuse._report.entries import Entry, Graph
from jagfuse.ir.diagnostics import Kernel, Stage

_STYLE = """
:root { color-scheme: light dark; --ink: #1d2430; --faint: #626c7a; --line: #d5dae1; --paper: #fff; --well: #f5f7f9;
  --good: #0b6b50; --good-well: #dcf3ea; --slow: #8a4b08; --slow-well: #fdeed8 }
@media (prefers-color-scheme: dark) { :root { --ink: #e3e7ed; --faint: #9aa4b2; --line: #3a424e; --paper: #171b21;
  --well: #20262e; --good: #6fdcb8; --good-well: #16392f; --slow: #f3bd77; --slow-well: #40301a } }
body { margin: 0 auto; padding: 20px 28px; max-width: 1500px; font: 14px/1.45 system-ui, sans-serif;
  color: var(--ink); background: var(--paper) }
h1 { margin: 0; font-size: 22px } h1 span { margin-left: .5em; font-size: 16px; font-weight: 400; color: var(--faint) }
h2 { margin: 18px 0 10px; padding-top: 12px; border-top: 1px solid var(--line); font-size: 15px }
h3 { margin: 0 0 6px; font-size: 14px; overflow-wrap: anywhere }
p { margin: 6px 0 } pre, code, svg text { font: 12px/1.5 ui-monospace, "DejaVu Sans Mono", monospace }
pre { margin: 8px 0; padding: 8px 10px; overflow: auto; border-radius: 6px; background: var(--well) }
pre i { display: inline-block; min-width: 4.5ch; font-style: normal; color: var(--faint); user-select: none }
.graph { display: grid; grid-template-columns: minmax(0, 2fr) repeat(2, minmax(0, 1fr)); gap: 18px; align-items: start }
@media (max-width: 900px) { .graph { grid-template-columns: minmax(0, 1fr) } }
article, figure { margin: 0 0 12px; padding: 12px; border: 1px solid var(--line); border-radius: 8px }
h3 b { margin-right: 8px; padding: 2px 8px; border-radius: 10px; font-size: 12px }
.rewritten b { color: var(--good); background: var(--good-well) }
.left b { color: var(--slow); background: var(--slow-well) }
dl { display: grid; grid-template-columns: auto 1fr; gap: 2px 12px; margin: 0 } dd { margin: 0 }
dt, figcaption small { color: var(--faint) } figcaption { margin-bottom: 8px; font-weight: 600 }
figcaption small { display: block; font-weight: 400 } figure div { max-height: 640px; overflow: auto }
svg { display: block; margin: auto } svg path { fill: none; stroke: var(--faint); opacity: .55 }
svg rect { fill: var(--well); stroke: var(--line) } svg text { font-size: 11px; text-anchor: middle; fill: var(--ink) }
.value rect { fill: var(--paper); stroke: var(--faint) }
.row rect { fill: var(--slow-well); stroke: var(--slow) } .jagged rect { fill: var(--good-well); stroke: var(--good) }
summary { padding: 2px 0; cursor: pointer } details pre { max-height: 36em }
"""


def render(summary: str, graphs: Sequence[Graph], kernels: Sequence[Kernel], cuda: Sequence[CudaKernel]) -> str:
    parts = [f"<h1>jagfuse<span>{escape(summary)}</span></h1>"]
    parts += [_graph(number, graph) for number, graph in enumerate(graphs)]
    parts += ["<h2>Kernels</h2>"] * bool(kernels or cuda)
    parts += [_folded(f"{kernel.name} ({kernel.target})", kernel.source) for kernel in kernels]
    for kernel in cuda:
        parts.append(_folded(f"{kernel.name} (triton) for {text.resources(kernel)}", kernel.source))
        parts.append(_folded(f"{kernel.name} (PTX) for {kernel.architecture}", kernel.ptx))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>jagfuse report</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<style>{_STYLE}</style></head><body>\n" + "\n".join(parts) + "\n</body></html>\n"
    )


def _graph(number: int, graph: Graph) -> str:
    entries = "".join(map(_entry, graph.entries)) or "<p>It has no row loop, table group or exchange.</p>"
    stages, pictures = graph.stages[:1], ""
    stages += [after for before, after in itertools.pairwise(graph.stages) if after.code != before.code]
    if stages:
        pictures = _figure("Before", "orange runs once for each row", stages[0])
        pictures += _figure("After", "green is a jagfuse operator", stages[-1])
    titles = ["The graph as captured", *(f"The graph after the pass {stage.name}" for stage in stages[1:])]
    listings = "".join(_folded(title, stage.code) for title, stage in zip(titles, stages, strict=False))
    return f'<h2>Graph {number}</h2><section class="graph"><div>{entries}{listings}</div>{pictures}</section>'


def _entry(entry: Entry) -> str:
    verdict = "rewritten" if entry.is_rewritten else "left"
    source = "\n".join(f"<i>{number}</i>{escape(line)}" for number, line in entry.source.items())
    facts = "".join(f"<dt>{label}</dt><dd>{escape(fact)}</dd>" for label, fact in text.facts(entry))
    return (
        f'<article class="{verdict}"><h3><b>{verdict}</b>{escape(str(entry.finding.where))}</h3>'
        f"<p>{escape(entry.finding.reason)}</p>{f'<pre>{source}</pre>' if source else ''}<dl>{facts}</dl></article>"
    )


def _figure(title: str, legend: str, stage: Stage) -> str:
    caption = f"<figcaption>{title}<small>{legend}</small></figcaption>"
    return f"<figure>{caption}<div>{picture.draw(stage.boxes)}</div></figure>"


def _folded(title: str, code: str) -> str:
    return f"<details><summary>{escape(title)}</summary><pre>{escape(code)}</pre></details>"
