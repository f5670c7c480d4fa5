"""A fused program: for each row, a few stores of scalar expressions over named axes.

Attention pooling is one store, over the axes `row` and `d`:

    out[row, d] = sum_j(exp(score - max_j(score)) * table[ids[start + j], d]) / sum_j(exp(score - max_j(score)))
    where score = sum_k(table[ids[start + j], k] * query[row, k])

Expressions are interned, so equal ones are identical, and each knows the axes that it varies over. That is
all a scheduler needs to turn reductions into sweeps, and to choose what to keep between them.
"""

import itertools
import math
import weakref
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from jagfuse.ir.reductions import accumulator

INDEX = torch.int64
_USUAL_EXTENT = 64


@dataclass(frozen=True, eq=False)
class Expr:
    """One of these, or a pointwise operation on `args`:

    op      attr      args
    const   value
    size    symbol                                 an integer given at launch
    row               extent
    item    partner   extent, parent               runs over the items of `parent`, a row or another item
    lane    slot      extent                       runs over a dense dimension
    flat    layout    start, item                  `start + item`: an item's place among all items
    during            value, step                  `value`, which is not to be used outside the loop over `step`
    prefix            value, row                   the sum of `value` over the rows before this one
    load    buffer    *index
    check   failure   index, bound, *axes          `index`, once it is known to be below `bound`
    window  failure   start, count, bound, *axes   `start`, once `count` places from it are below `bound`
    reduce  combine   body, axis                   joins the values of `body` with a pointwise operation
    round   dtype     value                        drops the bits that half precision lacks

    The trailing axes of a check keep it from being hoisted out of a loop that may not run.
    """

    op: str
    args: tuple["Expr", ...]
    dtype: torch.dtype
    attr: Any
    axes: frozenset["Expr"] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        axes = frozenset().union(*(arg.axes for arg in self.args))
        if self.is_axis:
            axes |= {self}
        elif self.op == "reduce":
            axes -= {self.args[1]}
        object.__setattr__(self, "axes", axes)

    @property
    def is_axis(self) -> bool:
        return self.op in ("row", "item", "lane")

    @property
    def extent(self) -> "Expr":
        return self.args[0]

    @property
    def partner(self) -> "Expr | None":
        """For the second axis of a row's pairs: the first."""
        return self.attr if self.op == "item" else None

    @property
    def is_branch(self) -> bool:
        """Whether this item axis runs once or not at all."""
        return self.extent.op == "cast" and self.extent.args[0].dtype == torch.bool


_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()


def make(op: str, *args: Expr, dtype: torch.dtype = INDEX, attr: Hashable = None) -> Expr:
    # repr tells 0.0 from -0.0, and makes NaN equal to itself.
    key = (op, args, dtype, repr(attr) if op == "const" else attr)
    return _interned.setdefault(key, Expr(op, args, dtype, attr))


def const(value: float, dtype: torch.dtype = INDEX) -> Expr:
    dtype = accumulator(dtype)
    kind = float if dtype.is_floating_point else bool if dtype == torch.bool else int
    return make("const", dtype=dtype, attr=kind(value))


ZERO, ONE = const(0), const(1)


def cast(value: Expr, dtype: torch.dtype) -> Expr:
    dtype = accumulator(dtype)
    if value.dtype == dtype:
        return value
    if value.op == "const" and (dtype.is_floating_point or dtype == torch.bool):
        return const(value.attr, dtype)
    return make("cast", value, dtype=dtype)


def rounded(value: Expr, dtype: torch.dtype) -> Expr:
    value = cast(value, dtype)
    is_exact = dtype == value.dtype or (value.op == "round" and value.attr == dtype)
    return value if is_exact else make("round", value, dtype=value.dtype, attr=dtype)


def add(left: Expr, right: Expr) -> Expr:
    """Keeps an item axis on the right, so that `start + item` can be recognised."""
    if right is ZERO or left is ZERO:
        return left if right is ZERO else right
    if right.op == "modulo" and left is multiply(make("quotient", *right.args), right.args[1]):
        return right.args[0]
    if left.dtype == INDEX:
        for first, second in ((left, right), (right, left)):
            start, item = run_of(first)
            if item is not None and item not in second.axes:
                start = add(start, second)
                return make("add", start, item)
    return make("add", left, right, dtype=left.dtype)


def multiply(left: Expr, right: Expr) -> Expr:
    if left is ONE or right is ONE:
        return left if right is ONE else right
    return ZERO if ZERO in (left, right) else make("mul", left, right, dtype=left.dtype)


