"""Statistics, normalisations and losses, in terms of sums and maxima. Half precision is rounded once."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.reductions import accumulator
from jagfuse.ir.stand_ins.layers import encoder_layer, fused_attention
from jagfuse.ir.symbols import expression
from jagfuse.passes.batching.rules.reductions import dims_of
from jagfuse.passes.batching.rules.table import composite

aten = torch.ops.aten

_NONE, _MEAN = 0, 1  # ATen's numbers for `reduction=`


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(accumulator(tensor.dtype))


def _count(tensor: Tensor, dims: Any) -> Any:
    return math.prod(tensor.shape[dim] for dim in dims_of(tensor.dim(), dims))


@composite(aten.mean.default, aten.mean.dim)
def _mean(tensor: Tensor, dims: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    tensor = tensor.to(dtype or tensor.dtype)
    return (_wide(tensor).sum(dims, keepdim) / _count(tensor, dims)).to(tensor.dtype)


def _moments(tensor: Tensor, dims: Any, correction: Any, keepdim: bool) -> tuple[Tensor, Tensor]:
    wide = _wide(tensor)
    deviation = wide - _mean(wide, dims, True)
    freedom = torch.sym_max(_count(tensor, dims) - (1 if correction is None else correction), 0)
    variance, mean = (deviation * deviation).sum(dims, keepdim) / freedom, _mean(wide, dims, keepdim)
    if isinstance(correction, int | float) and correction < 0:
        variance = torch.where(mean.isnan(), torch.nan, variance)  # An empty row has none, whatever is divided by.
    return variance, mean


def _root(square: Tensor) -> Tensor:
    """A square root whose gradient at zero is zero, as that of `std` and of a norm is."""
    return torch.where(square == 0, 0, torch.where(square == 0, 1, square).sqrt())


@composite(aten.var_mean.correction)
def _var_mean(tensor: Tensor, dims: Any = None, correction: Any = None, keepdim: bool = False) -> list[Tensor]:
    return [each.to(tensor.dtype) for each in _moments(tensor, dims, correction, keepdim)]


@composite(aten.std_mean.correction)
def _std_mean(tensor: Tensor, dims: Any = None, correction: Any = None, keepdim: bool = False) -> list[Tensor]:
    variance, mean = _moments(tensor, dims, correction, keepdim)
    return [_root(variance).to(tensor.dtype), mean.to(tensor.dtype)]


composite(aten.var.correction)(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])
composite(aten.std.correction)(lambda *args, **kwargs: _std_mean(*args, **kwargs)[0])
composite(aten.logsumexp)(body_ops.logsumexp)
composite(aten._native_multi_head_attention.default)(fused_attention)
composite(aten._transformer_encoder_layer_fwd.default)(encoder_layer)


@composite(aten.linalg_vector_norm)
def _norm(tensor: Tensor, order: Any = 2, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    wide = _wide(tensor.to(dtype or tensor.dtype))
    for dim in dims_of(tensor.dim(), dims) if order < 0 else ():
        row_loop.assume(tensor.shape[dim] > 0, True, "RuntimeError", "an empty row has no norm of a negative order")
    if order == 2:
        result = _root((wide * wide).sum(dims, keepdim))
    elif order in (math.inf, -math.inf):
        result = (torch.amax if order > 0 else torch.amin)(wide.abs(), dims or (), keepdim)
    elif order in (0, 1):
        result = (wide.abs() if order else torch.where(wide == 0, wide.abs(), 1)).sum(dims, keepdim)
    else:
        total = (wide.abs() ** order).sum(dims, keepdim)
        result = torch.where(total == 0, 0 if order > 0 else math.inf, torch.where(total == 0, 1, total) ** (1 / order))
    return result.to(dtype or tensor.dtype)


@composite(aten.any)
def _any(tensor: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    return ((tensor != 0).sum(dims, keepdim) > 0).to(torch.uint8 if tensor.dtype == torch.uint8 else torch.bool)


@composite(aten.all)
def _all(tensor: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    return ((tensor == 0).sum(dims, keepdim) == 0).to(torch.uint8 if tensor.dtype == torch.uint8 else torch.bool)


composite(aten.count_nonzero)(lambda tensor, dims=None: (tensor != 0).sum(dims))


def _shifted(tensor: Tensor, dim: int) -> Tensor:
    if 0 in map(expression, tensor.shape):
        return _wide(tensor)
    return _wide(tensor) - body_ops.largest(_wide(tensor).detach(), dim)


@composite(aten._softmax)
def _softmax(tensor: Tensor, dim: int, to_float: bool) -> Tensor:
    weights = _shifted(tensor, dim).exp()
    return (weights / weights.sum(dim, keepdim=True)).to(torch.float32 if to_float else tensor.dtype)


@composite(aten._safe_softmax)
def _safe_softmax(tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.div(*body_ops.softmax_parts(tensor.to(dtype or tensor.dtype), dim)).to(dtype or tensor.dtype)


@composite(aten._log_softmax)
def _log_softmax(tensor: Tensor, dim: int, to_float: bool) -> Tensor:
    shifted = _shifted(tensor, dim)
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(torch.float32 if to_float else tensor.dtype)


def _normalised(tensor: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = _moments(tensor, dims, 0, True)
    scale = (variance + eps).rsqrt()
    return (_wide(tensor) - mean) * scale, mean.detach(), scale.detach()


def _affine(tensor: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    key = (..., *[None] * trailing)
    tensor = tensor if weight is None else tensor * weight[key]
    return tensor if bias is None else tensor + bias[key]


@composite(aten.native_layer_norm)
def _layer_norm(tensor: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    result, mean, scale = _normalised(tensor, list(range(-len(shape), 0)), eps)
    kept = getattr(weight, "dtype", tensor.dtype) if tensor.is_cpu else mean.dtype
    return _affine(result, weight, bias).to(tensor.dtype), mean.to(kept), scale.to(kept)


@composite(aten.native_batch_norm, aten._native_batch_norm_legit.default)
def _batch_norm(
    tensor: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    if training and mean is not None:
        raise Declined("batch normalisation updates its running statistics from row to row", "call it outside the loop")
    if training:
        result, mean, scale = _normalised(tensor, [0, *range(2, tensor.dim())], eps)
    else:
        scale = (_wide(variance) + eps).rsqrt()
        result = _affine(_affine(_wide(tensor), None, -mean, tensor.dim() - 2), scale, None, tensor.dim() - 2)
    return _affine(result, weight, bias, tensor.dim() - 2).to(tensor.dtype), mean, scale


@composite(aten.native_group_norm)
def _group_norm(
    tensor: Tensor, weight: Any, bias: Any, samples: Any, _: Any, area: Any, groups: int, eps: float
) -> Any:
    is_mixed = any(each is not None and each.dtype != tensor.dtype for each in (weight, bias))
    if is_mixed or row_loop.is_data_dependent(tensor.shape[1]) or not row_loop.is_data_dependent(tensor.numel()):
        return NotImplemented
    is_usual = (tensor.numel() > 0) & (tensor.shape[0] == samples) & (math.prod(tensor.shape[2:]) == area)
    row_loop.assume(is_usual, True, "AssumptionFailed", "a row that is normalised is empty, or has another size")
    grouped = _wide(tensor).unflatten(1, (groups, -1))
    variance, mean = _moments(grouped, list(range(2, grouped.dim())), 0, True)
    scale = (variance + eps).rsqrt()
    result = _affine(((grouped - mean) * scale).flatten(1, 2), weight, bias, tensor.dim() - 2)
    return result.to(tensor.dtype), *(each.reshape(samples, groups).to(tensor.dtype) for each in (mean, scale))


@composite(aten.nll_loss_forward, aten.nll_loss2d_forward)
def _nll_loss(scores: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
    dim, counted = min(scores.dim() - 1, 1), target != ignored
    if scores.dim() > 1:
        row_loop.assume(scores.shape[0] == target.shape[0], True, "ValueError", "scores and targets differ in number")
    classes = torch.where(counted, target, 0).long()
    share = counted if weight is None else torch.nn.functional.embedding(classes, weight[:, None])[..., 0] * counted
    losses = torch.where(counted, -_wide(scores).gather(dim, classes.unsqueeze(dim)).squeeze(dim) * share, 0)
    total = share.sum().to(losses.dtype)
    if reduction != _NONE:
        losses = losses.sum() / total if reduction == _MEAN else losses.sum()
    return losses.to(scores.dtype), total.to(scores.dtype)
