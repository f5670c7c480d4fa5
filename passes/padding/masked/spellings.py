"""Gives each operation one spelling, so that the analysis of padding knows few operators."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.stand_ins.layers import encoder_layer, fused_attention
from jagfuse.ir.symbols import is_one, same, same_sizes
from jagfuse.passes.padding.masked.values import Value
from jagfuse.passes.padding.masked.wiring import LOSSES

aten = torch.ops.aten

_COMPOSITES = (
    *(aten.einsum, aten.take_along_dim, aten.type_as, aten.expand_as, aten.view_as, aten.reshape_as, aten.broadcast_to),
    *(aten.narrow, aten.movedim, aten.swapaxes, aten.mT, aten.t, aten.numpy_T, aten.concat, aten.concatenate),
    aten.broadcast_tensors,
)
_MAY_DO_NOTHING = (aten.alias, aten.to, aten.contiguous, aten.slice, aten.view, aten.reshape, aten.expand)


def _add_product(self: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = left @ right if alpha == 1 else left @ right * alpha
    return product if beta == 0 else product + (self if beta == 1 else self * beta)


def _fill_where(self: Tensor, indices: list[Tensor], value: Tensor, accumulate: bool) -> Tensor:
    return self.masked_fill(indices[0][(..., *[None] * (self.dim() - indices[0].dim()))], value)


def _flat_loss(op: Any, scores: Tensor, labels: Tensor, *settings: Any) -> Tensor:
    losses = op(scores.movedim(1, -1).flatten(0, -2), labels.flatten(), *settings)
    return losses.view(labels.shape) if losses.dim() else losses


_SIMPLER: dict[Any, Callable[..., Any]] = {
    aten.mm.default: torch.matmul,
    aten.bmm.default: torch.matmul,
    aten.baddbmm.default: _add_product,
    aten.dropout.default: lambda input, p, train: torch.native_dropout(input, p, True)[0],
    aten._transformer_encoder_layer_fwd.default: encoder_layer,
    aten._native_multi_head_attention.default: fused_attention,
}


def simpler(op: Any, arguments: Mapping[str, Any]) -> Callable[..., Any] | None:
    """A function that does the same as this call, with other operators."""
    if op.overloadpacket in LOSSES and len(arguments["self"].shape) > len(arguments["target"].shape) > 1:
        return functools.partial(_flat_loss, op)
    if op is aten.index_put.default:
        (mask, *others), value = arguments["indices"], arguments["values"]
        is_mask = mask is not None and mask.tensor.dtype == torch.bool and not others
        return _fill_where if is_mask and not value.shape and not arguments["accumulate"] else None
    return (
        op.decompose if op.overloadpacket in _COMPOSITES or op is aten.repeat_interleave.self_int else _SIMPLER.get(op)
    )


def unchanged(op: Any, arguments: Mapping[str, Any], result: Any) -> Value | None:
    """The operand that has the same values as `result`, if the call changes nothing."""
    if op is aten.dropout.default:
        return None if arguments["train"] and not same(arguments["p"], 0) else arguments["input"]
    if op is aten.cat.default:  # A cache starts as an empty vector, which may be joined to anything.
        source, *others = [each for each in arguments["tensors"] if each.shape != (0,)] or [None]
        return source if source and not others and source.tensor.dtype == result.dtype else None
    if op.overloadpacket not in _MAY_DO_NOTHING or not is_one(arguments.get("step", 1)):
        return None
    before = arguments["self"].tensor
    is_alike = (before.dtype, before.device) == (result.dtype, result.device)
    return arguments["self"] if is_alike and same_sizes(before.shape, result.shape) else None


def out_of_place(op: Any) -> Any:
    """The operator that returns what `op` writes to its first argument, or None."""
    name, _, overload = op.__name__.partition(".")
    return getattr(getattr(aten, name[:-1], None), overload, None) if name.endswith("_") else None