def run_of(index: Expr) -> tuple[Expr, Expr | None]:
    """`(start, item)` if `index` is `start + item` with a start that is the same for the whole row."""
    if index.op == "item":
        return ZERO, index
    if index.op in ("add", "flat") and index.args[1].op == "item" and index.args[1] not in index.args[0].axes:
        return index.args[0], index.args[1]
    return index, None


def walk(roots: Iterable[Expr], known: Iterable[Expr] = ()) -> Iterator[Expr]:
    """Every expression under `roots` once, operands first. It does not enter those that are `known`."""
    seen = set(known)
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, expanded = stack.pop()
        if expanded:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack += [(expr, True), *((arg, False) for arg in reversed(expr.args))]


@dataclass(frozen=True)
class Failure:
    error: str
    message: str


@dataclass(frozen=True)
class Buffer:
    """A tensor in memory. Its strides are given at launch, but for the dimension known to have stride 1."""

    key: Hashable
    dtype: torch.dtype
    shape: tuple[Expr, ...]
    unit_dim: int | None
    varying_strides: tuple[int, ...] = ()
    """The dimensions whose stride may be 1 or a multiple of 16 in one call, and not in the next."""
    members: int = 0
    """If it is a stack of this many tensors that lie apart, its first stride is a table of their offsets."""


@dataclass(frozen=True)
class Output:
    """A contiguous result, and what it holds before the stores: nothing, a constant, or a copy of a buffer.

    A buffer with a shorter first dimension is copied to its end.
    """

    buffer: Buffer
    initial: Expr | Buffer | None = None
    shape: tuple[Expr, ...] | None = None
    """The shape that it is returned in, if not the buffer's."""

    @property
    def original(self) -> Buffer | None:
        """The buffer that all of it starts as a copy of."""
        source = self.initial
        return source if isinstance(source, Buffer) and source.shape[:1] == self.buffer.shape[:1] else None

    @property
    def returned_shape(self) -> tuple[Expr, ...]:
        return self.buffer.shape if self.shape is None else self.shape


@dataclass(frozen=True)
class Store:
    """For every point of `axes`, outermost first: `buffer[index] = value`.

    Mode "add" adds to what is there, and "scan" stores the running result of `combine` along the last item axis.
    """

    buffer: Buffer
    index: tuple[Expr, ...]
    value: Expr
    axes: tuple[Expr, ...]
    mode: str = "set"
    is_scatter: bool = False
    """Whether data chooses the place, so that two rows may choose the same."""
    combine: str = "add"

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (*self.axes, *self.index, self.value)


@dataclass(frozen=True)
class Requirement:
    condition: Expr
    axes: tuple[Expr, ...]
    failure: Failure

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (*self.axes, self.condition)


@dataclass(frozen=True)
class Steps:
    """A serial loop around all the stores of a program, in which they may load what was stored before.

    It is the first of their axes. Each of its `stages` sees the stores of those before it, and of earlier steps.
    No two rows touch the same place.
    """

    axis: Expr
    stages: list[list[Store]]
    is_last: Expr | None = None
    """If a row can stop early: whether it does so after this step."""


