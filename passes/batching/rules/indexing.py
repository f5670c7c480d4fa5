"""Indexing by tensors: lookups, scatters, masks and repeats."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.symbols import is_one
from jagfuse.ir.tables import WANTS_SPARSE_GRADIENT
from jagfuse.passes.batching import groups
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.levels import deepest
from jagfuse.passes.batching.rules.pointwise import prepared
from jagfuse.passes.batching.rules.table import composite, rule
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.views import View

aten = torch.ops.aten

Indices = Sequence[Tensor | None]


@row_loop.marker
def lookup(tensor: Tensor, indices: Indices, wraps: bool) -> Tensor:
    """`tensor[*indices]` for integer indices. Negative ones count from the end if it `wraps`, or else raise."""
    return aten.index.Tensor(tensor, indices)


@row_loop.marker
def _scatter(tensor: Tensor, indices: Indices, wraps: bool, values: Tensor, accumulate: bool) -> Tensor:
    """Writes, or adds, where `lookup` reads."""
    return tensor


def _indexed(batch: Batch, step: Step, view: View, indices: Sequence[View | None], wraps: bool) -> View:
    # Eager raises where it indexes on the CPU, and a lookup on the GPU would assert.
    was_uploaded = step.args[0].device != batch.root.device
    chosen = {dim: index for dim, index in enumerate(indices) if index is not None}
    block = batch.common_shape(list(chosen.values()))
    for dim, index in chosen.items():
        size = batch.scalar(view.shape[dim])
        # The copy is also what keeps a lookup inside the branch that makes it valid.
        with batch.pinned():
            index = batch.map(lambda at, n: torch.where(at < 0, at + n, at) if wraps else at.long(), index, size)
        if was_uploaded or not (view.is_whole_axis(dim) and step.is_read_whole):
            inside = batch.map(lambda at, n: (at >= 0) & (at < n), index, size)
            batch.require_all(
                inside, "IndexError" if was_uploaded else "BadLookup", "index out of range in a batched loop"
            )
        chosen[dim] = batch.expand(index, block)
    adjacent = max(chosen) - min(chosen) + 1 == len(chosen)
    return view.indexed(chosen, min(chosen) if adjacent else 0, block)


@rule(lookup)
def _read(batch: Batch, step: Step, view: View, indices: Sequence[View | None], wraps: bool) -> View:
    return batch.copy(_indexed(batch, step, view, indices, wraps))


@rule(_scatter)
def _write(
    batch: Batch, step: Step, view: View, indices: Sequence[View | None], wraps: bool, values: View, accumulate: bool
) -> View:
    if values.dtype != view.dtype:  # Eager raises, though fake tensors do not.
        raise Declined(f"the loop scatters {values.dtype} into {view.dtype}", "convert the values")
    target = _indexed(batch, step, view, indices, wraps)
    (batch.add if accumulate else batch.write)(target, prepared(batch, values, target))
    return view


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _without_masks(tensor: Tensor, indices: Indices) -> list[Tensor | None]:
    result: list[Tensor | None] = []
    for index in indices:
        if index is not None and _is_mask(index):
            _match_mask(tensor, index, len(result))
        result += index.nonzero().unbind(1) if index is not None and _is_mask(index) else [index]
    return result


def _match_mask(tensor: Tensor, mask: Tensor, first: int) -> None:
    for own, size in zip(mask.shape, tensor.shape[first:], strict=False):
        row_loop.assume(own == size, True, "IndexError", "a mask does not have the shape of what it indexes")


@composite(aten.index.Tensor)
def _index(tensor: Tensor, indices: Indices) -> Tensor:
    return lookup(tensor, _without_masks(tensor, indices), True)


@composite(aten.index_put_)
def _index_put(tensor: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    *skipped, mask = indices
    if (
        mask is not None
        and _is_mask(mask)
        and all(each is None for each in skipped)
        and not (values.dim() or accumulate)
    ):
        _match_mask(tensor, mask, len(skipped))
        return _fill_where(tensor, mask.bool(), len(skipped), values.to(tensor.dtype))
    return _scatter(tensor, _without_masks(tensor, indices), True, values, accumulate)


@row_loop.marker
def _fill_where(tensor: Tensor, mask: Tensor, first: int, value: Tensor) -> Tensor:
    """Writes one number where `mask`, which stands for the dimensions from `first`, holds."""
    return tensor


@rule(_fill_where)
def _filled_where(batch: Batch, step: Step, view: View, mask: View, first: int, value: View) -> View:
    if isinstance(equality := batch.masks.get(id(step.args[1])), groups.Equality) and mask.rank == 1:
        chosen = groups.places(batch, equality)
        batch.write(target := view.indexed({first: chosen}, first, chosen.shape), prepared(batch, value, target))
    else:
        spread = mask.rearranged([*range(mask.rank), *[None] * (view.rank - first - mask.rank)])
        batch.write(view, prepared(batch, batch.map(torch.where, spread, value, view), view))
    return view


@composite(aten.masked_fill)
def _masked_fill(tensor: Tensor, mask: Tensor, value: Any) -> Tensor:
    fill = (
        value.to(tensor.dtype) if isinstance(value, Tensor) else body_ops.tensor_of(value, tensor.dtype, tensor.device)
    )
    return torch.where(mask, fill, tensor)


@composite(aten.masked_select)
def _masked_select(tensor: Tensor, mask: Tensor) -> Tensor:
    tensor, mask = torch.broadcast_tensors(tensor, mask)
    return _index(tensor, [mask])


@composite(aten.embedding)
def _embedding(
    weight: Tensor, ids: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Tensor:
    if by_frequency:
        raise Declined("the loop looks up a table with scale_grad_by_freq", "look up all ids before the loop")
    return table_rows(weight, ids, padding, sparse)


@row_loop.marker
def table_rows(weight: Tensor, ids: Tensor, padding: int, sparse: bool) -> Tensor:
    return aten.embedding(weight, ids)


@rule(table_rows)
def _table_rows(batch: Batch, step: Step, weight: View, ids: View, padding: int, sparse: bool) -> View:
    """A table that is to get a sparse gradient is looked up in one call, which the tables pass takes over."""
    is_whole = weight == weight.storage.whole() and weight.storage in batch.operands and not weight.storage.version
    is_wanted = sparse or (is_whole and batch.operands[weight.storage].meta.get(WANTS_SPARSE_GRADIENT))
    if is_wanted and batch.learns(step.args[0]):
        if not is_whole or (sparse and step.is_droppable):
            reason = "the loop looks up a table with sparse=True, and changes the table or may drop what it finds"
            raise Declined(reason, "look up all ids before the loop")
        with batch.pinned():
            ids = batch.map(Tensor.long, ids)
        inside = batch.map(lambda at, n: (at >= 0) & (at < n), ids, batch.scalar(weight.shape[0]))
        batch.require_all(inside, "BadLookup", "index out of range in a batched loop")
        frame, table = batch.frame_for([ids], ids.shape), weight.storage.data.squeeze(0)
        data = batch.read(ids, frame)
        rows = aten.embedding(table, data.flatten(), padding, False, sparse)
        return batch.wrap(rows.view(*data.shape, table.shape[1]), frame)
    rows = _read(batch, step, weight, [ids], False)
    if padding < 0:
        return rows
    return batch.map(lambda own, at: torch.where(at == padding, own.detach(), own), rows, ids.unsqueezed(ids.rank))


def _along(dim: int, tensor: Tensor, index: Tensor) -> Indices:
    return [*[None] * (dim % tensor.dim()), index.reshape(1) if index.dim() == 0 else index]


def _everywhere(dim: int, tensor: Tensor, index: Tensor) -> Indices:
    """The indices that `gather` and `scatter` imply."""
    if index.dim() != tensor.dim() or index.dtype not in (torch.int32, torch.int64):
        raise Declined("the loop gathers or scatters with an index of another rank, or of narrow integers")
    counts = [torch.arange(size, device=index.device) for size in index.shape]
    grid = [count[(slice(None), *[None] * (index.dim() - 1 - at))] for at, count in enumerate(counts)]
    return [index if at == dim % index.dim() else count for at, count in enumerate(grid)]


@composite(aten.index_select)
def _index_select(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    return lookup(tensor, _along(dim, tensor, index), False)


@composite(aten.gather)
def _gather(tensor: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    return lookup(tensor, _everywhere(dim, tensor, index), False)


@composite(aten.scatter_.src, aten.scatter_.value)
def _scatter_along(tensor: Tensor, dim: int, index: Tensor, source: Any, accumulate: bool = False) -> Tensor:
    for at, size in enumerate(index.shape if isinstance(source, Tensor) else ()):
        source = body_ops.narrow(source, at, 0, size)
    source = source if isinstance(source, Tensor) else tensor.new_full((), source)
    return _scatter(tensor, _everywhere(dim, tensor, index), False, source, accumulate)


composite(aten.scatter_add_)(functools.partial(_scatter_along, accumulate=True))


@composite(aten.index_add_)
def _index_add(tensor: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Tensor:
    return _scatter(tensor, _along(dim, tensor, index), False, source * alpha, True)


@composite(aten.index_copy_)
def _index_copy(tensor: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter(tensor, _along(dim, tensor, index), False, source, False)


@composite(aten.index_fill_.int_Scalar)
def _index_fill(tensor: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    return _scatter(tensor, _along(dim, tensor, index), True, tensor.new_full((), value), False)


@composite(aten.index_fill.int_Tensor)
def _index_fill_from_tensor(tensor: Tensor, dim: int, index: Tensor, value: Tensor) -> Tensor:
    """A place that is named twice counts once in the gradient of `value`."""
    return tensor.masked_fill(torch.zeros_like(tensor, dtype=torch.bool).index_fill_(dim, index, True), value)


@row_loop.marker
def _combine(tensor: Tensor, indices: Indices, values: Tensor, reduction: str, includes_self: bool) -> Tensor:
    """A copy of `tensor` in which `values` are reduced into the places where `lookup` reads."""
    return tensor.clone()


@rule(_combine)
def _combined(
    batch: Batch, step: Step, view: View, indices: Any, values: View, reduction: str, with_self: bool
) -> View:
    """Each row has a copy of its own, so one call can serve them all, by the elements' places in memory."""
    if values.dtype != view.dtype:
        raise Declined(f"the loop scatters {values.dtype} into {view.dtype}", "convert the values")
    data = batch.read(view, frame := batch.frame(view.shape, batch.level))
    numbers = batch.wrap(torch.arange(data.numel(), device=data.device).view(data.shape), frame)
    places = _indexed(batch, step, numbers, indices, False)
    source = batch.frame(places.shape, batch.level)
    at, terms = (batch.read(each, source).flatten() for each in (places, batch.expand(values, places.shape)))
    combined = data.flatten().scatter_reduce(0, at, terms, reduction, include_self=with_self)
    return batch.wrap(combined.view(data.shape), frame)


