"""Turns one element of a graph node into an expression, by pulling it through the nodes that make it.

Views only change the index, and jagged ops only move between a row and its items, so neither leaves a
trace in memory. What cannot be inlined at the index asked for becomes a load.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from jagfuse.ir import jagged
from jagfuse.ir.compat.operators import operator_behind
from jagfuse.ir.reductions import REDUCTIONS, Reduction, accumulator
from jagfuse.ir.stacks import stacked
from jagfuse.ir.symbols import expression, fake, is_one, same
from jagfuse.lowering.fusing import pointwise
from jagfuse.lowering.program import (
    ONE,
    ZERO,
    Buffer,
    Expr,
    Failure,
    add,
    cast,
    const,
    make,
    multiply,
    rounded,
    run_of,
)

aten, prims, ops = torch.ops.aten, torch.ops.prims, jagged.ops

Index = tuple[Expr, ...]
Rule = Callable[..., Expr | None]

BAD_INDEX = Failure("BadLookup", jagged.INDEX_OUT_OF_RANGE)
BAD_LENGTHS = Failure("RuntimeError", jagged.LENGTHS_OUT_OF_RANGE)

RULES: dict[Any, Rule] = {}
VIEWS: set[Any] = set()


def _rule(*targets: Any, view: bool = False) -> Callable[[Rule], Rule]:
    """A rule gets the inliner, the node, the index and the node's arguments. None means that it cannot."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(targets, rule))
        VIEWS.update(targets if view else ())
        return rule

    return register


def is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and value.dtype in jagged.PLAIN_DTYPES


def supported(node: fx.Node) -> bool:
    if node.op != "call_function" or not is_dense(result := fake(node)):
        return False
    for operand in map(fake, node.all_input_nodes):
        if not (isinstance(operand, torch.SymInt) or (is_dense(operand) and operand.device == result.device)):
            return False
    if node.target is aten.slice.Tensor:
        return len(node.args) < 3 or not isinstance(node.args[2], fx.Node)
    if node.target is aten.select.int:
        return not isinstance(node.args[2], fx.Node)
    return node.target in RULES or pointwise.formula(node) is not None


def size(value: Any) -> Expr:
    expr = expression(fake(value))
    return const(int(expr)) if expr.is_Integer else make("size", attr=expr)


def lanes(shape: Iterable[Any], taken: Sequence[Expr] = ()) -> Index:
    """An axis for each dimension, in slots that `taken` does not use."""
    used = {axis.attr for index in taken for axis in index.axes if axis.op == "lane"}
    free = (slot for slot in itertools.count() if slot not in used)
    return tuple(ZERO if is_one(extent) else make("lane", size(extent), attr=next(free)) for extent in shape)


def checked(index: Expr, bound: Expr, failure: Failure, lead: Expr) -> Expr:
    """`index`, proved to be in `[0, bound)` wherever `lead` runs. A run of items is checked once."""
    if index.is_axis and index.extent is bound:
        return index
    loops = sorted((axis for axis in lead.axes if axis.op != "lane"), key=lambda axis: len(axis.axes))
    if loops and loops[-1].op == "item" and (first := _first_if_descending(index, loops[-1])):
        last = pointwise.sub(count := loops[-1].extent, ONE)
        window = make("window", pointwise.sub(first, last), count, bound, *loops[:-1], attr=failure)
        return add(window, pointwise.sub(last, loops[-1]))
    start, item = run_of(index)
    if item is None or item is not loops[-1]:
        return make("check", index, bound, *loops, attr=failure)
    return add(make("window", start, item.extent, bound, *loops[:-1], attr=failure), item)


def _first_if_descending(index: Expr, item: Expr) -> Expr | None:
    """The value that `index` starts at, if it falls by one with each `item`."""
    if index.op == "neg" or (index.op == "mul" and const(-1) in index.args):
        return ZERO if item in index.args else None
    for part, rest in (index.args, index.args[::-1]) if index.op in ("add", "flat") else ():
        if item not in rest.axes and (first := _first_if_descending(part, item)):
            return add(first, rest)
    return None


