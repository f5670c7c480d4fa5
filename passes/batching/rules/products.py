"""Matrix products.

With a shared matrix, all rows make one large product for BLAS, and with a large matrix of its own, each row makes
one. Any other product is a multiplication and a sum, which the fuser turns into tiles.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.gates import gated_product
from jagfuse.ir.reductions import accumulator
from jagfuse.ir.row_products import row_products
from jagfuse.ir.symbols import same
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.rules.shapes import cat
from jagfuse.passes.batching.rules.table import composite, rule
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.views import ONE, ZERO, View

aten = torch.ops.aten

# From here on, a weight and its gradient no longer fit the second cache, and tiles lose to BLAS in backward.
LARGE_WEIGHT = 2**16


@rule(aten.mm.default, aten.bmm.default)
def _product(batch: Batch, step: Step, left: View, right: View) -> View:
    _refuse_mixed_types(left, right)
    batch.require_equal(left.shape[-1], right.shape[-2])
    side, is_gated = shared_matrix(batch, left, right), step.is_droppable and any(map(batch.learns, step.args))
    inner = min(left.shape[-1], right.shape[-2], key=batch.varies)
    left, right = left.resized(left.rank - 1, inner), right.resized(right.rank - 2, inner)
    if side == 1:
        return _by_pieces(batch, step, left, right) or _with_weight(batch, left, right, is_gated)
    if side == 0:
        return _transposed(_with_weight(batch, _transposed(right), _transposed(left), is_gated))
    if not any(map(batch.varies, (*left.shape, *right.shape))) and 1 not in (left.shape[-2], right.shape[-1]):
        frame = batch.frame_for([left, right], ())
        return batch.wrap(batch.read(left, frame) @ batch.read(right, frame), frame)
    if _is_large_own_weight(batch, right, left):
        return _with_own_weight(batch, left, right)
    if _is_large_own_weight(batch, left, right):
        return _transposed(_with_own_weight(batch, _transposed(right), _transposed(left)))
    # Widened before they meet, so that backward rounds each factor's gradient once, and not each term of it.
    dtype, dim, is_turned = left.dtype, left.rank - 1, _is_turned(right)
    if accumulator(dtype) != dtype:
        left, right = (batch.copy(each, accumulator(dtype)) for each in (left, right))
    if is_turned:  # The terms lie as the factor does, and so then does its gradient.
        left, right, dim = left.unsqueezed(dim), _transposed(right).unsqueezed(dim - 1), dim + 1
    else:
        left, right = left.unsqueezed(dim + 1), right.unsqueezed(dim - 1)
    terms = batch.map(torch.mul, left, right)
    return batch.copy(batch.reduce(terms, [dim], "sum").without([dim]), dtype)


def _refuse_mixed_types(left: View | Tensor, right: View | Tensor) -> None:
    """Eager raises, though fake tensors do not."""
    if left.dtype != right.dtype:
        raise Declined(f"a matrix product mixes {left.dtype} and {right.dtype}", "convert one of them")


def shared_matrix(batch: Batch, left: View, right: View) -> int | None:
    """Which operand, if either, is one matrix for all rows, and is worth a call of BLAS."""
    if _is_weight(batch, right) and right.shape[-1] != 1:
        return 1
    return 0 if _is_weight(batch, left) and left.shape[-2] != 1 else None


def _is_weight(batch: Batch, view: View) -> bool:
    one_matrix = view.rank == 2 or not view.moves_along(0) or view.shape[0] == 1
    return (
        one_matrix
        and batch.scope_of([view.without(range(view.rank - 2))]) is batch.root
        and not any(map(batch.varies, view.shape[-2:]))
    )


def _is_turned(matrix: View) -> bool:
    """Whether its last two dimensions are dense, and run along its storage in the other order."""
    dims = [term.dim for axis, term in enumerate(matrix.terms) if axis not in matrix.storage.frame.levels]
    return [dim for dim in dims if dim in (matrix.rank - 2, matrix.rank - 1)] == [matrix.rank - 1, matrix.rank - 2]


def _transposed(view: View) -> View:
    return view.rearranged([*range(view.rank - 2), view.rank - 1, view.rank - 2])


def _with_weight(batch: Batch, rows: View, weight: View, is_gated: bool) -> View:
    weight = weight.without(range(weight.rank - 2))
    frame = batch.frame_for([rows], rows.shape)
    data, matrix = batch.read(rows, frame), batch.read(weight, batch.frame(weight.shape, batch.root)).squeeze(0)
    product = gated_product if is_gated else torch.mm
    return batch.wrap(product(data.flatten(0, -2), matrix).reshape(*data.shape[:-1], matrix.shape[1]), frame)


def _by_pieces(batch: Batch, step: Step, rows: View, weight: View) -> View | None:
    """`cat([items, query.expand_as(items)], 1) @ weight`, in which the query meets its part of the weight only once."""
    pieces = batch.joined.get(rows.storage, [])
    is_whole = rows.rank == 2 and rows == rows.storage.whole() and batch.varies(rows.shape[0])
    if not is_whole or any(batch.varies(piece.shape[1]) for piece in pieces):
        return None
    if step.is_droppable or accumulator(rows.dtype) != rows.dtype:
        return None
    starts = itertools.accumulate((piece.shape[1] for piece in pieces), initial=ZERO)
    parts = [(piece, weight.narrowed(0, start, piece.shape[1])) for piece, start in zip(pieces, starts, strict=False)]
    own = [(piece, part) for piece, part in parts if piece.moves_along(0)]
    common = [(piece.resized(0, ONE), part) for piece, part in parts if not piece.moves_along(0)]
    if not (own and common):
        return None

    def product(pairs: list[tuple[View, View]], is_gated: bool) -> View:
        left, right = zip(*pairs, strict=True)
        return _with_weight(batch, cat(batch, step, left, 1), cat(batch, step, right, 0), is_gated)

    # An empty row drops its query, which may be NaN.
    return batch.map(torch.add, product(own, False), product(common, True))


def _is_large_own_weight(batch: Batch, weight: View, items: View) -> bool:
    """Whether `weight` is a large matrix that the loop takes from a stack in order, so that none is copied."""
    if weight.rank != 2 or any(map(batch.varies, weight.shape)) or not any(map(batch.varies, items.shape)):
        return False
    scope, starts = batch.scope_of([weight]), [term.start for term in weight.terms if batch.varies(term.start)]
    is_in_order = all(batch.loops.get(start) is scope for start in starts) and not any(t.index for t in weight.terms)
    elements = weight.shape[0] * weight.shape[1]
    is_large = batch.is_fixed(elements) and guard_or_false(batch.number(elements) >= LARGE_WEIGHT)
    return scope.depth == 1 and is_in_order and is_large


def _with_own_weight(batch: Batch, items: View, weight: View) -> View:
    scope, frame = batch.scope_of([weight]), batch.frame_for([items, weight], items.shape)
    assert frame.bottom.parent is not None
    lengths = frame.bottom.parent.reduce(frame.bottom.lengths, scope, "sum")
    members = batch.stacks.get(weight.storage, [])
    if members and same(scope.size, len(members)):
        weights = [
            batch.whole(View(batch.shared(each).storage, weight.terms[1:], weight.shape))[None] for each in members
        ]
    else:
        weights = [batch.read(weight, batch.frame(weight.shape, scope))]
    return batch.wrap(row_products(batch.read(items, frame).squeeze(1), lengths, weights).unsqueeze(1), frame)


def _with_bias(product: Tensor, bias: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    _refuse_mixed_types(product, bias)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


composite(aten.mv)(lambda matrix, vector: matrix.mm(vector.unsqueeze(1)).squeeze(1))
composite(aten.dot)(lambda left, right: left.unsqueeze(0).mv(right).squeeze(0))
composite(aten.addmm.default)(lambda bias, left, right, **scales: _with_bias(left.mm(right), bias, **scales))
composite(aten.addmv)(lambda bias, left, right, **scales: _with_bias(left.mv(right), bias, **scales))
composite(aten.baddbmm.default)(lambda bias, left, right, **scales: _with_bias(left.bmm(right), bias, **scales))
