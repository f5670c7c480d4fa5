"""Draws a graph as SVG, in layers from its inputs down to its result."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from html import escape

from jagfuse.ir.diagnostics import Box

MAX_BOXES = 200
_MAX_LABEL = 18
_LETTER, _PADDING, _GAP = 6.7, 14, 12
_HEIGHT, _PITCH = 19, 30
_SHRINK = 0.7  # Any smaller could not be read, so a wider picture scrolls.


def draw(boxes: Sequence[Box]) -> str:
    shown = {box.name: box for box in boxes[:MAX_BOXES]}
    inputs = {name: [source for source in box.inputs if source in shown] for name, box in shown.items()}
    depths = _depths(inputs)
    centres = _centres(shown, inputs, depths)
    left = min((centres[name] - _width(box) / 2 for name, box in shown.items()), default=0) - _GAP
    width = max((centres[name] + _width(box) / 2 for name, box in shown.items()), default=0) + _GAP - left
    height = (max(depths.values(), default=0) + 1) * _PITCH

    shapes = []
    for name, sources in inputs.items():
        for source in sources:
            x0, y0, x1, y1 = centres[source], depths[source] * _PITCH + _HEIGHT, centres[name], depths[name] * _PITCH
            shapes.append(
                f'<path d="M{x0:.0f} {y0}C{x0:.0f} {(y0 + y1) // 2} {x1:.0f} {(y0 + y1) // 2} {x1:.0f} {y1}"/>'
            )
    for name, box in shown.items():
        x, y, size = centres[name], depths[name] * _PITCH, _width(box)
        shapes.append(
            f'<g class="{box.kind}"><title>{escape(name)}</title>'
            f'<rect x="{x - size / 2:.0f}" y="{y}" width="{size:.0f}" height="{_HEIGHT}" rx="5"/>'
            f'<text x="{x:.0f}" y="{y + 13}">{escape(_label(box))}</text></g>'
        )
    note = f"<p>The first {MAX_BOXES} of {len(boxes)} nodes.</p>" if len(boxes) > MAX_BOXES else ""
    frame = f'viewBox="{left:.0f} -2 {width:.0f} {height}" '
    frame += f'style="max-width:{width:.0f}px;min-width:{width * _SHRINK:.0f}px"'
    return f'{note}<svg role="img" aria-label="a graph of {len(shown)} nodes" {frame}>{"".join(shapes)}</svg>'


def _label(box: Box) -> str:
    return box.label if len(box.label) <= _MAX_LABEL else "…" + box.label[1 - _MAX_LABEL :]


def _width(box: Box) -> float:
    return len(_label(box)) * _LETTER + _PADDING


def _depths(inputs: dict[str, list[str]]) -> dict[str, int]:
    """A node goes just above its first user, which keeps edges short."""
    depths: dict[str, int] = {}
    users = defaultdict(list)
    for name, sources in inputs.items():
        depths[name] = max((depths[source] + 1 for source in sources), default=0)
        for source in sources:
            users[source].append(name)
    for name in reversed(inputs):
        depths[name] = min((depths[user] - 1 for user in users[name]), default=depths[name])
    return depths


def _centres(boxes: dict[str, Box], inputs: dict[str, list[str]], depths: dict[str, int]) -> dict[str, float]:
    """Each layer is centred, in the order of where its inputs are."""
    centres: dict[str, float] = {}
    for depth in sorted(set(depths.values())):
        layer = [name for name in boxes if depths[name] == depth]
        layer.sort(key=lambda name: statistics.fmean([centres[source] for source in inputs[name]] or [1]))
        edge = -sum(_width(boxes[name]) + _GAP for name in layer) / 2
        for name in layer:
            centres[name] = edge + (_width(boxes[name]) + _GAP) / 2
            edge += _width(boxes[name]) + _GAP
    return centres
