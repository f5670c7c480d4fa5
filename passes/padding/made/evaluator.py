"""Operators on a padded tensor that is held as its items and its fill. The padding pass drives this."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from jagfuse.ir import body_ops
from jagfuse.ir.calls import call_of, part
from jagfuse.ir.compat.trees import tree_leaves, tree_map_only
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.effects import name_of, storages
from jagfuse.ir.modes import mode_of
from jagfuse.ir.reductions import REDUCTIONS, accumulator
from jagfuse.ir.symbols import expression, fake, is_one, same
from jagfuse.passes.batching import control
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.loops import PADDING, Padding, declining, stand_in
from jagfuse.passes.batching.rules import decompose, rule_for
from jagfuse.passes.batching.rules.reductions import dims_of
from jagfuse.passes.batching.tape import Step, Tape
from jagfuse.passes.batching.views import ONE, ZERO, Frame, View
from jagfuse.passes.padding.made.masks import Mask, original
from jagfuse.passes.shared.emit import Emitter, autocast_at
from jagfuse.passes.shared.nodes import is_plain, is_write, means_the_same_in

aten = torch.ops.aten

_KINDS = {
    aten.sum: "sum",
    aten.amax: "amax",
    aten.amin: "amin",
    aten.max: "max",
    aten.min: "min",
    body_ops.largest: "amax",
}
_RESHAPES = (aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze)


@dataclass(frozen=True)
class Padded:
    """One row of it, with size 1 in `row_dim`. In `item_dim`, `items` has the row's length and `fill` has size 1."""

    items: View
    fill: View
    row_dim: int
    item_dim: int

    def map(self, function: Callable[[View], View]) -> "Padded":
        return replace(self, items=function(self.items), fill=function(self.fill))

    @property
    def count(self) -> Any:
        """The number of items in the row."""
        return self.items.shape[self.item_dim]


