"""Reads and writes through views, for all rows at once.

A view's terms are peeled off as cheaply as they can be. Fixed ones become slices of the data. One that
counts through a loop, or through the pieces of a split, moves that axis to the front. The rest are indices.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import sympy
import torch
from torch import Tensor

from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.jagged import ops
from jagfuse.ir.reductions import accumulator
from jagfuse.ir.symbols import is_one, same
from jagfuse.passes.batching.levels import Level, deepest
from jagfuse.passes.batching.scalars import Scalars
from jagfuse.passes.batching.views import ONE, Frame, Shape, Storage, Term, View

Labels = list[int | None]


@dataclass(frozen=True)
class Access:
    view: View
    level: Level
    kind: str
    """One of "read", "write" and "add"."""
    value: View | None = None


@dataclass
class _Place:
    """A storage's data, part of the way to what a view shows. Peeled axes stay, with size 1."""

    data: Tensor
    level: Level
    terms: dict[int, Term]
    lanes: dict[int, int] = field(default_factory=dict)
    """The view's dimension for each axis that it takes as it is."""
    undo: list[Callable[[Tensor], Tensor]] = field(default_factory=list)

    def slice(self, axis: int, start: int, count: int, step: int) -> None:
        whole = self.data
        if not (same(start, 0) and same(count, whole.shape[axis + 1])):
            bounds = (axis + 1, start, start + (count - 1) * step + 1, step)
            self.data = torch.ops.aten.slice.Tensor(whole, *bounds)
            self.undo.append(lambda part: torch.slice_scatter(whole, part, *bounds))

    def descend(self, axis: int, level: Level) -> None:
        """Makes the elements of `level` out of those of dimension 0 and `axis` together."""
        before = self.data
        moved = before.unsqueeze(axis + 2).movedim(axis + 1, 1)
        self.data, self.level = moved.reshape(level.size, *moved.shape[2:]), level
        self.undo.append(lambda part: part.reshape(moved.shape).movedim(1, axis + 1).squeeze(axis + 2))


