"""Where the rows of a batch, and the places in a row, lie among the dimensions of a tensor.

They need not be whole dimensions: `[B * L, D]` has both in one, and `[B * H, L, D]` has the rows outside the heads.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
from torch import Tensor

from jagfuse.ir.compat.dispatch import current_fake_mode
from jagfuse.ir.diagnostics import Declined

ONE = sympy.Integer(1)
ROW, PLACE, PARTNER = range(3)
Shape = Sequence[sympy.Expr]


class Axis(NamedTuple):
    dim: int
    """Counted from the end, as broadcasting does."""
    size: sympy.Expr
    inner: sympy.Expr = ONE
    """How many entries of the dimension one step along the axis passes."""

    @property
    def varies(self) -> bool:
        return self.size != 1

    def fills(self, shape: Shape) -> bool:
        return self.varies and shape[self.dim] == self.size


NOWHERE = Axis(0, ONE)


class Layout(NamedTuple):
    """An axis that a tensor is broadcast along is `NOWHERE`. Only the place then keeps its dimension, with size 1."""

    row: Axis
    place: Axis
    partner: Axis = NOWHERE
    """In attention, the place of the key."""

    @property
    def sizes(self) -> tuple[sympy.Expr, ...]:
        return tuple(axis.size for axis in self)

    def as_keys(self) -> "Layout":
        return Layout(self.row, NOWHERE, self.place if self.place.varies else NOWHERE)

    def carried(self, dims: Mapping[int, int], shape: Shape) -> "Layout":
        """In a tensor of `shape`, whose dimension `dims[d]` runs along this one's `d`, or is broadcast along it."""

        def moved(kind: int, axis: Axis) -> Axis:
            if (dim := dims.get(axis.dim)) is None:
                return NOWHERE
            if -dim <= len(shape) and shape[dim] != 1:
                return axis._replace(dim=dim)
            return Axis(dim, ONE) if kind == PLACE else NOWHERE

        return Layout(*map(moved, (ROW, PLACE, PARTNER), self))

    def reshaped(self, old: Shape, new: Shape) -> "Layout | None":
        """None if the reshape cuts an axis in two."""
        axes = [_reshaped(axis, tuple(old), tuple(new)) if axis.varies else NOWHERE for axis in self]
        return Layout(*filter(None, axes)) if all(axes) else None


def rows_at(dim: int, size: sympy.Expr, inner: sympy.Expr = ONE) -> Axis:
    return NOWHERE if size == 1 else Axis(dim, size, inner)


@functools.lru_cache(4096)
def quotient(whole: sympy.Expr, factor: sympy.Expr) -> sympy.Expr | None:
    """None unless `factor` divides `whole`, whatever the sizes are."""
    if factor == 0:
        return None
    result = whole / factor if (whole / factor).is_Rational else sympy.cancel(whole / factor)
    return result if sympy.denom(sympy.together(result)) == 1 else None


@functools.lru_cache(4096)
def _reshaped(axis: Axis, old: Shape, new: Shape) -> Axis | None:
    stride = axis.inner * math.prod(old[len(old) + axis.dim + 1 :])
    for dim in range(-1, -len(new) - 1, -1):
        if quotient(new[dim], stride * axis.size) is not None:
            return Axis(dim, axis.size, stride)
        if (stride := quotient(stride, new[dim])) is None:
            break
    return None


def as_size(size: sympy.Expr) -> Any:
    return int(size) if size.is_Integer else current_fake_mode().shape_env.create_symintnode(size, hint=None)


class Factors:
    """A shape, with each dimension split into its axes and the lanes around them.

    It moves the axes of a tensor to the front and back again. An axis may have any size there, or be left out.
    """

    def __init__(self, shape: Shape, layout: Layout) -> None:
        shape = (*[ONE] * (-layout.place.dim - len(shape)), *shape)
        self._dims = [_split(shape[dim], dim, layout) for dim in range(-len(shape), 0)]
        self._layout = layout
        self.lanes = [each for dim in self._dims for each in dim if not isinstance(each, int)]

    @property
    def whole(self) -> dict[int, Any]:
        """The size of each axis that the tensor varies along."""
        return {kind: as_size(axis.size) for kind, axis in enumerate(self._layout) if axis.varies}

    def shape(self, sizes: Mapping[int, Any]) -> list[Any]:
        return [math.prod(self._sizes(dim, sizes)) for dim in self._dims]

    def to_front(self, tensor: Tensor, sizes: Mapping[int, Any]) -> Tensor:
        """`[*axes, *lanes]`, of a tensor in which the axes have `sizes`."""
        kept = self._kept(list(sizes))
        return tensor.reshape(self._sizes(kept, sizes)).permute(_front_first(kept))

    def from_front(self, tensor: Tensor, kinds: Sequence[int]) -> Tensor:
        order = _front_first(self._kept(kinds))
        sizes = dict(zip(kinds, tensor.shape, strict=False))
        return tensor.permute([*map(order.index, range(len(order)))]).reshape(self.shape(sizes))

    def _kept(self, kinds: Sequence[int]) -> list[Any]:
        return [each for dim in self._dims for each in dim if not isinstance(each, int) or each in kinds]

    @staticmethod
    def _sizes(factors: Sequence[Any], sizes: Mapping[int, Any]) -> list[Any]:
        return [sizes.get(each, 1) if isinstance(each, int) else as_size(each) for each in factors]


def _front_first(factors: Sequence[Any]) -> list[int]:
    return sorted(range(len(factors)), key=lambda at: factors[at] if isinstance(factors[at], int) else PARTNER + 1)


def _split(size: sympy.Expr, dim: int, layout: Layout) -> list[Any]:
    """Outermost first: the kind of each axis in the dimension, and the size of each run of lanes."""
    axes = [(kind, axis) for kind, axis in enumerate(layout) if axis.dim == dim]
    axes.sort(key=lambda each: each[1].inner.subs(dict.fromkeys(each[1].inner.free_symbols, 1 << 20)))
    factors, passed = list[Any](), ONE
    for kind, axis in axes:
        factors += [quotient(axis.inner, passed), kind]
        passed = axis.inner * axis.size
    factors.append(quotient(size, passed))
    if any(each is None for each in factors):
        raise Declined("two sizes of the padded batch are not known to be equal")
    return [each for each in reversed(factors) if isinstance(each, int) or each != 1]
