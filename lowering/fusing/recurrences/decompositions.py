"""Operators that a row kernel leaves to others, in terms of those that it computes. A step must do them itself."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jagfuse.ir.jagged import ops
from jagfuse.ir.reductions import accumulator
from jagfuse.lowering.fusing import pointwise

aten = torch.ops.aten

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
# The floats in a cache line.
_LINE = 16


def _decomposes(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: DECOMPOSITIONS.update(dict.fromkeys(operators, function)) or function


@_decomposes(ops.gate.default)
def _gate(tensor: Tensor) -> tuple[Tensor, Tensor]:
    return tensor.clone(), tensor.new_zeros(tensor.shape[:1], dtype=torch.float32)


@_decomposes(ops.mark.default)
def _mark(tensor: Tensor, token: Tensor) -> Tensor:
    return tensor.clone()


@_decomposes(aten.bmm.default)
def _product(left: Tensor, right: Tensor) -> Tensor:
    wide = accumulator(left.dtype)
    return (left.to(wide).unsqueeze(-1) * right.to(wide).unsqueeze(-3)).sum(-2).to(left.dtype)


@_decomposes(aten.mm.default, ops.gated_product.default)
def _product_with_weight(rows: Tensor, weight: Tensor) -> Tensor:
    """The weight is copied once, into rows an odd number of cache lines apart, which no step then needs to pack."""
    columns, wide = weight.shape[1], weight.to(accumulator(weight.dtype))
    margin = ((columns + _LINE - 1) & -_LINE | _LINE) - columns if isinstance(columns, int) else 0
    return _product(rows, F.pad(wide, (0, margin))[:, :columns] if margin else wide.contiguous())


def _counting(tensor: Tensor, dim: int) -> Tensor:
    """Each element's place along `dim`."""
    places = torch.arange(tensor.shape[dim], device=tensor.device)
    return places.view(-1, *[1] * (tensor.dim() - 1 - dim % tensor.dim())).expand(tensor.shape)


def _places(index: Tensor, dim: int) -> list[Tensor]:
    return [index if each == dim % index.dim() else _counting(index, each) for each in range(index.dim())]


@_decomposes(aten.gather.default)
def _gather(tensor: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return ops.take(tensor, _places(index, dim))


@_decomposes(aten.scatter.src)
def _scatter(tensor: Tensor, dim: int, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return ops.put(tensor, _places(index, dim), source[tuple(map(slice, index.shape))], accumulate)


@_decomposes(aten.scatter_add.default)
def _scatter_add(tensor: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter(tensor, dim, index, source, True)


def _extreme(reduce: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def with_its_place(tensor: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
        best = reduce(tensor, dim, True)
        places = torch.where((tensor == best) | (tensor != tensor), _counting(tensor, dim), tensor.shape[dim])
        return best if keepdim else best.squeeze(dim), places.amin(dim, keepdim)

    return with_its_place


DECOMPOSITIONS[aten.max.dim], DECOMPOSITIONS[aten.min.dim] = _extreme(torch.amax), _extreme(torch.amin)
DECOMPOSITIONS[aten.argmax.default] = lambda *args: _extreme(torch.amax)(*args)[1]
DECOMPOSITIONS[aten.argmin.default] = lambda *args: _extreme(torch.amin)(*args)[1]


@_decomposes(aten.cumsum.default)
def _running_sum(tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    terms = tensor.movedim(dim, -1).unsqueeze(-2)
    places = torch.arange(tensor.shape[dim], device=tensor.device)
    return torch.where(places <= places[:, None], terms, terms.new_zeros(())).sum(-1, dtype=dtype).movedim(-1, dim)


@_decomposes(aten.add.Tensor)
def _add(left: Tensor, right: Any, alpha: float = 1) -> Any:
    return NotImplemented if alpha == 1 else left + right * alpha


@_decomposes(aten.sub.Tensor)
def _subtract(left: Tensor, right: Any, alpha: float = 1) -> Any:
    return NotImplemented if alpha == 1 else left - right * alpha


@_decomposes(aten.pow.Tensor_Scalar)
def _power(base: Tensor, exponent: Any) -> Any:
    if exponent in pointwise.POWERS or not (base.is_floating_point() and math.isfinite(exponent)):
        return NotImplemented
    size = (base.double().abs().log() * exponent).exp()
    of_negative = (-size if exponent % 2 else size) if exponent % 1 == 0 else math.nan
    return torch.where(base < 0, of_negative, size).to(base.dtype)


@_decomposes(aten.pow.Scalar)
def _power_of_a_number(base: Any, exponent: Tensor) -> Any:
    is_plain = exponent.is_floating_point() and 0 < base < math.inf and base != 1
    return (exponent.double() * math.log(base)).exp().to(exponent.dtype) if is_plain else NotImplemented


@_decomposes(aten.expm1.default)
def _expm1(x: Tensor) -> Tensor:
    half = (x / 2).tanh()
    return torch.where(x < 1, 2 * half / (1 - half), x.exp() - 1)


@_decomposes(aten.round.default)
def _round(x: Tensor) -> Tensor:
    """Halves go to the even neighbour."""
    below = x.abs().floor()
    rest, is_odd = x.abs() - below, (below / 2).floor() * 2 != below
    return torch.where(x == x.floor(), x, (below + ((rest > 0.5) | ((rest == 0.5) & is_odd))) * x.sign())


DECOMPOSITIONS |= {
    aten.addcmul.default: lambda base, left, right, value=1: base + value * left * right,
    aten.addcdiv.default: lambda base, left, right, value=1: base + value * left / right,
    aten.ceil.default: lambda x: -(-x).floor(),
    aten.trunc.default: lambda x: torch.where(x < 0, -(-x).floor(), x.floor()),
}