class Memory(Scalars):
    accesses: list[Access]

    def frame(self, shape: Shape, scope: Level, last: Sequence[int] = ()) -> Frame:
        """Ragged dimensions nest from left to right, but for those in `last`."""
        levels: dict[int, Level] = {}
        bottom = scope
        for dim in sorted(range(len(shape)), key=lambda dim: dim in last):
            if self.varies(shape[dim]):
                bottom = levels[dim] = bottom.child(self.on(shape[dim], bottom))
        return Frame(scope, shape, levels)

    def scope_of(self, views: Iterable[View]) -> Level:
        levels = [self.root]
        for view in views:
            indices = (term.index for term in view.terms if term.index)
            starts = (term.start for term in view.terms)
            levels += [view.storage.frame.scope, self.scope([*starts, *view.shape]), self.scope_of(indices)]
        return deepest(levels)

    def wrap(self, data: Tensor, frame: Frame) -> View:
        """A new tensor. Its dense sizes are those of `data`."""
        shape = tuple(frame.shape[dim] if dim in frame.levels else size for dim, size in enumerate(_shape(data)[1:]))
        return Storage(Frame(frame.scope, shape, frame.levels), data, self.level).whole()

    def dense_shape(self, frame: Frame) -> list[int]:
        return [
            frame.bottom.size,
            *(1 if dim in frame.levels else self.number(size) for dim, size in enumerate(frame.shape)),
        ]

    def read(self, view: View, frame: Frame) -> Tensor:
        """The data of `view`, whose ragged sizes are those of `frame`."""
        data = self._read(view, frame)
        shape = self.dense_shape(Frame(frame.scope, view.shape, frame.levels))
        return data if all(map(same, data.shape, shape)) else data.expand(shape)

    def _read(self, view: View, frame: Frame) -> Tensor:
        """As `read`, but broadcast dimensions keep size 1."""
        for source, version in view.storage.borrowed:
            if source.version != version:
                raise Declined("a reshaped view is read after the tensor under it was changed", "take the view later")
        self.accesses.append(Access(view, frame.scope, "read"))
        view = self._turned_to(frame, view)
        place = self._peel(view, frame)
        data, level = place.data, place.level
        if level.depth > view.storage.frame.bottom.depth:
            data = ops.rows(data)
        labels: Labels = [place.lanes.get(axis) for axis in range(data.dim() - 1)]
        if place.terms:
            walked = [level for dim, level in frame.levels.items() if view.moves_along(dim)]
            level = deepest([self.scope_of([view]), *walked])
            level = frame.bottom if any(term.index for term in view.terms) else level
            indices, order, labels = self._indices(view, frame, place, level)
            data = ops.take(_fronted(data, order), indices)
        return frame.bottom.lift(_arranged(data, labels, view.rank), level)

    def _turned_to(self, frame: Frame, view: View) -> View:
        """`view` of a copy that has its pairs column by column, if that is how `frame` takes them."""
        own = view.storage.frame
        if (
            len(own.levels) != 2
            or own.scope is not frame.scope
            or not all(view.terms[axis].is_plain for axis in own.levels)
        ):
            return view
        (first, rows), (second, pairs) = own.levels.items()
        if [view.terms[second].dim, view.terms[first].dim] != [*frame.levels][:2]:
            return view
        columns, turned = [*frame.levels.values()][:2]
        is_rectangle = pairs.counts is rows.lift(columns.counts, own.scope)
        if not (is_rectangle and turned.counts is columns.lift(rows.counts, own.scope)):
            return view
        data = ops.transposed(view.storage.data, turned.counts, rows.counts, columns.counts, pairs.counts, turned.size)
        return replace(
            view, storage=Storage(Frame(own.scope, own.shape, {second: columns, first: turned}), data, self.level)
        )

    def write(self, view: View, value: View, accumulate: bool = False) -> None:
        """`view.copy_(value)` or `view.add_(value)`, for a `value` of the same shape and dtype."""
        storage = view.storage
        if storage.borrowed:
            raise Declined("the loop writes through a reshaped, merged or carried tensor", "index the original tensor")
        if any(size != 1 and not view.moves_along(dim) for dim, size in enumerate(view.shape)):
            raise Declined("the loop writes through an expanded tensor")
        if storage.frame.scope is not storage.owner:
            private = self.frame(storage.frame.shape, storage.owner)
            storage.data, storage.frame = self.read(storage.whole(), private), private
        frame = self.frame(view.shape, self.level)
        values = self.read(value, frame)
        self.accesses.append(Access(view, self.level, "add" if accumulate else "write", value))
        place = self._peel(view, frame)
        if place.terms or place.level is not frame.bottom:
            indices, order, labels = self._indices(view, frame, place, frame.bottom)
            base, values = _fronted(place.data, order), _labelled(values, labels)
            wide = accumulator(base.dtype) if accumulate else base.dtype
            result = ops.put(base.to(wide), indices, values.to(wide), accumulate).to(base.dtype)
            result = result if 0 in order else result.unsqueeze(0)
            data = result.movedim(tuple(range(len(order) + (0 not in order))), tuple(dict.fromkeys([0, *order])))
        else:
            data = _labelled(values, [place.lanes.get(axis) for axis in range(len(view.terms))])
            data = place.data + data if accumulate else data
        for undo in reversed(place.undo):
            data = undo(data)
        storage.data, storage.version = data, storage.version + 1

    def _peel(self, view: View, frame: Frame) -> _Place:
        own = view.storage.frame
        place = _Place(view.storage.data, own.bottom, dict(enumerate(view.terms)))
        aligned = all(
            view.terms[axis].is_plain and frame.levels.get(view.terms[axis].dim) is level  # type: ignore[arg-type]
            for axis, level in own.levels.items()
        )
        for axis, term in enumerate(view.terms):
            if axis in own.levels:
                if aligned:
                    del place.terms[axis]
            elif term.index is None and term.dim not in frame.levels:
                count = ONE if term.dim is None else view.shape[term.dim]
                whole = term.is_plain and count == own.shape[axis]
                if whole or (self.is_fixed(term.start) and self.is_fixed(count) and term.step > 0):
                    if not whole:
                        place.slice(axis, self.number(term.start), self.number(count), term.step)
                    place.lanes |= {} if term.dim is None else {axis: term.dim}
                    del place.terms[axis]
        while not own.levels and any(self._descend(place, axis, frame) for axis in list(place.terms)):
            pass
        return place

    def _descend(self, place: _Place, axis: int, frame: Frame) -> bool:
        term = place.terms[axis]
        if term.index is not None:
            return False
        if term.dim in frame.levels:
            level = frame.levels[term.dim]
            if place.level is not self.root or term.step != 1 or not same(place.data.shape[axis + 1], level.size):
                return False
            if self.on(term.start, frame.scope) is not level.starts:
                return False
        else:
            loops = [symbol for symbol in term.start.free_symbols if symbol in self.loops]
            if term.dim is not None or len(loops) != 1:
                return False
            level, slope = self.loops[loops[0]], term.start.coeff(loops[0])
            first = term.start - slope * loops[0]
            if not (level.is_uniform and level.parent is place.level and slope.is_Integer and slope > 0):
                return False
            if not (self.is_fixed(first) and self.is_below(term.start, _shape(place.data)[axis + 1])):
                return False
            place.slice(axis, self.number(first), level.counts, int(slope))
        place.descend(axis, level)
        del place.terms[axis]
        return True

    def _indices(self, view: View, frame: Frame, place: _Place, level: Level) -> tuple[list[Tensor], list[int], Labels]:
        """Indices on `level`, the dimensions of the data that they index, and the view's dimensions in the result."""
        own = view.storage.frame
        along = {axis: self._along(term, view, frame, level) for axis, term in place.terms.items()}
        ragged = [axis for axis in own.levels if axis in along]
        indices = {axis + 1: index for axis, index in along.items() if axis not in ragged}
        if ragged or place.level is not self.root or not indices:
            first = own.scope if ragged else place.level
            number = _column(level.lift(first.numbers, first), view.rank)
            for axis in ragged:
                child = own.levels[axis]
                starts = _column(level.lift(child.starts, first), view.rank) if child.parent is first else None
                number = (ops.take(child.starts, [number]) if starts is None else starts) + along[axis]
            indices = {0: number, **indices}
        common = torch.broadcast_tensors(*indices.values())
        labels: Labels = [dim for dim in range(view.rank) if not is_one(common[0].shape[dim + 1])]
        tensors = [_labelled(index, labels) for index in common]
        others = [place.lanes.get(axis) for axis in range(len(view.terms)) if axis + 1 not in indices]
        return tensors, list(indices), labels + others

    def _along(self, term: Term, view: View, frame: Frame, level: Level) -> Tensor:
        if term.index is not None:
            position = self._read(term.index, frame).long()
        elif term.dim is None:
            return _column(self.on(term.start, level), view.rank)
        else:
            position = self.position(frame, view.shape, term.dim, level)
        position = position if term.step == 1 else position * term.step
        return position if term.start == 0 else _column(self.on(term.start, level), view.rank) + position

    def position(self, frame: Frame, shape: Shape, dim: int, level: Level) -> Tensor:
        """Data on `level` that counts along `dim`, and has size 1 elsewhere."""
        if dim in frame.levels:
            return _column(level.lift(frame.levels[dim].positions, frame.levels[dim]), len(shape))
        counting = torch.arange(self.number(shape[dim]), device=level.device)
        return level.lift(_arranged(counting.unsqueeze(0), [dim], len(shape)), self.root)