def buffer_of(node: fx.Node) -> Buffer:
    tensor = fake(node)
    unit = [dim for dim in range(tensor.dim()) if is_one(tensor.stride(dim)) and not is_one(tensor.shape[dim])]
    strides = map(expression, tensor.stride())
    varying = tuple(dim for dim, stride in enumerate(strides) if stride.free_symbols and not is_aligned(stride))
    shape, members = tuple(map(size, tensor.shape)), node.args[0] if node.target is operator_behind(stacked) else ()
    is_in_place = unit[-1:] not in ([], [0]) and all(fake(each).is_contiguous() for each in members)  # type: ignore[union-attr]
    return Buffer(node, tensor.dtype, shape, unit[-1] if unit else None, varying, len(members) * is_in_place)  # type: ignore[arg-type]


def is_aligned(stride: sympy.Expr) -> bool:
    """Whether it is a multiple of 16 in every call. Triton needs to know that to load vectors."""
    return stride.as_coeff_Mul()[0] % 16 == 0


class Inliner:
    """`inlines(node, index)` is the policy. `starts` has the `jagfuse.starts` node of each `lengths` node."""

    def __init__(
        self,
        inlines: Callable[[fx.Node, Index], bool],
        layouts: dict[fx.Node, fx.Node | None],
        starts: dict[fx.Node, fx.Node],
        has_prefix: bool,
    ) -> None:
        self._inlines, self.layouts, self._starts, self.has_prefix = inlines, layouts, starts, has_prefix
        self._known: dict[tuple[fx.Node, Index], Expr] = {}
        self._lengths = {node: lengths for lengths, node in starts.items()}
        self._rows: dict[Expr, tuple[fx.Node, Expr]] = {}
        """For the start of a row: the `lengths` that it comes of, and the row."""

    def value(self, node: Any, index: Index = ()) -> Expr:
        """The element of a tensor at `index`, or a scalar argument."""
        if isinstance(fake(node), torch.SymInt):
            return size(node)
        if not isinstance(node, fx.Node):
            return const(node, {bool: torch.bool, int: torch.int64, float: torch.float64}[type(node)])
        if (node, index) not in self._known:
            inlined = self.compute(node, index) if self._inlines(node, index) else None
            self._known[node, index] = inlined or self.load(node, index)
            if node in self._lengths and index[0].op in ("row", "flat"):
                self._rows[self._known[node, index]] = self._lengths[node], index[0]
        return self._known[node, index]

    def compute(self, node: fx.Node, index: Index) -> Expr | None:
        if node.target in RULES:
            return RULES[node.target](self, node, index, *node.args)
        formula = pointwise.formula(node)
        assert formula is not None
        result = formula(*(None if arg is None else self.broadcast(arg, node, index) for arg in node.args))
        return rounded(result, fake(node).dtype)

    def broadcast(self, operand: Any, node: fx.Node, index: Index) -> Expr:
        """The element of `operand` that lies under the element of `node` at `index`."""
        shape = fake(operand).shape if isinstance(fake(operand), torch.Tensor) else ()
        first = len(index) - len(shape)
        aligned = zip(shape, fake(node).shape[first:], index[first:], strict=True)
        return self.value(operand, tuple(ZERO if is_one(own) and not is_one(full) else at for own, full, at in aligned))

    def items(self, lengths: fx.Node, parent: Expr) -> Expr:
        """The flat index that runs over the items of the row `parent`."""
        return self.flat(lengths, parent, make("item", self.value(lengths, (parent,)), _innermost(parent)))

    def flat(self, lengths: fx.Node, parent: Expr, item: Expr) -> Expr:
        return make("flat", self.value(self._starts[lengths], (parent,)), item, attr=(lengths, parent))

    def as_flat(self, index: Expr) -> Expr | None:
        """`index` as a flat one, if it runs over all the items of a row: a second time, as in `x @ x.T`."""
        start, item = run_of(index)
        if item is None or start not in self._rows:
            return None
        lengths, row = self._rows[start]
        return make("flat", start, item, attr=(lengths, row)) if self.value(lengths, (row,)) is item.extent else None

    def load(self, node: fx.Node, index: Index) -> Expr:
        buffer = buffer_of(node)
        return make("load", *within(buffer, index), dtype=accumulator(buffer.dtype), attr=buffer)


