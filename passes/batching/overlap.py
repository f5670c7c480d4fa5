"""An operator that writes a tensor while it reads another part of the same memory.

Where the two overlap, eager raises, or gives a result that depends on the order of its inner loop. So they must be
apart, or for a pointwise operator the very same.
"""

import functools
from collections.abc import Iterator

import sympy
from torch import Tensor

from jagfuse.ir.diagnostics import Declined
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.views import ONE, View


def require_apart(batch: Batch, target: View, operand: View, may_coincide: bool) -> None:
    if target.storage is not operand.storage or any(term.index for term in (*target.terms, *operand.terms)):
        raise Declined("the loop changes a tensor in place by a detached or reshaped view of it", "clone that view")
    gaps = list(_gaps(target, operand))
    shifts = _shifts(target, operand) if may_coincide else [ONE]
    if any(gap.is_Integer and gap >= 0 for gap in gaps) or not any(shift != 0 for shift in shifts):
        return

    def is_safe(*values: Tensor) -> Tensor:
        coincide = functools.reduce(Tensor.logical_and, (shift == 0 for shift in values[len(gaps) :]))
        return functools.reduce(Tensor.logical_or, (gap >= 0 for gap in values[: len(gaps)]), coincide)

    batch.require_that(is_safe, [*gaps, *shifts], "AssumptionFailed", "an operator writes over what it reads")


def _gaps(first: View, second: View) -> Iterator[sympy.Expr]:
    """The views share no element if any of these is not negative."""
    for one, other in ((first, second), (second, first)):
        yield from (-size for size in one.shape)
        for own, theirs in zip(one.terms, other.terms, strict=True):
            count, distance = ONE if own.dim is None else one.shape[own.dim], theirs.start - own.start
            if own.step > 0 and theirs.step > 0:
                yield distance - own.step * (count - 1) - 1
            if own.step == theirs.step and distance.is_Integer:
                yield sympy.Integer(distance % abs(own.step) - 1)


def _shifts(first: View, second: View) -> list[sympy.Expr]:
    """The views are the same if all of these are zero."""
    terms = list(zip(first.terms, second.terms, strict=True))
    if first.rank != second.rank or any((own.dim, own.step) != (theirs.dim, theirs.step) for own, theirs in terms):
        return [ONE]
    sizes = zip(first.shape, second.shape, strict=True)
    return [own.start - theirs.start for own, theirs in terms] + [own - theirs for own, theirs in sizes]
