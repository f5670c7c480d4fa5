"""Finds the matrix products in a program, and gives each axis its part in a kernel that walks tiles.

    out[i, h, d] = sum_j(f(sum_k(q[i, h, k] * key[j, h, k])) * value[j, h, d])

The head `h` is opened first, since everything is done for each head alone. Then `i` is taken a block at a time. Its
partner `j` and the lanes are the other sides of the tiles.
"""

import collections
from collections.abc import Hashable, Iterable, Set
from dataclasses import dataclass

from jagfuse.lowering.program import ONE, ZERO, Expr, Program, Requirement, Store, add, multiply, usual_product, walk

# Along a shorter dimension, a product is no faster than plain loops.
MIN_SIDE = 4

Statement = Requirement | Store


@dataclass(frozen=True)
class Product:
    """`result[rows, columns] = sum_depth(left[rows, depth] * right[depth, columns])`, at each of its other places."""

    left: Expr
    right: Expr
    rows: Expr
    columns: Expr
    depth: Expr


class Tiling:
    def __init__(self, program: Program) -> None:
        self._program = program
        items = [expr for expr in program.exprs if expr.op == "item" and expr not in program.serial]
        self.partners = [axis for axis in items if axis.partner]
        self.blocked = [axis for axis in items if not axis.partner]
        """The axes that are taken a block at a time."""
        found = {expr: self._product(expr) for expr in program.exprs if not program.has_scan}
        self.products = {expr: product for expr, product in found.items() if product}
        sides = {side for each in self.products.values() for side in (each.rows, each.columns, each.depth)}
        self.batch_lanes = {axis for expr in self.products for axis in expr.axes if axis.op == "lane"} - sides
        reduced = {expr.args[1] for expr in program.exprs if expr.op == "reduce"}
        is_ordered = any(store.is_scatter and store.mode == "set" for store in program.stores)
        shared = set.intersection(self.batch_lanes - reduced, *(set(store.axes) for store in program.stores))
        shared = set() if is_ordered or program.steps or not program.stores else shared
        self.heads = sorted(shared, key=lambda axis: axis.attr)
        """The lanes that every store runs over, and that nothing mixes."""
        self.outer = program.serial | shared
        """The axes that are taken one place at a time."""

    @property
    def is_needed(self) -> bool:
        return bool(self.partners or self.products)

    @property
    def blocks_write_apart(self) -> bool:
        """Whether two blocks of a row never write the same place."""
        shared = (store for store in self._program.stores if store.is_scatter or store.mode == "add")
        return all(
            any(slope(place, axis) not in (None, ZERO) for place in store.index)
            for store in shared
            for axis in store.axes
            if axis in self.blocked
        )

    def next_axis(self, statement: Statement, opened: Set[Expr]) -> Expr | None:
        """The outermost serial or blocked axis that `statement` still needs a loop over."""
        items = (axis for axis in statement.axes if axis.op == "item" and not axis.partner)
        return next((axis for axis in items if axis not in opened), None)

    def order(self, axes: Iterable[Expr], expr: Expr) -> list[Expr]:
        """From the outermost loop to the one that is vectorised."""
        if product := self.products.get(expr):
            sides = [product.rows, product.depth, product.columns]
            return sorted(self._order(axes, expr), key=lambda axis: sides.index(axis) if axis in sides else -1)
        return sorted(self._order(axes, expr), key=lambda axis: axis not in self._program.serial | self.batch_lanes)

    def _order(self, axes: Iterable[Expr], expr: Expr) -> list[Expr]:
        loads = [(each.attr, each.args) for each in walk([expr]) if each.op == "load"]
        stores = [(each.buffer, each.index) for each in self._program.stores if each.value is expr]
        contiguous: collections.Counter[Expr] = collections.Counter()
        for buffer, index in stores or loads:
            contiguous.update(() if buffer.unit_dim is None else index[buffer.unit_dim].axes)

        def place(axis: Expr) -> tuple[int, ...]:
            if axis.op == "lane":
                return (3, contiguous[axis], axis.attr) if _is_wide(axis) else (1, 0, axis.attr)
            return (0, len(axis.axes), 0) if axis in self._program.serial else (2, bool(axis.partner), 0)

        return sorted(axes, key=place)

    def _product(self, expr: Expr) -> Product | None:
        if expr.op != "reduce" or expr.attr != "add" or expr.args[0].op != "mul" or not expr.dtype.is_floating_point:
            return None
        (first, second), depth, serial = expr.args[0].args, expr.args[1], self._program.serial
        if depth not in first.axes & second.axes or depth in serial or not _is_wide(depth):
            return None
        own = [[*filter(_is_wide, one.axes - other.axes - serial)] for one, other in ((first, second), (second, first))]
        if not all(own):
            return None
        sides = {max(axes, key=_weight): factor for axes, factor in zip(own, (first, second), strict=True)}
        rows, columns = self._order(sides, expr)
        is_ragged = "item" in (rows.op, columns.op, depth.op)
        return Product(sides[rows], sides[columns], rows, columns, depth) if is_ragged else None

    def work_per_step(self, axis: Expr) -> int:
        """About how many multiplications there are for each item of `axis`, or each pair if it has a partner."""
        lanes = ([each for each in expr.axes if each.op == "lane"] for expr in self._program.exprs if axis in expr.axes)
        return max(usual_product(lane.extent for lane in each) for each in lanes)

    def pending_reductions(self, exprs: Iterable[Expr], known: set[Expr]) -> dict[Expr, bool]:
        """The reductions over blocks or branches that `exprs` still need, and whether each needs no other."""
        found: dict[Expr, bool] = {}
        waits: dict[Expr, bool] = {}
        for expr in walk(exprs, known):
            waits[expr] = any(waits.get(arg, False) for arg in expr.args)
            axis = expr.args[1] if expr.op == "reduce" else expr
            is_swept = axis is not expr and (axis in self.blocked or (axis.op == "item" and axis.is_branch))
            if is_swept and expr.axes & (self.outer | {*self.blocked}) <= known:
                found[expr], waits[expr] = not waits[expr], True
        return found