class Evaluator:
    def __init__(
        self, emitter: Emitter, first: fx.Node, masks: Mapping[fx.Node, Mask], changed: Set[int], changing: Set[int]
    ) -> None:
        """`first` fills a padded tensor. Other nodes write to the storages `changed`, and after it to `changing`."""
        self._emitter, self._masks, self._changed, self._changing = emitter, masks, changed, changing
        grid, row_dim = fake(first), first.meta[PADDING].row_dim
        self._batch, self._mode = Batch(grid.device, emitter), mode_of(first)
        self._rows, self._length = grid.shape[row_dim], grid.shape[1 - row_dim]
        self._counts: dict[fx.Node, Any] = {}
        """The name of the row's length in each padded tensor, by the node that the lengths came from."""
        self._learns = False
        self.padded: dict[fx.Node, Padded] = {}
        self.results: dict[fx.Node, Tensor] = {}
        """For each node that reduces the padding away, what it is instead."""
        self.refused: list[fx.Node] = []
        self.pairs: dict[fx.Node, Sequence[Any]] = {}

    def add_source(self, write: fx.Node, padding: Padding, fill: float) -> None:
        batch, grid, item_dim = self._batch, fake(write), 1 - padding.row_dim
        with self._emitter.before(write):
            items, lengths = (self._emitter.tensor(node) for node in (padding.items, padding.lengths))
            rows = batch.root.child(lengths.shape[0])
            batch.enter(rows)
            self._index = batch.name(rows, rows.positions)
            batch.loops[self._index], batch.loop_counts[self._index] = rows, expression(rows.size)
            count = self._counts[original(padding.lengths)] = batch.counted(batch.name(rows, lengths))
            frame = Frame(rows, (count,) * 2, {item_dim: rows.child(lengths, items.shape[0])})
            view = batch.wrap(items[:, None, None], frame)
            fills = batch.full(view.resized(item_dim, ONE).shape, fill, grid.dtype)
        self.padded[call_of(write)["self"]] = Padded(view, fills, padding.row_dim, item_dim)

    def evaluate(self, node: fx.Node, place: fx.Node) -> None:
        """New nodes go before `place`, which is later than `node` only for a mask made before the items were."""
        call = call_of(node)
        is_part = call.op is part and call["parts"] in self.pairs
        if not (is_part or node in self._masks or any(source in self.padded for source in node.all_input_nodes)):
            return
        try:
            with declining():
                if is_part:
                    value = self.pairs[call["parts"]][call["place"]]
                else:
                    self._check(node)
                    value = self._mask(node, place) if node in self._masks else self._run(node, place)
                if place is node or isinstance(value, Padded):
                    self._define(node, value)
        except Declined:
            self.refused.append(node)

    def _check(self, node: fx.Node) -> None:
        """The emitter computes equal things once, and reads a view only when its values are needed.

        So what `node` reads must not change, and all work must be in one gradient mode.
        """
        if call_of(node).steps is None or is_write(node):
            _refuse(name_of(node))
        if not means_the_same_in(self._mode._replace(autocast=mode_of(node).autocast), node):
            _refuse("a change of gradient mode")
        if any(self._changing & storages(source) for source in node.all_input_nodes):
            _refuse("a change in place")
        if any(map(_is_an_expanded_leaf, node.all_input_nodes)):
            _refuse("a tensor that has its own gradient in the padding")

    def _mask(self, node: fx.Node, place: fx.Node) -> Padded:
        batch, value, (limits, row_dim, item_dim, on_items) = self._batch, fake(node), self._masks[node]

        def agrees(limit: Tensor, count: Tensor, spare: Tensor) -> Tensor:
            return (limit == count) | ((spare == 0) & (limit > count))

        with self._emitter.before(place):
            if (count := self._counts.get(original(limits))) is None:
                *_, count = self._counts.values()
                limit = self._row_of(batch.shared(self._emitter.tensor(limits)), value.dim(), row_dim, item_dim)
                same_items = batch.map(agrees, limit, batch.scalar(count), self._spare(count))
                batch.require_all(same_items, "AssumptionFailed", "a mask does not mark the items that were padded")
            shape = tuple(
                ONE if dim in (row_dim, item_dim) else expression(size) for dim, size in enumerate(value.shape)
            )
            items, fill = (batch.full(shape, truth, torch.bool) for truth in (on_items, not on_items))
            items = batch.expand(items, (*shape[:item_dim], count, *shape[item_dim + 1 :]))
        return Padded(items, fill, row_dim, item_dim)

    def _spare(self, count: Any) -> View:
        """How many places of the row are padding."""
        batch = self._batch
        return batch.map(torch.sub, batch.scalar(expression(self._length)), batch.scalar(count))

    def _for_the_fill(self, view: View, value: Padded) -> View:
        """A row with no padding has a fill all the same, and zero times an infinite slope there would be NaN.

        So in such a row, no gradient passes from the fill's arithmetic to `view`, or the other way.
        """
        if not (self._learns and view.dtype.is_floating_point):
            return view
        return self._batch.map(lambda data, spare: torch.where(spare > 0, data, 0), view, self._spare(value.count))

    def _define(self, node: fx.Node, value: Any) -> None:
        if isinstance(value, Padded):
            if self._changed & storages(node):
                _refuse("a change in place")
            self.padded[node] = value
        elif isinstance(value, Tensor):
            self.results[node] = value
        elif isinstance(value, tuple | list) and all(call_of(user).op is part for user in node.users):
            self.pairs[node] = value
        else:
            _refuse(name_of(node))

    def _run(self, node: fx.Node, place: fx.Node) -> Any:
        traced = {source: stand_in(fake(source)) for source in node.all_input_nodes}
        args, kwargs = fx.map_arg((node.args, node.kwargs), traced.__getitem__)
        function: Any = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
        with autocast_at(node), Tape(decompose) as tape:
            result = function(*args, **kwargs)
        self._learns = any(each.requires_grad for each in tree_leaves(fake(node)) if isinstance(each, Tensor))
        with self._emitter.before(place):
            values: dict[int, Any] = {
                id(tensor): self.padded.get(source) or self._batch.shared(self._emitter.tensor(source))
                for source, tensor in traced.items()
                if isinstance(tensor, Tensor)
            }

            def value_of(tensor: Tensor) -> Any:
                return values[id(tensor)]

            for step in tape.steps:
                args, kwargs = tree_map_only(Tensor, value_of, (step.args, step.kwargs))
                outputs = self._step(step, args, kwargs)
                if isinstance(outputs, Padded):
                    self._check_extent(outputs, step.result)
                values |= {
                    id(old): new for old, new in zip(tree_leaves(step.result), tree_leaves(outputs), strict=True)
                }
            return tree_map_only(Tensor, lambda tensor: self._finished(values[id(tensor)], tensor.device), result)

    def _check_extent(self, value: Padded, result: Tensor) -> None:
        """One row, or one place, can be broadcast to many."""
        if not (same(result.shape[value.row_dim], self._rows) and same(result.shape[value.item_dim], self._length)):
            _refuse("a broadcast")

    def _finished(self, value: Any, device: torch.device) -> Any:
        if isinstance(value, Padded | _Folded):
            return value if isinstance(value, Padded) else _refuse("a reshape")
        data = self._batch.read(value, self._batch.frame(value.shape, self._batch.root))
        return data.squeeze(0).to(device).clone(memory_format=torch.contiguous_format)

    def _step(self, step: Step, args: Any, kwargs: Any) -> Any:
        operands = [each for each in tree_leaves(args) if isinstance(each, Padded | _Folded)]
        family = getattr(step.op, "overloadpacket", step.op)
        if not operands:
            return rule_for(step.op)(self._batch, step, *args, **kwargs)
        if family in _RESHAPES:
            return self._reshape(step, args[0])
        if isinstance(operands[0], _Folded) or family is aten.mm:
            return self._on_folded(step, args, kwargs)
        if family in _KINDS and step.op not in (aten.max.other, aten.min.other):
            return self._reduce(step, _KINDS[family], *args)
        if family is aten.permute:
            order = [dim % len(args[1]) for dim in args[1]]
            moved = args[0].map(lambda view: view.rearranged(order))
            return replace(moved, row_dim=order.index(moved.row_dim), item_dim=order.index(moved.item_dim))
        if family is aten.expand:
            return self._spread(args[0], step.result)
        if family is aten.bmm:
            return self._product(step, *args)
        is_copy = family in (aten._to_copy, aten.clone, aten.alias, aten.detach) or step.op is aten.where.self
        if not (is_copy or torch.Tag.pointwise in getattr(step.op, "tags", ())) or not isinstance(step.result, Tensor):
            _refuse(step.op)
        return self._on_both(
            lambda *views: rule_for(step.op)(self._batch, step, *views, **kwargs), args, step.result.dim()
        )

    def _on_both(self, function: Callable[..., View], args: Sequence[Any], rank: int) -> Padded:
        dims = {
            (each.row_dim + rank - each.items.rank, each.item_dim + rank - each.items.rank)
            for each in args
            if isinstance(each, Padded)
        }
        if len(dims) > 1:
            _refuse("two layouts")
        ((row_dim, item_dim),) = dims
        args = [self._row_of(each, rank, row_dim, item_dim) if isinstance(each, View) else each for each in args]
        first = next(each for each in args if isinstance(each, Padded))
        items = function(*(each.items if isinstance(each, Padded) else each for each in args))
        args = [self._for_the_fill(each, first) if isinstance(each, View) else each for each in args]
        fill = function(*(each.fill if isinstance(each, Padded) else each for each in args))
        return Padded(items, fill, row_dim, item_dim)

    def _row_of(self, view: View, rank: int, row_dim: int, item_dim: int) -> View:
        """The current row of a dense operand, which must be the same at every position."""
        view = view.rearranged([*[None] * (rank - view.rank), *range(view.rank)])
        if view.shape[item_dim] != 1 and view.moves_along(item_dim) and not _is_expanded(view, item_dim):
            _refuse("a tensor that has its own values in the padding")
        view = view.selected(item_dim, ZERO).unsqueezed(item_dim)
        return view if view.shape[row_dim] == 1 else view.selected(row_dim, self._index).unsqueezed(row_dim)

    def _spread(self, value: Padded, result: Tensor) -> Padded:
        row_dim, item_dim = (dim + result.dim() - value.items.rank for dim in (value.row_dim, value.item_dim))

        def spread(view: View) -> View:
            own = {row_dim: ONE, item_dim: view.shape[value.item_dim]}
            return self._batch.expand(
                view, tuple(own.get(dim, expression(size)) for dim, size in enumerate(result.shape))
            )

        return replace(value.map(spread), row_dim=row_dim, item_dim=item_dim)

    def _reshape(self, step: Step, value: Any) -> Any:
        before, after = step.args[0].shape, step.result.shape
        if isinstance(value, _Folded):
            return (
                value.padded if len(after) == 3 and all(map(same, after[:2], value.leading)) else _refuse("a reshape")
            )
        old, new = (
            [
                dim
                for dim, size in enumerate(shape)
                if not is_one(size) or (shape is before and dim in (value.row_dim, value.item_dim))
            ]
            for shape in (before, after)
        )
        if len(old) == len(new) and all(same(before[left], after[right]) for left, right in zip(old, new, strict=True)):
            moved = value.map(
                lambda view: view.rearranged([old[new.index(dim)] if dim in new else None for dim in range(len(after))])
            )
            return replace(moved, row_dim=new[old.index(value.row_dim)], item_dim=new[old.index(value.item_dim)])
        if (
            (len(before), len(after)) == (3, 2)
            and {value.row_dim, value.item_dim} == {0, 1}
            and same(before[2], after[1])
        ):
            return _Folded(value, before[:2])
        return _refuse("a reshape")

    def _on_folded(self, step: Step, args: Any, kwargs: Any) -> "_Folded":
        """A linear layer sees `[B, L, D]` as `[B * L, D]`."""
        folded, *others = args
        is_product = step.op is aten.mm.default
        if not isinstance(folded, _Folded) or not all(
            isinstance(each, View) and each.rank == 1 + is_product for each in others
        ):
            _refuse(step.op)
        if not (is_product or torch.Tag.pointwise in step.op.tags):
            _refuse(step.op)
        value = folded.padded

        def apply(*views: View) -> View:
            return rule_for(step.op)(self._batch, step, *views, **kwargs)

        if is_product:  # The matrix stays shared, so the rows on both sides of it are masked in its place.
            others = [each.unsqueezed(0) for each in others]
            fill = self._for_the_fill(apply(self._for_the_fill(value.fill, value), *others), value)
        else:
            fill = apply(value.fill, *(self._for_the_fill(each, value) for each in others))
        return replace(folded, padded=replace(value, items=apply(value.items, *others), fill=fill))

    def _product(self, step: Step, left: Any, right: Any) -> Any:
        def widened(value: Any, dim: int) -> Any:
            if isinstance(value, View):
                return value.unsqueezed(dim)
            moved = value.map(lambda view: view.unsqueezed(dim))
            return (
                replace(moved, item_dim=value.item_dim + (value.item_dim >= dim))
                if value.row_dim == 0
                else _refuse(step.op)
            )

        terms = self._on_both(
            lambda *views: self._batch.map(torch.mul, *views), [widened(left, 3), widened(right, 1)], 4
        )
        return self._reduce(step, "sum", terms, [2])

    def _reduce(self, step: Step, kind: str, value: Padded, dims: Any = None, keepdim: bool = False) -> Any:
        batch, dims, result = self._batch, dims_of(value.items.rank, dims), tree_leaves(step.result)[0]
        dropped = [] if keepdim or step.op is body_ops.largest else dims
        has_places = kind in ("max", "min") and isinstance(step.result, tuple)
        kind = kind if has_places or kind == "sum" else "a" + kind[-3:]
        wide = accumulator(result.dtype) if kind == "sum" and value.item_dim in dims else result.dtype
        reduced = value.map(lambda view: batch.reduce(batch.copy(batch.copy(view, result.dtype), wide), dims, kind))
        if value.item_dim not in dims:
            if value.row_dim in dims or has_places:
                _refuse(step.op)
            row_dim, item_dim = (dim - sum(other < dim for other in dropped) for dim in (value.row_dim, value.item_dim))
            return replace(reduced.map(lambda view: view.without(dropped)), row_dim=row_dim, item_dim=item_dim)
        merged = self._with_fill(kind, value, reduced, dims)
        parts = [merged, self._place_of(merged, value)] if has_places else [merged]
        stacked = [control.stacked(batch, part.without([value.row_dim]), batch.level) for part in parts]
        order = [*range(1, value.row_dim + 1), 0, *range(value.row_dim + 1, merged.rank)]
        wholes = [each.rearranged(order) for each in stacked]
        if value.row_dim in dims:
            wholes = [batch.reduce(wholes[0], [value.row_dim], kind) if kind == "sum" else _refuse(step.op)]
        if has_places:
            return [each.without(dropped) for each in wholes]
        return batch.copy(wholes[0], result.dtype).without(dropped)

    def _with_fill(self, kind: str, value: Padded, reduced: Padded, dims: Sequence[int]) -> View:
        batch, spare, count = self._batch, self._spare(value.count), self._batch.scalar(value.count)
        if kind == "sum":
            return batch.map(
                lambda own, fill, spare: (own + torch.where(spare > 0, fill, 0) * spare).to(own.dtype),
                reduced.items,
                reduced.fill,
                spare,
            )
        length = batch.map(torch.add, spare, count)
        batch.require_all(
            batch.map(lambda size: size > 0, length), "IndexError", "every row is empty, so there is no maximum"
        )
        beats = torch.gt if kind.endswith("max") else torch.lt

        def choose(own: Tensor, fill: Tensor, spare: Tensor, count: Tensor) -> Tensor:
            return torch.where(
                (spare > 0) & ((count == 0) | beats(fill, own) | ((fill != fill) & (own == own))), fill, own
            )

        extreme = batch.map(choose, reduced.items, reduced.fill, spare, count)
        if kind in ("max", "min") or not extreme.dtype.is_floating_point:
            return extreme
        # `amax` shares its gradient among all that tie, and each padded place is one of them.
        own, padded = (
            batch.reduce(batch.map(lambda a, b: (a == b).long(), part, extreme), dims, "sum")
            for part in (value.items, value.fill)
        )

        def share(best: Tensor, fill: Tensor, own: Tensor, padded: Tensor, spare: Tensor) -> Tensor:
            tied = (own * padded * spare > 0) & (best.abs() < torch.inf)
            gap = torch.where(tied, fill, 0) - torch.where(tied, best, 0)
            return best + (gap * (padded * spare / (own + padded * spare).clamp(min=1))).to(best.dtype)

        return batch.map(share, extreme, reduced.fill, own, padded, spare)

    def _place_of(self, extreme: View, value: Padded) -> View:
        """The first item that is the extreme, or else the first place of the padding."""
        batch = self._batch
        places = batch.arange(value.items.shape[value.item_dim]).rearranged(
            [0, *[None] * (extreme.rank - 1 - value.item_dim)]
        )
        last = REDUCTIONS["amin"].identity(torch.long)
        hits = batch.map(
            lambda item, best, at: torch.where((item == best) | (item != item), at, last), value.items, extreme, places
        )
        return batch.map(torch.minimum, batch.reduce(hits, [value.item_dim], "amin"), batch.scalar(value.count))


@dataclass(frozen=True)
class _Folded:
    padded: Padded
    leading: Sequence[Any]


def _is_expanded(view: View, dim: int) -> bool:
    return all(same(view.storage.data.stride(axis + 1), 0) for axis, term in enumerate(view.terms) if term.dim == dim)


def _refuse(what: Any) -> Any:
    raise Declined(f"{what} needs the padding")


def _is_an_expanded_leaf(node: fx.Node) -> bool:
    """Whether it shows an input that has one value, but a gradient of its own, at each place along a dimension."""
    if not _repeats_what_learns(fake(node)):
        return False
    inputs = node.graph.find_nodes(op="placeholder")
    return any(_repeats_what_learns(fake(each)) for each in inputs if storages(each) & storages(node))


def _repeats_what_learns(value: Any) -> bool:
    return is_plain(value) and value.requires_grad and any(same(stride, 0) for stride in value.stride())