def _innermost(index: Expr) -> Expr:
    return max((axis for axis in index.axes if axis.op != "lane"), key=lambda axis: len(axis.axes))


def within(buffer: Buffer, index: Index) -> Index:
    return tuple(map(_settled, index, buffer.shape))


def _settled(index: Expr, bound: Any) -> Expr:
    """An index that is safe to use or to compute with. Only a flat item index is not yet."""
    if index.op != "flat":
        return index
    return checked(index, bound if isinstance(bound, Expr) else size(bound), BAD_LENGTHS, index)


def _replaced(index: Index, dim: int, place: Expr) -> Index:
    return (*index[:dim], place, *index[dim + 1 :])


def reduced_dims(node: fx.Node) -> list[int]:
    rank = fake(node.args[0]).dim()
    dims: Any = node.args[1] if len(node.args) > 1 else None
    return sorted(dim % max(rank, 1) for dim in ([dims] if isinstance(dims, int) else dims or range(rank)))


@_rule(aten.alias.default, aten.detach.default, aten.clone.default, view=True)
@_rule(ops.rows.default)
def _same(inliner: Inliner, node: fx.Node, index: Index, source: fx.Node) -> Expr:
    return inliner.value(source, index)


@_rule(aten.expand.default, view=True)
def _expand(inliner: Inliner, node: fx.Node, index: Index, source: fx.Node, *_: Any) -> Expr:
    return inliner.broadcast(source, node, index)


@_rule(aten.copy.default)
def _copy(inliner: Inliner, node: fx.Node, index: Index, _: fx.Node, source: fx.Node, *rest: Any) -> Expr:
    return rounded(inliner.broadcast(source, node, index), fake(node).dtype)


@_rule(prims.convert_element_type.default)
def _convert(inliner: Inliner, node: fx.Node, index: Index, source: fx.Node, dtype: torch.dtype) -> Expr:
    return rounded(inliner.value(source, index), dtype)


@_rule(aten.permute.default, view=True)
def _permute(inliner: Inliner, node: fx.Node, index: Index, source: fx.Node, dims: list[int]) -> Expr:
    order = [dim % len(dims) for dim in dims]
    return inliner.value(source, tuple(index[order.index(dim)] for dim in range(len(dims))))


@_rule(aten.select.int, view=True)
def _select(inliner: Inliner, node: fx.Node, index: Index, source: fx.Node, dim: int, place: int) -> Expr:
    dim %= fake(source).dim()
    chosen = const(place) if place >= 0 else add(size(fake(source).shape[dim]), const(place))
    return inliner.value(source, (*index[:dim], chosen, *index[dim:]))


@_rule(aten.slice.Tensor, view=True)
def _slice(inliner: Inliner, node: fx.Node, index: Index, source: fx.Node, dim: int = 0, *bounds: Any) -> Expr:
    start, step = bounds[0] if bounds else None, bounds[2] if len(bounds) > 2 else 1
    dim %= len(index)
    first = const(start or 0)
    if first.attr < 0:
        first = pointwise.maximum(add(size(fake(source).shape[dim]), first), ZERO)
    place = multiply(_settled(index[dim], fake(node).shape[dim]), inliner.value(step))
    whole = same(fake(source).shape[dim], fake(node).shape[dim])
    return inliner.value(source, index if whole else _replaced(index, dim, add(first, place)))


RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
CONTIGUOUS_VIEWS = (*RESHAPES, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.squeeze.default)


@_rule(*CONTIGUOUS_VIEWS, view=True)
def _reshape(inliner: Inliner, node: fx.Node, index: Index, source: fx.Node, *_: Any) -> Expr:
    return inliner.value(source, _reshaped(index, fake(node).shape, fake(source).shape))


def _reshaped(index: Index, shape: Sequence[Any], other: Sequence[Any]) -> Index:
    """The same element in `other`. Dimensions shared at either end keep their index; the rest go through a flat one."""
    known = [(place, extent) for place, extent in zip(index, shape, strict=True) if not is_one(extent)]
    wanted = [(dim, extent) for dim, extent in enumerate(other) if not is_one(extent)]
    result = [ZERO] * len(other)
    if index and result and same(other[0], shape[0]):
        result[0] = index[0]
    for end in (0, -1):
        while wanted and known and same(wanted[end][1], known[end][1]):
            result[wanted.pop(end)[0]] = known.pop(end)[0]
    flat = functools.reduce(lambda total, each: add(multiply(total, size(each[1])), _settled(*each)), known, ZERO)
    for dim, extent in reversed(wanted):
        divisor = pointwise.maximum(size(extent), ONE) if size(extent).op == "size" else const(max(int(extent), 1))
        result[dim] = flat if dim == wanted[0][0] else make("modulo", flat, divisor)
        flat = make("quotient", flat, divisor)
    return tuple(result)


REARRANGING = (*CONTIGUOUS_VIEWS, aten.permute.default, aten.clone.default)


def place_in_view(index: Index, view: fx.Node) -> Index:
    """Where one of the `REARRANGING` ops puts the element at `index`."""
    if view.target is aten.permute.default:
        return tuple(index[dim] for dim in view.args[1])  # type: ignore[index, union-attr]
    return _reshaped(index, fake(view.args[0]).shape, fake(view).shape)


@_rule(aten.full.default, aten.scalar_tensor.default, view=True)
def _scalar(inliner: Inliner, node: fx.Node, index: Index, *args: Any) -> Expr:
    return rounded(inliner.value(args[-1]), fake(node).dtype)


@_rule(prims.iota.default, view=True)
def _iota(inliner: Inliner, node: fx.Node, index: Index, _: Any) -> Expr:
    start, step = (inliner.value(node.kwargs[name]) for name in ("start", "step"))
    return cast(add(start, multiply(index[0], step)), fake(node).dtype)


DENSE_REDUCTIONS: dict[Any, Reduction] = {
    **{operator: each for each in REDUCTIONS.values() for operator in each.operators},
    aten.mean.dim: REDUCTIONS["sum"],
    aten.any.dim: REDUCTIONS["amax"],
}


@_rule(*DENSE_REDUCTIONS)
def _reduce_lanes(inliner: Inliner, node: fx.Node, index: Index, source: fx.Node, *_: Any) -> Expr:
    shape, dims, dtype = fake(source).shape, reduced_dims(node), fake(node).dtype
    if not shape:
        return rounded(inliner.value(source), dtype)
    axes = dict(zip(dims, lanes((shape[dim] for dim in dims), index), strict=True))
    kept = iter(index if len(index) < len(shape) else (at for dim, at in enumerate(index) if dim not in axes))
    result = cast(inliner.value(source, tuple(axes.get(dim) or next(kept) for dim in range(len(shape)))), dtype)
    for axis in reversed(axes.values()):
        result = result if axis is ZERO else _reduction(DENSE_REDUCTIONS[node.target], result, axis)
    if node.target is aten.mean.dim:
        result = pointwise.div(result, cast(size(math.prod(shape[dim] for dim in dims)), dtype))
    return rounded(result, dtype)


