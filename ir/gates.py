"""Operators that change nothing in forward, and keep the rows that no result uses out of backward.

Eager never differentiates what a row computes and then drops. A batch does, with a gradient of zero, and zero times
an infinite slope is NaN. So such work takes its operands through `gate`, whose token travels beside the values to
`mark`. In backward the token goes the other way, and tells each gate which of its rows a gradient has reached.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from jagfuse.ir.reductions import column


@custom_op("jagfuse::gate", mutates_args=())
def gate(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A copy of `tensor`, and a token of zeros, one for each of its rows."""
    return tensor.clone(memory_format=torch.contiguous_format), tensor.new_zeros(len(tensor), dtype=torch.float32)


@custom_op("jagfuse::mark", mutates_args=())
def mark(tensor: Tensor, token: Tensor) -> Tensor:
    """A copy of `tensor`. The gradient of `token` is positive in the rows where that of the copy is not all zero."""
    return tensor.clone(memory_format=torch.contiguous_format)


@custom_op("jagfuse::gated_product", mutates_args=())
def gated_product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight`. A row whose gradient is all zero adds nothing to the weight's, even if it is not finite."""
    return rows.mm(weight)


gate.register_fake(lambda x: (x.new_empty(x.shape), x.new_empty(x.shape[:1], dtype=torch.float32)))
mark.register_fake(lambda tensor, token: tensor.new_empty(tensor.shape))
gated_product.register_fake(lambda rows, weight: rows.new_empty(rows.shape[0], weight.shape[1]))


def _nonzeros(gradient: Tensor) -> Tensor:
    """How many elements of each row are not zero."""
    flags = (gradient != 0).float()
    return flags.sum(list(range(1, flags.dim()))) if flags.dim() > 1 else flags


def _gate_backward(ctx: Any, gradient: Tensor, reached: Tensor) -> Tensor:
    return torch.where((column(reached, gradient) > 0) | (gradient == gradient), gradient, 0)


def _keep_constant(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    if not inputs[0].requires_grad:
        ctx.mark_non_differentiable(output)


def _product_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    rows, weight = ctx.saved_tensors
    return gradient.mm(weight.T), torch.where(_nonzeros(gradient)[:, None] > 0, rows, 0).T.mm(gradient)


gate.register_autograd(_gate_backward)
mark.register_autograd(lambda ctx, gradient: (gradient, _nonzeros(gradient)), setup_context=_keep_constant)
gated_product.register_autograd(
    _product_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)
