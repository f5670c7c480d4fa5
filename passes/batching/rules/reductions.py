"""Reductions, scans and sorts. Along a dense dimension they are the same operator, one dimension over."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir import body_ops
from jagfuse.ir.reductions import REDUCTIONS, column
from jagfuse.passes.batching import groups
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.rules.table import composite, rule
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.views import View

aten = torch.ops.aten


def dims_of(rank: int, dims: int | Sequence[int] | None) -> list[int]:
    """None, or an empty list, means all."""
    chosen = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted({dim % rank for dim in chosen}) if rank else []


def _finished(view: View, dims: Sequence[int], keepdim: bool) -> View:
    return view if keepdim else view.without(dims)


def _require_items(batch: Batch, view: View, dims: Sequence[int], error: str) -> None:
    for size in (view.shape[dim] for dim in dims if batch.varies(view.shape[dim]) or view.shape[dim] == 0):
        batch.require_that(lambda n: n > 0, [size], error, "a row is empty, so it has no maximum or minimum")


def _reduce(kind: str, batch: Batch, step: Step, view: View, dims: Any = None, keepdim: bool = False, **_: Any) -> View:
    error, dims = "RuntimeError" if dims is None else "IndexError", dims_of(view.rank, dims)
    if REDUCTIONS[kind].picks:
        _require_items(batch, view, dims, error)
    view = view if view.dtype == step.result.dtype else batch.copy(view, step.result.dtype)
    of_a_group = kind == "sum" and groups.summed(batch, step.args[0], view, dims)
    return _finished(of_a_group or batch.reduce(view, dims, kind), dims, keepdim)


for _kind, _reduction in REDUCTIONS.items():
    rule(*_reduction.operators)(functools.partial(_reduce, _kind))
rule(aten.max.default)(functools.partial(_reduce, "amax"))
rule(aten.min.default)(functools.partial(_reduce, "amin"))


@rule(body_ops.largest)
def _largest(batch: Batch, step: Step, view: View, dims: Any) -> View:
    return batch.reduce(view, dims_of(view.rank, dims), "amax")


@rule(aten.max.dim, aten.min.dim)
def _extreme_and_place(batch: Batch, step: Step, view: View, dim: int, keepdim: bool = False) -> tuple[View, View]:
    dims = dims_of(view.rank, dim)
    if not dims:
        return batch.copy(view), batch.full((), 0, torch.long)
    _require_items(batch, view, dims, "IndexError")
    values = batch.reduce(view, dims, step.op.overloadpacket.__name__)
    places = batch.arange(view.shape[dims[0]]).rearranged([0, *[None] * (view.rank - 1 - dims[0])])

    def candidates(item: Tensor, extreme: Tensor, place: Tensor) -> Tensor:
        return torch.where((item == extreme) | (item != item), place, torch.iinfo(torch.long).max)

    first = batch.reduce(batch.map(candidates, view, values, places), dims, "amin")
    return _finished(values, dims, keepdim), _finished(first, dims, keepdim)


def _place_of(extreme: Any, tensor: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is not None:
        return extreme(tensor, dim, keepdim)[1]
    return extreme(tensor.reshape(-1), 0)[1].reshape([1] * tensor.dim() * keepdim)


composite(aten.argmax)(lambda *args: _place_of(torch.max, *args))
composite(aten.argmin)(lambda *args: _place_of(torch.min, *args))


@rule(aten.cumsum)
def cumsum(batch: Batch, step: Step, view: View, dim: int, **_: Any) -> View:
    terms = batch.copy(view, step.result.dtype)
    return running_sum(batch, terms, dim % view.rank) if view.rank else terms


def running_sum(batch: Batch, view: View, dim: int) -> View:
    frame = batch.frame_for([view], view.shape, last=[dim])
    data = batch.read(view, frame)
    return batch.wrap(frame.bottom.scan(data) if dim in frame.levels else data.cumsum(dim + 1, dtype=data.dtype), frame)


@rule(aten.sort)
def _sort(batch: Batch, step: Step, view: View, dim: int = -1, descending: bool = False, **_: Any) -> list[View]:
    """A ragged sort is two sorts of all the items: by value, then stably by row."""
    dim %= view.rank
    frame = batch.frame_for([view], view.shape, last=[dim])
    data, level = batch.read(view, frame), frame.bottom
    if dim not in frame.levels:
        return [batch.wrap(each, frame) for each in data.sort(stable=True, dim=dim + 1, descending=descending)]
    assert level.parent is not None
    by_value = data.sort(stable=True, dim=0, descending=descending).indices
    rows = column(level.lift(level.parent.numbers, level.parent), data).expand_as(data)
    order = by_value.gather(0, rows.gather(0, by_value).sort(stable=True, dim=0).indices)
    places = order - column(level.lift(level.starts, level.parent), data)
    return [batch.wrap(data.gather(0, order), frame), batch.wrap(places, frame)]
