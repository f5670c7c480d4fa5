"""Readers that index: `x[:, 0]`, `x[rows, last]`, `x.gather(1, last)` and `x[mask]`.

The same index, on a grid of numbers, says which positions are live and later which tokens to take.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from jagfuse.ir.jagged import ops
from jagfuse.passes.padding.masked.axes import NOWHERE, Axis, Factors, Layout, as_size, quotient
from jagfuse.passes.padding.masked.masks import Dense, Differs, Mask, Reason, first_lane
from jagfuse.passes.padding.masked.reader import Reader, Source
from jagfuse.passes.padding.masked.tokens import from_grid
from jagfuse.passes.padding.masked.values import Value

aten = torch.ops.aten

VIEWS = (aten.select, aten.slice)
_PICKS = (*VIEWS, aten.index, aten.index_select, aten.gather)


@dataclass(frozen=True)
class Picked(Reason):
    """The positions that `value` picks. The first `depth` dimensions of its operand have `layout`, and no lanes."""

    value: Value
    layout: Layout
    depth: int

    @property
    def mask(self) -> Value | None:
        first = self.value["indices"][0] if self.value.family is aten.index else None
        return first if first and first.tensor.dtype == torch.bool else None

    def live(self, dense: Dense) -> Tensor:
        if self.mask:
            return Differs(Mask(self.mask, self.layout.as_keys()), 0).live(dense)
        rows, places = map(as_size, self.layout.sizes[:2])
        positions = torch.arange(rows * places, device=self.value.tensor.device)
        picked = self.picks(positions.view(rows, places), dense).flatten()
        return torch.zeros_like(positions, dtype=torch.bool).index_fill(0, picked, True).view(rows, places)

    def arranged(self, grid: Tensor) -> Tensor:
        """`[rows, places]`, in the shape of those dimensions."""
        return from_grid(grid, Factors(self.value["self"].shape[: self.depth], self.layout))

    def picks(self, grid: Tensor, dense: Dense) -> Tensor:
        """What the call picks from `[rows, places]`."""
        value, grid = self.value, self.arranged(grid)
        if value.family in VIEWS:
            return value.apply({**value.arguments, "self": grid, "dim": _dim(value)})
        given = self._indices(grid, dense)
        # A dimension with no index is taken whole. If it is the first, it comes before all those of the index.
        after = given[1].dim() - (value.family is aten.gather) if 1 in given else 0
        wholes = [torch.arange(size, device=grid.device) for size in grid.shape]
        wholes[0] = wholes[0].view(-1, *[1] * after)
        indices = torch.broadcast_tensors(*(given.get(dim, whole).long() for dim, whole in enumerate(wholes)))
        return ops.take(grid, [each.flatten() for each in indices]).view(indices[0].shape)

    def _indices(self, grid: Tensor, dense: Dense) -> dict[int, Tensor]:
        value = self.value
        if value.family is aten.gather:
            return {_dim(value): first_lane(dense(value["index"]), self.depth)}
        if value.family is aten.index_select:
            return {_dim(value): dense(value["index"]).view(-1, *[1] * (self.depth - 1 - _dim(value)))}
        given = {dim: dense(index).to(grid.device) for dim, index in enumerate(value["indices"]) if index}
        return {dim: torch.where(index < 0, index + grid.shape[dim], index) for dim, index in given.items()}


@dataclass
class Picking(Reader):
    picked: Picked

    def read(self, source: Source) -> Tensor:
        (items, tokens), mask = source.items(self.operand), self.picked.mask
        if mask:
            numbers = source.selected(self.value, self.picked.arranged(tokens.numbers), source.dense(mask))
        else:
            numbers = self.picked.picks(tokens.numbers, source.dense)
        return ops.take(items, [numbers.flatten()]).reshape(self.value.tensor.shape)


def picking(value: Value, operand: Value, layout: Layout) -> Reader | None:
    if value.family not in _PICKS or operand is not value["self"]:
        return None
    trailing = -1 - max(axis.dim for axis in layout if axis.varies)
    depth = len(operand.shape) - trailing
    if depth > 2 or quotient(math.prod(operand.shape[:depth]), math.prod(layout.sizes)) != 1:
        return None
    if any(each.is_computed for each in value.operands[1:]) or not _picks_positions(value, depth):
        return None
    leading = Layout(*(axis._replace(dim=axis.dim + trailing) if axis.varies else NOWHERE for axis in layout))
    picked = Picked(value, leading, depth)
    return Picking(value, operand, layout, frozenset([picked]), picked, shows_padding=bool(picked.mask))


def _dim(value: Value) -> int:
    return value["dim"] % len(value["self"].shape)


def _picks_positions(value: Value, depth: int) -> bool:
    """Whether it indexes the first `depth` dimensions, and takes the others whole."""
    shape = value["self"].shape
    if value.family is aten.index:
        *others, last = indices = value["indices"]
        if last and last.tensor.dtype == torch.bool:
            return not others and last.shape == shape[:depth]
        are_integers = all(each.tensor.dtype in (torch.int32, torch.int64) for each in indices if each)
        return len(indices) == depth and bool(last) and are_integers
    if (dim := _dim(value)) >= depth:
        return False
    if value.family is aten.gather:
        index = value["index"]
        own = Layout(NOWHERE, *(Axis(each - len(shape), index.shape[each]) for each in range(depth)))
        is_whole = all(index.shape[each] == size for each, size in enumerate(shape) if each != dim)
        return is_whole and not value["sparse_grad"] and not Mask(index, own).has_lanes()
    if value.family is aten.index_select:
        return len(value["index"].shape) == 1
    return len(value.operands) == 1 and (value.family is aten.select or value.shape[dim] == 1)