def _shape(data: Tensor) -> Shape:
    return tuple(map(sympy.sympify, data.shape))


def _column(vector: Tensor, rank: int) -> Tensor:
    return _arranged(vector, [], rank)


def _fronted(data: Tensor, dims: list[int]) -> Tensor:
    """`data` with `dims` first. Dimension 0 has size 1 if it is not among them, and is dropped."""
    order = list(dict.fromkeys([0, *dims, *range(data.dim())]))
    data = data if order == sorted(order) else data.permute(order)
    return data if 0 in dims else data.squeeze(0)


def _arranged(data: Tensor, labels: Labels, rank: int) -> Tensor:
    """Puts dimension `k + 1` at `labels[k] + 1` of `rank + 1`. Unlabelled and new dimensions have size 1."""
    places = sorted((label, dim) for dim, label in enumerate(labels, 1) if label is not None)
    if len(labels) == rank and all(label + 1 == dim for label, dim in places):
        return data
    unlabelled = [dim for dim, label in enumerate(labels, 1) if label is None]
    order = [0, *(dim for _, dim in places), *unlabelled]
    data = data if order == sorted(order) else data.permute(order)
    data = data.squeeze(tuple(range(len(places) + 1, data.dim()))) if unlabelled else data
    for dim in range(rank):
        data = data if dim in labels else data.unsqueeze(dim + 1)
    return data


def _labelled(data: Tensor, labels: Labels) -> Tensor:
    """The inverse of `_arranged`."""
    return _arranged(data, [labels.index(dim) if dim in labels else None for dim in range(data.dim() - 1)], len(labels))