class Program:
    """One kernel: its statements, and the parameters that they need in the order of the launch."""

    def __init__(
        self,
        name: str,
        row: Expr,
        requirements: list[Requirement],
        stores: list[Store],
        outputs: list[Output],
        steps: Steps | None = None,
    ) -> None:
        self.name, self.row, self.requirements, self.stores, self.outputs = name, row, requirements, stores, outputs
        self.statements: list[Requirement | Store] = [*requirements, *stores]
        shapes = [size for output in outputs for size in (*output.buffer.shape, *(output.shape or ()))]
        self.steps, copied = steps, [output.initial for output in outputs if isinstance(output.initial, Buffer)]
        own = [*filter(None, [steps.axis, steps.is_last]), *(each.shape[0] for each in copied)] if steps else []
        self.exprs = list(walk([row, *(expr for each in self.statements for expr in each.operands), *shapes, *own]))
        self.results = {output.buffer: f"out{k}" for k, output in enumerate(outputs)}
        loaded = [expr.attr for expr in self.exprs if expr.op == "load" and expr.attr not in self.results]
        checked = [expr.attr for expr in self.exprs if expr.op in ("check", "window")]
        self.inputs: list[Buffer] = list(dict.fromkeys(loaded + copied))
        widths = [buffer.shape[-1] for buffer in self.inputs if len(buffer.shape) == 2 and buffer.unit_dim == 1]
        self.sizes = [expr for expr in walk([*self.exprs, *widths]) if expr.op == "size"]
        self.failures: list[Failure] = list(dict.fromkeys([each.failure for each in requirements] + checked))
        # An item axis with items of its own is walked one at a time, like a row.
        self.serial = {expr.args[1] for expr in self.exprs if expr.op == "item"} | {row}
        self.serial |= {steps.axis} if steps else set()
        self.has_scan = any(store.mode == "scan" for store in stores)
        self.names = {buffer: f"in{k}" for k, buffer in enumerate(self.inputs)}
        self.names |= self.results

    def code(self, failure: Failure) -> int:
        """The status that a kernel reports for `failure`. Zero is success."""
        return self.failures.index(failure) + 1

    def own_items(self) -> list[Expr]:
        """The axes over a row's own items, but for its steps."""
        items = (expr for expr in self.exprs if expr.op == "item" and not self.steps)
        return [expr for expr in items if expr.args[1] is self.row and not expr.partner]

    def splittable_axes(self) -> list[Expr]:
        """`own_items`, if workers can each take a part of them and merge their reductions."""
        items = self.own_items()
        is_ordered = any(
            store.mode == "scan" or (store.is_scatter and not any(run_of(at)[1] in items for at in store.index))
            for store in self.stores
        )
        is_nested = any(
            expr.op == "reduce" and expr.args[1] in items and any(axis.op == "item" for axis in expr.axes)
            for expr in self.exprs
        )
        return [] if is_ordered or is_nested else items

    def item_elements(self, item: Expr) -> int:
        """About how many elements the widest value has for each `item`."""
        extents = ([axis.extent for axis in expr.axes - item.axes] for expr in self.exprs if item in expr.axes)
        return max(map(usual_product, extents))

    def work_per_element(self, narrowest: int) -> list[int]:
        """For each input, about how many elements a launch reads for each of its own.

        A table counts for nothing, and each id that is looked up in it counts for one of its rows. An item counts for
        each of its pairs, and for at least `narrowest` elements.
        """
        work = dict.fromkeys(self.inputs, 0)
        for load in (expr for expr in self.exprs if expr.op == "load" and expr.attr in work):
            looked_up = [place.op == "check" and any(_loads(place.args[:1])) for place in load.args]
            width = usual_product(size for size, skip in zip(load.attr.shape, looked_up, strict=True) if not skip)
            work[load.attr] = max(work[load.attr], 0 if any(looked_up) else _work_of(load, narrowest))
            for ids in _loads(itertools.compress(load.args, looked_up)):
                work |= {ids: max(work[ids], width)} if work.get(ids) else {}
        return list(map(int, work.values()))

    def strides(self, buffer: Buffer) -> list[str | None]:
        """The name of each stride parameter of an input, or None where the stride is 1."""
        name = self.names[buffer]
        strides = [None if dim == buffer.unit_dim else f"{name}_stride{dim}" for dim in range(len(buffer.shape))]
        return [f"{name}_offsets", *strides[1:]] if buffer.members else strides

    def varying_parameters(self) -> list[str]:
        """The parameters that a kernel must not be specialised on. Ids and offsets are often cut from a tensor."""
        names = [f"size{k}" for k in range(len(self.sizes))]
        for buffer in self.inputs:
            names += [] if buffer.dtype.is_floating_point else [self.names[buffer]]
            names += filter(None, (self.strides(buffer)[dim] for dim in buffer.varying_strides))
        return names

    def parameters(self) -> list[tuple[str, torch.dtype | None]]:
        """Names in launch order, with the element type of those that are pointers."""
        parameters: list[tuple[str, torch.dtype | None]] = [(f"size{k}", None) for k in range(len(self.sizes))]
        for buffer in self.inputs:
            kinds = [INDEX if buffer.members else None, *[None] * len(buffer.shape)]
            strides = ((name, kind) for name, kind in zip(self.strides(buffer), kinds, strict=False) if name)
            parameters += [(self.names[buffer], buffer.dtype), *strides]
        return parameters + [(name, buffer.dtype) for buffer, name in self.results.items()]


def usual_product(extents: Iterable[Expr]) -> int:
    return math.prod(max(1, extent.attr) if extent.op == "const" else _USUAL_EXTENT for extent in extents)


def _work_of(load: Expr, narrowest: int) -> int:
    if any(axis.partner for axis in load.axes):
        return _USUAL_EXTENT
    is_item = any(axis.op == "item" for axis in load.axes)
    return max(narrowest // usual_product(load.attr.shape[1:]), 1) if is_item else 1


def _loads(roots: Iterable[Expr]) -> list[Buffer]:
    return [expr.attr for expr in walk(roots) if expr.op == "load"]
