"""What a tensor in a loop body is, for all rows at once: a view of a storage.

Indexing, slicing, transposing and broadcasting only edit the view. Data moves when something reads or
writes through it, so views alias as they do in eager, and `padded[i][:n]` never copies a padded row.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import sympy
import torch
from torch import Tensor

from jagfuse.passes.batching.levels import Level

Shape = tuple[sympy.Expr, ...]
ZERO, ONE = sympy.Integer(0), sympy.Integer(1)


@dataclass(frozen=True)
class Frame:
    """How one tensor holds a body's tensor for every element of `scope`.

    Each ragged dimension is a further level, and has size 1 in the data: `[n, D]` for each row is held as
    `[total, 1, D]`. So dimension `d` of the body's tensor is always dimension `d + 1` of the data.
    """

    scope: Level
    shape: Shape
    levels: dict[int, Level]

    @property
    def bottom(self) -> Level:
        return [self.scope, *self.levels.values()][-1]


@dataclass(eq=False)
class Storage:
    frame: Frame
    data: Tensor
    owner: Level
    """Where it was made. Each element of this level has a tensor of its own, even while `data` is shared."""
    borrowed: list[tuple["Storage", int]] = field(default_factory=list)
    """The storages that this is a view of in eager. Here it is a copy, made at the given versions."""
    version: int = 0

    def whole(self) -> "View":
        return View(self, tuple(Term(dim=dim) for dim in range(len(self.frame.shape))), self.frame.shape)


@dataclass(frozen=True)
class Term:
    """A place along a storage's axis: `start + step * p`, for a position along `dim` or an entry of `index`."""

    start: sympy.Expr = ZERO
    step: int = 1
    dim: int | None = None
    index: "View | None" = None

    @property
    def is_plain(self) -> bool:
        return self.start == 0 and self.step == 1 and self.index is None


@dataclass(frozen=True)
class View:
    """A dimension that no term runs along is a broadcast."""

    storage: Storage
    terms: tuple[Term, ...]
    shape: Shape

    @property
    def dtype(self) -> torch.dtype:
        return self.storage.data.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    def moves_along(self, dim: int) -> bool:
        return any(term.dim == dim or (term.index and term.index.moves_along(dim)) for term in self.terms)

    def is_whole_axis(self, dim: int) -> bool:
        """Whether `dim` is all of a dense axis of the storage, so that a lookup checks the same bounds."""
        frame = self.storage.frame
        axes = [axis for axis, term in enumerate(self.terms) if term.dim == dim and term.is_plain]
        return bool(axes) and axes[0] not in frame.levels and frame.shape[axes[0]] == self.shape[dim]

    def rearranged(self, sources: Sequence[int | None], shape: Iterable[sympy.Expr] | None = None) -> "View":
        """Dimension `d` is the old dimension `sources[d]`, or new. Those left out are taken at their start."""
        shape = tuple(shape or (ONE if source is None else self.shape[source] for source in sources))
        places = {source: dim for dim, source in enumerate(sources) if source is not None}
        terms = (
            replace(term, dim=places.get(term.dim), index=term.index and term.index.rearranged(sources, shape))  # type: ignore[arg-type]
            for term in self.terms
        )
        return View(self.storage, tuple(terms), shape)

    def resized(self, dim: int, size: sympy.Expr) -> "View":
        return self.rearranged(range(self.rank), (*self.shape[:dim], size, *self.shape[dim + 1 :]))

    def narrowed(self, dim: int, start: sympy.Expr, size: sympy.Expr, step: int = 1) -> "View":
        terms = (
            replace(term, start=term.start + term.step * start, step=term.step * step) if term.dim == dim else term
            for term in self.terms
        )
        return replace(self, terms=tuple(terms)).resized(dim, size)

    def selected(self, dim: int, index: sympy.Expr) -> "View":
        return self.narrowed(dim, index, ONE).without([dim])

    def without(self, dims: Iterable[int]) -> "View":
        dropped = set(dims)
        return self.rearranged([dim for dim in range(self.rank) if dim not in dropped])

    def unsqueezed(self, dim: int) -> "View":
        return self.rearranged([*range(dim), None, *range(dim, self.rank)])

    def indexed(self, indices: dict[int, "View"], first: int, block: Shape) -> "View":
        """Looks up each of its dimensions in `indices`. The indices' common shape, `block`, goes at `first`."""
        kept = [dim for dim in range(self.rank) if dim not in indices]
        shape = (*(self.shape[dim] for dim in kept[:first]), *block, *(self.shape[dim] for dim in kept[first:]))
        result = self.rearranged([*kept[:first], *[None] * len(block), *kept[first:]], shape)
        inner = list(itertools.chain([None] * first, range(len(block)), [None] * (len(kept) - first)))
        terms = (
            replace(new, index=indices[old.dim].rearranged(inner, shape)) if old.dim in indices else new
            for old, new in zip(self.terms, result.terms, strict=True)
        )
        return replace(result, terms=tuple(terms))