def _reduction(reduction: Reduction, body: Expr, axis: Expr) -> Expr:
    if body.dtype != torch.bool:
        return make("reduce", body, axis, dtype=body.dtype, attr=reduction.combine)
    if reduction.identity(torch.bool):  # Of flags, it asks whether all are true, and otherwise whether any is.
        return pointwise.eq(_reduction(REDUCTIONS["amax"], pointwise.eq(body, False), axis), False)
    return pointwise.lt(const(0, torch.int32), _reduction(REDUCTIONS["amax"], cast(body, torch.int32), axis))


@_rule(ops.reduce.default)
def _reduce(inliner: Inliner, node: fx.Node, index: Index, items: fx.Node, lengths: fx.Node, kind: str) -> Expr:
    flat = inliner.items(lengths, index[0])
    return rounded(
        _reduction(REDUCTIONS[kind], inliner.value(items, (flat, *index[1:])), flat.args[1]), fake(node).dtype
    )


def parent_of(lead: Expr, lengths: fx.Node) -> Expr | None:
    """The row that `lead` is an item of, if it runs over the items of `lengths`."""
    return lead.attr[1] if lead.op == "flat" and lead.attr[0] is lengths else None


def is_second_pass(flat: Expr) -> bool:
    """Whether `flat` runs over the items of a row from within a loop over some of them."""
    return flat.args[1].args[1] is not _innermost(flat.attr[1])


@_rule(ops.broadcast.default)
def _broadcast(inliner: Inliner, node: fx.Node, index: Index, source: fx.Node, lengths: fx.Node, _: Any) -> Expr | None:
    parent = parent_of(index[0], lengths)
    return parent and inliner.value(source, (parent, *index[1:]))


@_rule(ops.transposed.default)
def _transposed(inliner: Inliner, node: fx.Node, index: Index, pairs: fx.Node, *sizes: fx.Node) -> Expr | None:
    lengths, heights, widths, own_lengths, _ = sizes
    if not ((column := parent_of(index[0], lengths)) and (row := parent_of(column, widths))):
        return None
    line = inliner.flat(heights, row, index[0].args[1])
    return inliner.value(pairs, (inliner.flat(own_lengths, line, column.args[1]), *index[1:]))


@_rule(ops.positions.default)
def _positions(inliner: Inliner, node: fx.Node, index: Index, lengths: fx.Node, _: Any) -> Expr | None:
    return parent_of(index[0], lengths) and index[0].args[1]


@_rule(ops.starts.default)
def _starts(inliner: Inliner, node: fx.Node, index: Index, lengths: fx.Node) -> Expr | None:
    if inliner.has_prefix and index[0].op == "row":
        return make("prefix", inliner.value(lengths, index), index[0])
    return None


def place_of(inliner: Inliner, tensor: fx.Node, indices: Sequence[fx.Node], index: Index) -> Index:
    """Where `take` reads, and `put` writes, the element at `index`."""
    rank = fake(indices[0]).dim()
    chosen = zip((inliner.value(each, index[:rank]) for each in indices), fake(tensor).shape, strict=False)
    return (*(checked(place, size(bound), BAD_INDEX, index[0]) for place, bound in chosen), *index[rank:])


def flat_place(inliner: Inliner, indices: Sequence[fx.Node], index: Index) -> Expr | None:
    """Where `take` reads, or `put` writes, if that is all the items of one row in order."""
    shape = fake(indices[0]).shape
    is_vector = len(indices) == 1 and shape and all(map(is_one, shape[1:]))
    return inliner.as_flat(inliner.value(indices[0], index[: len(shape)])) if is_vector else None


@_rule(ops.take.default)
def _take(inliner: Inliner, node: fx.Node, index: Index, tensor: fx.Node, indices: list[fx.Node]) -> Expr:
    if (flat := flat_place(inliner, indices, index)) and flat.attr[0] is inliner.layouts.get(tensor):
        return inliner.value(tensor, (flat, *index[fake(indices[0]).dim() :]))
    return inliner.value(tensor, place_of(inliner, tensor, indices, index))
