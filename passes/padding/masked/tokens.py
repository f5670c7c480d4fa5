"""The live positions of a padded batch, at run time."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.jagged import ops
from jagfuse.ir.symbols import expression
from jagfuse.passes.padding.masked.axes import PLACE, ROW, Factors, Layout, as_size
from jagfuse.passes.padding.masked.masks import Dense, Reason
from jagfuse.passes.padding.masked.values import Value

aten = torch.ops.aten

Reasons = frozenset[Reason]


def live_for(reasons: Reasons, layout: Layout, dense: Dense) -> Tensor:
    """More reasons never give fewer positions."""
    ordered = sorted(reasons)
    live = functools.reduce(torch.logical_or, (reason.live(dense) for reason in ordered))
    for reason in ordered:
        live = reason.closed(live, dense)
    return live.expand(*map(as_size, layout.sizes[:2]))


@dataclass(frozen=True)
class Windowed(Reason):
    """What `reasons` make live in `window`, a slice of the places, which has `layout`."""

    window: Value
    layout: Layout
    reasons: Reasons

    def live(self, dense: Dense) -> Tensor:
        inside, places = (
            live_for(self.reasons, self.layout, dense),
            self.window["self"].tensor.shape[self.window["dim"]],
        )
        return inside.new_zeros(inside.shape[0], places).slice_scatter(
            inside, 1, self.window["start"], self.window["end"]
        )


class Tokens:
    """The positions at which `live`, `[rows, places]`, holds. They are numbered row by row."""

    def __init__(self, live: Tensor, count: Any = None) -> None:
        self.live, self.lengths = live, live.sum(1)
        self.sizes = tuple(map(expression, live.shape))
        self.count = ops.total(self.lengths) if count is None else count

    @functools.cached_property
    def _positions(self) -> Tensor:
        return aten.nonzero_static(self.live, size=self.count)

    @functools.cached_property
    def rows(self) -> Tensor:
        return self._positions[:, 0].clone()

    @functools.cached_property
    def places(self) -> Tensor:
        return self._positions[:, 1].clone()

    @functools.cached_property
    def numbers(self) -> Tensor:
        """`[rows, places]`: the number of each live position."""
        return self.live.cumsum(1) + (self.lengths.cumsum(0) - self.lengths - 1).unsqueeze(1)

    def gathered(self, tensor: Tensor, factors: Factors, learns: bool) -> Tensor:
        """`[count, *lanes]`, of a dense tensor. Inductor fuses plain indexing, but is slow at its gradient."""
        sizes = factors.whole
        data, indices = factors.to_front(tensor, sizes), [self.rows if kind == ROW else self.places for kind in sizes]
        return ops.take(data, indices) if learns else data[tuple(indices)]

    def scattered(self, items: Tensor, factors: Factors, fill: float) -> Tensor:
        """A dense tensor, with `fill` at the other positions."""
        grid = items.new_full((*self.live.shape, *items.shape[1:]), fill)
        return from_grid(ops.put(grid, [self.rows, self.places], items, False), factors)


def from_grid(grid: Tensor, factors: Factors) -> Tensor:
    """`[rows, places, *lanes]` in the shape of `factors`, which has no axis for a single row."""
    return factors.from_front(grid, [ROW, PLACE]) if ROW in factors.whole else factors.from_front(grid[0], [PLACE])
