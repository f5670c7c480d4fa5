"""The README's chart: the time of a call for eager, the fastest peer and jagfuse."""

from pathlib import Path

import numpy
from contest import EAGER, OURS, Result
from matplotlib.figure import Figure

PEER = "fastest peer"
COLOURS = {EAGER: "#b8b8b8", PEER: "#e69f00", OURS: "#0072b2"}


def draw(results: dict[str, Result], machine: str, path: Path) -> None:
    figure = Figure(figsize=(9, 1.3 + 0.62 * len(results)), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(results.values()):
        times = result.milliseconds
        peer = min(times.keys() - {EAGER, OURS}, key=times.__getitem__, default=None)
        for place, (role, name) in enumerate({EAGER: EAGER, PEER: peer, OURS: OURS}.items()):
            if name in times:
                bar = axes.barh(row + 0.27 * (place - 1), times[name], 0.25, color=COLOURS[role], label=role)
                figures = numpy.format_float_positional(times[name], 3, fractional=False, trim="-")
                axes.bar_label(bar, [figures + f"  {name}" * (role == PEER)], padding=3, fontsize=8)
    axes.set(xscale="log", xlabel="milliseconds a call (log scale; shorter is faster)")
    axes.set_xlim(right=axes.get_xlim()[1] * 4)  # room for the labels
    axes.set_yticks(range(len(results)), list(results))
    axes.set_title(machine, fontsize=9)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    bars = {bar.get_label(): bar for bar in axes.containers}
    figure.legend(bars.values(), bars, loc="outside upper center", ncols=3, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
