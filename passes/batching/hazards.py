"""Makes sure that running all rows at once is the same as running them in turn.

It is, if no place that one row writes is read or written by another. Where the indices do not prove that,
the rows need a scan. Or else each claims the places that it touches at run time, and the batched code gives up if a
claim is lost.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.levels import Level
from jagfuse.passes.batching.memory import Access
from jagfuse.passes.batching.views import Storage, Term, View


def separate_rows(
    batch: Batch, index: sympy.Symbol, accesses: Sequence[Access], may_meet: Callable[[Storage, bool], None]
) -> None:
    """Makes sure that no row of the loop over `index` touches what another writes, among `accesses`.

    `may_meet` is told of each tensor for which that is not proved, and must raise if it is told that they do.
    """
    loop = batch.loops[index]
    by_storage: dict[Storage, list[Access]] = defaultdict(list)
    for access in accesses:
        if not access.view.storage.owner.is_within(loop) and (access.view.storage, loop) not in batch.scanned:
            by_storage[access.view.storage].append(access)
    for storage, uses in by_storage.items():
        if {use.kind for use in uses} in ({"read"}, {"add"}):
            continue
        columns = list(zip(*(use.view.terms for use in uses), strict=True))
        if any(_never_meet(batch, index, terms) for terms in columns):
            continue
        if any(_is_own_piece(batch, loop, uses, axis) for axis in range(len(columns))):
            continue
        axes = [axis for axis, terms in enumerate(columns) if all(_varies(batch, loop, term) for term in terms)]
        shifts = (
            {each for each in columns[axes[0]] if each.index is None and _is_affine(batch, index, each)} if axes else ()
        )
        may_meet(storage, not axes or len(shifts) > 1)
        # The rows of an inner loop may differ by the place that an outer one chose.
        outermost = loop.below(storage.owner)[0]
        axes = [axis for axis, terms in enumerate(columns) if all(_varies(batch, outermost, term) for term in terms)]
        _check_claims(batch, loop, storage, uses, axes)


def is_own_row(batch: Batch, index: sympy.Symbol, term: Term) -> bool:
    """Whether `term` is a single place, and another for each value of `index`."""
    return term.index is None and term.dim is None and _is_affine(batch, index, term)


def _never_meet(batch: Batch, index: sympy.Symbol, terms: Sequence[Term]) -> bool:
    """Whether `terms` are single places that move in step, and are the same, interleaved, or a whole loop apart."""
    if not all(is_own_row(batch, index, term) for term in terms):
        return False
    slope, count = abs(terms[0].start.coeff(index)), batch.loop_counts[index]

    def is_clear(gap: sympy.Expr) -> bool:
        if gap == 0 or (gap.is_Integer and gap % slope):
            return True
        spares = [side - slope * count for side in (gap, -gap)]
        return any(batch.is_fixed(spare) and statically_known_true(batch.number(spare) >= 0) for spare in spares)

    return all(is_clear(first - second) for first, second in itertools.combinations({t.start for t in terms}, 2))


def _is_affine(batch: Batch, index: sympy.Symbol, term: Term) -> bool:
    slope = term.start.coeff(index)
    return bool(slope.is_Integer and slope) and not batch.scope([term.start - slope * index]).is_within(
        batch.loops[index]
    )


def _is_own_piece(batch: Batch, loop: Level, uses: Sequence[Access], axis: int) -> bool:
    """Whether every use is of one and the same piece of a split."""
    spans = {(use.view.terms[axis], use.view.shape[use.view.terms[axis].dim or 0]) for use in uses if use.view.rank}
    (term, length), *others = spans or [(Term(), sympy.Integer(0))]
    if others or term.dim is None or term.index or term.step != 1 or not all(use.view.rank for use in uses):
        return False
    if batch.scope([term.start]) is not loop or batch.scope([length]) is not loop:
        return False
    return batch.on(term.start, loop) is loop.child(batch.on(length, loop)).starts


def _varies(batch: Batch, loop: Level, term: Term) -> bool:
    return batch.scope([term.start]).is_within(loop) or batch.scope_of(filter(None, [term.index])).is_within(loop)


def _check_claims(batch: Batch, loop: Level, storage: Storage, uses: Sequence[Access], axes: list[int]) -> None:
    with batch.inside(storage.owner):
        claims = batch.full(tuple(storage.frame.shape[axis] for axis in axes), -1, torch.long).storage
    row = batch.scalar(batch.name(loop, loop.numbers))
    places = []
    for use in uses:
        view = View(claims, tuple(use.view.terms[axis] for axis in axes), use.view.shape)
        places.append((view.without(dim for dim in range(view.rank) if not view.moves_along(dim)), use.level))
    with batch.unlogged():
        for view, level in places:
            with batch.inside(level):
                batch.write(view, batch.expand(row, view.shape))
        for view, level in places:
            with batch.inside(level):
                kept = batch.map(torch.eq, view, row)
                batch.require_all(kept, "AssumptionFailed", "two rows of a loop use the same place, and one writes it")
