"""Draws a graph as SVG, in layers from its inputs down to its result."""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from html import escape

from jagfuse.ir.diagnostics import Box

MAX_BOXES, MAX_WIDTH = 200, 400
_MAX_LABEL, _MAX_OWN_INPUTS = 18, 8
_LETTER, _PADDING, _GAP = 6.7, 14, 12
_HEIGHT, _PITCH = 19, 30
_SHRINK = 0.7  # Any smaller could not be read, so in a narrow column the picture scrolls.


def draw(boxes: Sequence[Box]) -> str:
    boxes = list(_with_inputs_at_first_use(boxes))
    shown = {box.name: box for box in boxes[:MAX_BOXES]}
    inputs = {name: [source for source in box.inputs if source in shown] for name, box in shown.items()}
    places = _places(shown, inputs)
    left = min((places[name][0] - _width(box) / 2 for name, box in shown.items()), default=0) - _GAP
    width = max((places[name][0] + _width(box) / 2 for name, box in shown.items()), default=0) + _GAP - left
    height = max((top for _, top in places.values()), default=0) + _PITCH

    shapes = []
    for name, sources in inputs.items():
        for source in sources:
            (x0, top), (x1, y1) = places[source], places[name]
            y0 = top + _HEIGHT
            shapes.append(
                f'<path d="M{x0:.0f} {y0}C{x0:.0f} {(y0 + y1) // 2} {x1:.0f} {(y0 + y1) // 2} {x1:.0f} {y1}"/>'
            )
    for name, box in shown.items():
        (x, y), size = places[name], _width(box)
        shapes.append(
            f'<g class="{box.kind}"><title>{escape(name)}</title>'
            f'<rect x="{x - size / 2:.0f}" y="{y}" width="{size:.0f}" height="{_HEIGHT}" rx="5"/>'
            f'<text x="{x:.0f}" y="{y + 13}">{escape(_label(box))}</text></g>'
        )
    note = f"<p>The first {MAX_BOXES} of {len(boxes)} nodes.</p>" if len(boxes) > MAX_BOXES else ""
    frame = f'viewBox="{left:.0f} -2 {width:.0f} {height}" '
    frame += f'style="max-width:{width:.0f}px;min-width:{width * _SHRINK:.0f}px"'
    return f'{note}<svg role="img" aria-label="a graph of {len(shown)} nodes" {frame}>{"".join(shapes)}</svg>'


def _with_inputs_at_first_use(boxes: Sequence[Box]) -> Iterator[Box]:
    """Hundreds of tables must not crowd out the calls, so the many inputs that one call alone reads share a box."""
    waiting = {box.name: box for box in boxes if box.kind == "value" and not box.inputs}
    readers = Counter(source for box in boxes for source in box.inputs)
    for box in [box for box in boxes if box.name not in waiting]:
        own = {source for source in box.inputs if source in waiting and readers[source] == 1}
        if len(own) > _MAX_OWN_INPUTS:
            yield (shared := Box(f"inputs of {box.name}", f"{len(own)} inputs", "value", ()))
            box = box._replace(inputs=(shared.name, *(source for source in box.inputs if source not in own)))
        yield from (waiting.pop(source) for source in box.inputs if source in waiting)
        yield box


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


def _places(boxes: dict[str, Box], inputs: dict[str, list[str]]) -> dict[str, tuple[float, int]]:
    """The middle of each box's top edge. A layer is centred, in the order of where its inputs are."""
    depths, tops = _depths(inputs), itertools.count(0, _PITCH)
    places: dict[str, tuple[float, int]] = {}
    for depth in sorted(set(depths.values())):
        layer = [box for name, box in boxes.items() if depths[name] == depth]
        layer.sort(key=lambda box: statistics.fmean([places[source][0] for source in inputs[box.name]] or [1]))
        for line, top in zip(_wrapped(layer), tops, strict=False):
            edge = -_length(line) / 2
            for box in line:
                places[box.name] = edge + _length([box]) / 2, top
                edge += _length([box])
    return places


def _wrapped(layer: Sequence[Box]) -> list[list[Box]]:
    lines: list[list[Box]] = [[]]
    for box in layer:
        if _length([*lines[-1], box]) > MAX_WIDTH - _GAP:
            lines.append([])
        lines[-1].append(box)
    return lines


def _length(line: Sequence[Box]) -> float:
    return sum(_width(box) + _GAP for box in line)
