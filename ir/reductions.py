"""The ways to reduce the items of a row. The batcher, the reference, autograd and both targets all read this table."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

aten, ops = torch.ops.aten, torch.ops.jagfuse


@dataclass(frozen=True)
class Reduction:
    combine: str
    """The operation of the loop IR that joins two partial results."""
    identity: Callable[[torch.dtype], float]
    """What an empty row gives."""
    gradient: Callable[[Tensor, Any, Tensor, int], Tensor]
    """The items' gradient, from the result's gradient, the items, the lengths and the number of items."""
    dense: Callable[[Tensor, list[int], bool], Tensor]
    """Reduces along dense dimensions, which are kept if the last argument says so."""
    scatter: str
    """The name that `scatter_reduce`, the reference, has for this reduction."""
    operators: Sequence[Any] = ()
    """The ATen operators that it batches. They take `(tensor, dims, keepdim)`."""
    picks: bool = False
    """Whether the result is one of the items. Eager then refuses an empty row, and nothing is rounded."""
    reads_items: bool = True
    """Whether the gradient does."""


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def column(vector: Tensor, like: Tensor) -> Tensor:
    """`[n]` as `[n, 1, ...]`, to broadcast against `like`."""
    return vector[(slice(None), *[None] * (like.dim() - 1))]


def _lowest(dtype: torch.dtype) -> float:
    return False if dtype == torch.bool else -torch.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def _highest(dtype: torch.dtype) -> float:
    return True if dtype == torch.bool else torch.inf if dtype.is_floating_point else torch.iinfo(dtype).max


def _to_every_item(gradient: Tensor, items: None, lengths: Tensor, total: int) -> Tensor:
    return ops.broadcast(gradient, lengths, total)


def _times_the_others(gradient: Tensor, items: Tensor, lengths: Tensor, total: int) -> Tensor:
    """The product of the other items is found by division, so zeros are left out of it, and counted."""
    is_zero = (wide := items.to(accumulator(items.dtype))) == 0
    factors = torch.where(is_zero, 1, wide)
    other_zeros = ops.broadcast(ops.reduce(is_zero.long(), lengths, "sum"), lengths, total) - is_zero.long()
    scaled = ops.broadcast(gradient * ops.reduce(factors, lengths, "prod"), lengths, total)
    return (scaled / factors * (other_zeros == 0)).to(items.dtype)


def _winners(kind: str, items: Tensor, lengths: Tensor, total: int) -> Tensor:
    """NaN beats every number, as in eager. The extreme is found again, so that forward need not store it."""
    return (items == ops.broadcast(ops.reduce(items, lengths, kind), lengths, total)) | (items != items)


def _shared_by_ties(kind: str, gradient: Tensor, items: Tensor, lengths: Tensor, total: int) -> Tensor:
    winners = _winners(kind, items, lengths, total)
    share = gradient / ops.reduce(winners.long(), lengths, "sum").clamp(min=1)
    return torch.where(winners, ops.broadcast(share, lengths, total), 0)


def _to_the_first(kind: str, gradient: Tensor, items: Tensor, lengths: Tensor, total: int) -> Tensor:
    winners, place = _winners(kind, items, lengths, total), column(ops.positions(lengths, total), items)
    first = ops.reduce(torch.where(winners, place, _highest(torch.int64)), lengths, "amin")
    return torch.where(place == ops.broadcast(first, lengths, total), ops.broadcast(gradient, lengths, total), 0)


def _each_in_turn(reduce: Callable[..., Tensor], tensor: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return functools.reduce(lambda result, dim: reduce(result, dim, keepdim), sorted(dims, reverse=True), tensor)


def _extremes(name: str, identity: Callable[[torch.dtype], float]) -> dict[str, Reduction]:
    """Two records: ties share the gradient of `amax`, and the first of them gets all of it under `max`."""
    tied, extreme = f"a{name}", functools.partial(Reduction, f"{name}imum", identity, picks=True)
    with_place = functools.partial(_each_in_turn, lambda *args: getattr(torch, name)(*args).values)
    return {
        tied: extreme(
            functools.partial(_shared_by_ties, tied), getattr(torch, tied), tied, [getattr(aten, tied).default]
        ),
        name: extreme(functools.partial(_to_the_first, name), with_place, tied),
    }


REDUCTIONS = {
    "sum": Reduction(
        combine="add",
        identity=lambda dtype: 0,
        gradient=_to_every_item,
        dense=torch.sum,
        scatter="sum",
        operators=[aten.sum.default, aten.sum.dim_IntList],
        reads_items=False,
    ),
    "prod": Reduction(
        combine="mul",
        identity=lambda dtype: 1,
        gradient=_times_the_others,
        dense=functools.partial(_each_in_turn, torch.prod),
        scatter="prod",
        operators=[aten.prod.default, aten.prod.dim_int],
    ),
    **_extremes("max", _lowest),
    **_extremes("min", _highest),
}


def identity_of(combine: str, dtype: torch.dtype) -> float:
    return next(each for each in REDUCTIONS.values() if each.combine == combine).identity(dtype)