@composite(aten.scatter_reduce.two)
def _scatter_reduce(
    tensor: Tensor, dim: int, index: Tensor, source: Tensor, how: str, include_self: bool = True
) -> Any:
    if not (tensor.dim() and source.dim() == index.dim()):
        return NotImplemented
    for at, size in enumerate(index.shape):
        source = body_ops.narrow(source, at, 0, size)
    return _combine(tensor, _everywhere(dim, tensor, index), source, how, include_self)


@composite(aten.masked_scatter.default)
def _masked_scatter(tensor: Tensor, mask: Tensor, source: Tensor) -> Any:
    if not tensor.dim() or mask.dtype != torch.bool or source.dtype != tensor.dtype:
        return NotImplemented
    tensor, mask = torch.broadcast_tensors(tensor, mask)
    places = mask.nonzero()
    values = body_ops.narrow(source.reshape(-1), 0, 0, places.shape[0])
    return _scatter(body_ops.fresh(tensor), places.unbind(1), False, values, False)


def _on_a_copy(in_place: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return in_place(tensor.clone(), *args, **kwargs)


for _functional, _in_place in {
    aten.index_put: aten.index_put_,
    aten.index_add: aten.index_add_,
    aten.index_copy: aten.index_copy_,
    aten.index_fill.int_Scalar: aten.index_fill_,
    aten.scatter.src: aten.scatter_,
    aten.scatter.value: aten.scatter_,
    aten.scatter_add: aten.scatter_add_,
}.items():
    composite(_functional)(functools.partial(_on_a_copy, _in_place))


@composite(aten.flip)
def _flip(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if tensor.dim() else ():
        size = tensor.shape[dim]
        tensor = tensor.index_select(dim, size - 1 - torch.arange(size, device=tensor.device))
    return tensor.clone()


@composite(aten.nonzero)
def _nonzero(tensor: Tensor) -> Tensor:
    flat, columns = aten.repeat_interleave.Tensor((tensor != 0).reshape(-1).long()), list[Tensor]()
    for size in reversed(tensor.shape[1:]):
        columns.insert(0, flat % size)
        flat = flat if is_one(size) else flat // size
    return torch.stack([flat, *columns], 1)


@rule(aten.repeat_interleave.Tensor)
def _repeat_positions(batch: Batch, step: Step, repeats: View, output_size: Any = None) -> View:
    """Each position, as many times as `repeats` says."""
    if isinstance(mask := batch.masks.get(id(step.args[0])), groups.Equality):
        return batch.copy(groups.places(batch, mask), step.result.dtype)
    batch.require_all(batch.map(lambda n: n >= 0, repeats), "RuntimeError", "repeats can not be negative")
    scope = deepest([batch.scope_of([repeats]), batch.floor, batch.level])
    counts, places = batch.dim_as_level(repeats, 0, scope)
    copies = places.child(counts.squeeze(1).long().clamp(min=0))
    data = copies.lift(places.positions, places).to(step.result.dtype).unsqueeze(1)
    return batch.gather_levels(data, copies, scope, repeats.shape, 0)