def operands_of(statements: Iterable[Statement]) -> list[Expr]:
    return [expr for each in statements for expr in each.operands]


def slope(index: Expr, axis: Expr) -> Expr | None:
    """How far `index` moves with each step of `axis`, if that is a number or a size."""
    if index is axis or axis not in index.axes:
        return ONE if index is axis else ZERO
    if index.op not in ("add", "mul"):
        return None
    left, right = (slope(arg, axis) for arg in index.args)
    if left is None or right is None:
        return None
    if index.op == "add":
        return add(left, right)
    step, factor = (left, index.args[1]) if right is ZERO else (right, index.args[0])
    return None if factor.axes else multiply(step, factor)


def _is_wide(axis: Expr) -> bool:
    return axis.extent.op != "const" or axis.extent.attr >= MIN_SIDE


def _weight(axis: Expr) -> tuple[bool, int, int]:
    return axis.op == "item", usual_product([axis.extent]), axis.attr if axis.op == "lane" else bool(axis.partner)


def twins_in(program: Program) -> dict[Expr, tuple[int, list[Expr]]]:
    """For each expression: a number that it shares with those that only name their lanes otherwise, and those lanes.

    Two gradients may run over the same hidden layer in different orders, and it should be computed once.
    """
    numbers: dict[Hashable, int] = {}
    found: dict[Expr, tuple[int, list[Expr]]] = {}
    for expr in program.exprs:
        lanes = list(dict.fromkeys(lane for arg in expr.args for lane in found[arg][1]))
        operands = tuple((found[arg][0], *map(lanes.index, found[arg][1])) for arg in expr.args)
        key: Hashable = (expr.op, expr.dtype, expr.attr, operands) if expr.args else expr
        if expr.op == "lane":
            key, lanes = ("lane", operands), [expr]
        found[expr] = numbers.setdefault(key, len(numbers)), [lane for lane in lanes if lane in expr.axes]
    return found
