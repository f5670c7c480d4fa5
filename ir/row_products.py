"""Products with a large weight for each row. Each row is one call of BLAS, which nothing beats at that size."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from jagfuse.ir.errors import CHECKS
from jagfuse.ir.jagged import LENGTHS_OUT_OF_RANGE, WAITS
from jagfuse.ir.symbols import is_one


@custom_op("jagfuse::row_products", mutates_args=(), tags=WAITS)
def row_products(items: Tensor, lengths: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """`[total, k]` times `[rows, k, n]` to `[total, n]`: each item meets the weight of its row.

    `weights` are the pieces of that stack, which need not lie together.
    """
    result = items.new_empty(len(items), weights[0].shape[2])
    for (own, into), weight in zip(_rows(lengths, items, result), itertools.chain(*weights), strict=True):
        torch.mm(own, weight, out=into)
    return result


@custom_op("jagfuse::row_outer_products", mutates_args=(), tags=WAITS)
def row_outer_products(left: Tensor, right: Tensor, lengths: Tensor) -> Tensor:
    """`[total, k]` and `[total, n]` to `[rows, k, n]`: the sum of their outer products in each row."""
    result = left.new_empty(len(lengths), left.shape[1], right.shape[1])
    for (first, second), into in zip(_rows(lengths, left, right), result, strict=True):
        torch.mm(first.T, second, out=into)
    return result


def _rows(lengths: Tensor, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    sizes = lengths.tolist()
    if min(sizes, default=0) < 0 or sum(sizes) != len(tensors[0]):
        raise CHECKS["RuntimeError"](LENGTHS_OUT_OF_RANGE)
    return list(zip(*(each.split(sizes) for each in tensors), strict=True)) if sizes else []


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, list[Tensor]]:
    items, lengths, *weights = ctx.saved_tensors
    # The weights' gradient lies as they do, or autograd would copy it.
    if is_one(weights[0].stride(1)):
        stack = row_outer_products(gradient, items, lengths).mT
    else:
        stack = row_outer_products(items, gradient, lengths)
    pieces = stack.split([each.shape[0] for each in weights]) if weights[1:] else [stack]
    return row_products(gradient, lengths, [each.mT for each in weights]), None, list(pieces)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2], *inputs[2])


row_products.register_fake(lambda items, lengths, weights: items.new_empty(items.shape[0], weights[0].shape[2]))
row_outer_products.register_fake(
    lambda left, right, lengths: left.new_empty(*lengths.shape, left.shape[1], right.shape[1])
)
row_products.register_autograd(_backward, setup_context=_save)
