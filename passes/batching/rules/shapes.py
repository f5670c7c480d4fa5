"""Views, reshapes and concatenation."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.compat.symbolic import functions
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.jagged import ops
from jagfuse.ir.symbols import expression, is_one, memory
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.rules.table import composite, rule
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.views import ONE, ZERO, Frame, Shape, View

aten = torch.ops.aten

OPEN_ENDED = 2**62


@rule(aten.alias)
def _alias(batch: Batch, step: Step, view: View) -> View:
    return view


@rule(aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)
def _by_address(batch: Batch, step: Step, *args: Any, **kwargs: Any) -> View:
    raise Declined(f"{step.op} addresses memory, and rows lie elsewhere in a batch", "use slices")


@rule(aten.permute)
def _permute(batch: Batch, step: Step, view: View, dims: Sequence[int]) -> View:
    return view.rearranged([dim % view.rank for dim in dims])


@composite(aten.transpose.int, aten.t)
def _transpose(tensor: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(tensor.dim()))
    if order:
        order[first], order[second] = order[second], order[first]
    return tensor.permute(order)


@rule(aten.unsqueeze)
def _unsqueeze(batch: Batch, step: Step, view: View, dim: int) -> View:
    return view.unsqueezed(dim % (view.rank + 1))


@rule(aten.squeeze)
def _squeeze(batch: Batch, step: Step, view: View, dims: Any = None) -> View:
    dims = range(view.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    dims = [dim % view.rank for dim in dims] if view.rank else []
    for size in filter(batch.varies, (view.shape[dim] for dim in dims)):
        batch.require_that(lambda n: n != 1, [size], "AssumptionFailed", "squeeze changes the rank of some rows only")
    return view.without(dim for dim in dims if view.shape[dim] == 1)


@rule(aten.expand)
def _expand(batch: Batch, step: Step, view: View, sizes: Sequence[Any], **_: Any) -> View:
    own = (*[ONE] * (len(sizes) - view.rank), *view.shape)
    wanted = (old if new == -1 else batch.count(new) for old, new in zip(own, map(batch.expr, sizes), strict=True))
    return batch.expand(view, tuple(wanted))


def position(batch: Batch, index: sympy.Expr, size: sympy.Expr) -> sympy.Expr:
    """Python's meaning of `index`: it counts from the end if it is negative, and raises if it is out of range."""
    for candidate in (index, index + size):
        if batch.is_below(candidate, size):
            return candidate
    if index in batch.loops and batch.loop_counts[index] == size:
        return index
    message = "index out of range in a batched loop"
    if (last := batch.largest_in_its_loop(index, size)) is not None:
        loop, count, largest = last
        with batch.inside(loop.parent or loop):
            batch.require_that(
                lambda n, at, bound: (n <= 0) | (at < bound), [count, largest, size], "IndexError", message
            )
        return index
    if index.is_Integer:
        index = index + size if index < 0 else index
    elif not batch.is_never_negative(index):
        index = batch.derive(lambda at, n: torch.where(at < 0, at + n, at), index, size)
    batch.require_that(lambda at, n: (at >= 0) & (at < n), [index, size], "IndexError", message)
    # Reads through this index must not move out of the branch that makes it valid.
    level = batch.checking_level(index, size)
    return index if batch.varies(index) and batch.scope([index]) is level else batch.name(level, batch.on(index, level))


@rule(aten.select.int)
def _select(batch: Batch, step: Step, view: View, dim: int, index: Any) -> View:
    dim %= view.rank
    return view.selected(dim, position(batch, batch.expr(index), view.shape[dim]))


def _clamped(batch: Batch, bound: sympy.Expr, size: sympy.Expr) -> sympy.Expr:
    if bound == 0 or bound == size:
        return bound
    if bound.is_Integer and bound >= OPEN_ENDED:
        return size
    return batch.derive(lambda at, n: torch.where(at < 0, (at + n).clamp(min=0), torch.minimum(at, n)), bound, size)


@rule(aten.slice.Tensor)
def _slice(
    batch: Batch, step: Step, view: View, dim: int = 0, start: Any = None, stop: Any = None, stride: Any = 1
) -> View:
    dim %= view.rank
    size = view.shape[dim]
    first, last = ZERO if start is None else batch.expr(start), size if stop is None else batch.expr(stop)
    if not isinstance(stride, int):
        raise Declined("a slice's step is not a constant")
    if all(map(batch.is_fixed, (first, last, size, expression(step.result.shape[dim])))):
        first = functions.Max(first + size, 0) if guard_or_false(batch.number(first) < 0) else first
        return view.narrowed(dim, first, expression(step.result.shape[dim]), stride)
    first, last = _clamped(batch, first, size), _clamped(batch, last, size)
    length = last if first == 0 else batch.derive(lambda low, high: (high - low).clamp(min=0), first, last)
    if stride != 1:
        length = batch.derive(lambda n: (n + stride - 1) // stride, length)
    return view.narrowed(dim, first, batch.counted(length), stride)


@rule(body_ops.narrowed)
def _narrow(batch: Batch, step: Step, view: View, dim: int, start: Any, length: Any) -> View:
    first, count, size = batch.expr(start), batch.count(batch.expr(length)), view.shape[dim]
    if not (batch.is_below(first, size + 1) and batch.is_below(first + count, size + 1)):
        first = first if first == 0 else batch.derive(lambda at, n: torch.where(at < 0, at + n, at), first, size)
        message = "start + length exceeds the size of the dimension in a batched loop"
        batch.require_that(lambda at, k, n: (at >= 0) & (at <= n - k), [first, count, size], "RuntimeError", message)
        level = batch.checking_level(first, count, size)
        first = first if first == 0 else batch.name(level, batch.on(first, level))
    return view.narrowed(dim, first, count)


@composite(aten.split_with_sizes, aten.unsafe_split_with_sizes)
def _split(tensor: Tensor, sizes: Sequence[Any], dim: int = 0) -> list[Tensor]:
    row_loop.assume(
        sum(sizes) == tensor.shape[dim], True, "RuntimeError", "split sizes do not add up in a batched loop"
    )
    return [body_ops.narrow(tensor, dim, sum(sizes[:place]), size) for place, size in enumerate(sizes)]


@rule(aten.diagonal.default)
def _diagonal(batch: Batch, step: Step, view: View, offset: int = 0, first: int = 0, second: int = 1) -> View:
    starts = {first % view.rank: max(-offset, 0), second % view.rank: max(offset, 0)}
    length = functions.Max(functions.Min(*(view.shape[dim] - start for dim, start in starts.items())), 0)
    along = batch.arange(batch.count(length))
    places = {dim: batch.map(lambda at: at + start, along) for dim, start in starts.items()}  # noqa: B023
    return batch.borrow(batch.copy(view.indexed(places, view.rank - 2, along.shape)), view)


@composite(aten.unbind)
def _unbind(tensor: Tensor, dim: int = 0) -> list[Tensor]:
    return [tensor.select(dim, place) for place in range(tensor.shape[dim])]


@rule(aten.view.default, aten._unsafe_view)
def _reshape(batch: Batch, step: Step, view: View, sizes: Sequence[Any]) -> View:
    wanted = [batch.expr(size) for size in sizes]
    if -1 in wanted:
        others = [size for size in wanted if size != -1]
        for size in filter(batch.varies, others):
            batch.require_that(lambda n: n != 0, [size], "RuntimeError", "cannot infer a size from an empty row")
        traced = expression(step.result.shape[wanted.index(-1)])
        ratio = sympy.cancel(math.prod(view.shape, start=ONE) / math.prod(others, start=ONE))
        inferred = ratio if ratio.is_integer else functions.FloorDiv(math.prod(view.shape), math.prod(others))
        wanted[wanted.index(-1)] = traced if batch.is_fixed(traced) else inferred
    return reshape(batch, view, tuple(size if size in view.shape else batch.count(size) for size in wanted))


@rule(body_ops.unflattened)
def _unflatten(batch: Batch, step: Step, view: View, sizes: Sequence[Any]) -> View:
    return reshape(batch, view, tuple(batch.counted(batch.expr(size)) for size in sizes))


def reshape(batch: Batch, view: View, shape: Shape) -> View:
    old, new = ([dim for dim, size in enumerate(sizes) if size != 1] for sizes in (view.shape, shape))
    if [view.shape[dim] for dim in old] == [shape[dim] for dim in new]:
        return view.rearranged([old[new.index(dim)] if dim in new else None for dim in range(len(shape))])
    if _ragged_outline(batch, view.shape) != _ragged_outline(batch, shape):
        return batch.borrow(_reshape_by_index(batch, view, shape), view)
    frame = batch.frame_for([view], view.shape)
    ragged = [dim for dim, size in enumerate(shape) if batch.varies(size)]
    result = Frame(frame.scope, shape, dict(zip(ragged, frame.levels.values(), strict=True)))
    return batch.borrow(batch.wrap(batch.read(view, frame).reshape(batch.dense_shape(result)), result), view)


def _ragged_outline(batch: Batch, shape: Shape) -> list[tuple[sympy.Expr, sympy.Expr]]:
    """Each ragged size, with the number of elements before it. A reshape that keeps these moves no items."""
    return [(size, math.prod(shape[:dim], start=ONE)) for dim, size in enumerate(shape) if batch.varies(size)]


def _reshape_by_index(batch: Batch, view: View, shape: Shape) -> View:
    """Counts through the new dimensions, and looks that place up in the old. Equal last dimensions are kept."""
    batch.require_equal(math.prod(view.shape, start=ONE), math.prod(shape, start=ONE))
    old, new = list(view.shape), list(shape)
    while len(old) > 1 and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    flat = batch.full((), 0, torch.long)
    for size in new:
        flat = batch.map(
            lambda high, n, low: high * n + low, flat.unsqueezed(flat.rank), batch.scalar(size), batch.arange(size)
        )
    indices = {}
    for dim in range(len(old) - 1, 0, -1):
        if old[dim].is_Integer:
            indices[dim] = batch.map(lambda at: at % max(int(old[dim]), 1), flat)  # noqa: B023
            flat = batch.map(lambda at: at // max(int(old[dim]), 1), flat)  # noqa: B023
        else:
            indices[dim] = batch.map(lambda at, n: at % n.clamp(min=1), flat, batch.scalar(old[dim]))
            flat = batch.map(lambda at, n: at // n.clamp(min=1), flat, batch.scalar(old[dim]))
    return batch.copy(view.indexed({0: flat, **indices} if old else {}, 0, tuple(new)))


@rule(aten.cat)
def _cat(batch: Batch, step: Step, views: Sequence[View], dim: int = 0) -> View:
    result = cat(batch, step, views, dim)
    is_unchanged = batch.written.isdisjoint(map(memory, (step.result, *step.args[0])))
    if is_unchanged and dim in (1, -1) and all((view.rank, view.dtype) == (2, result.dtype) for view in views):
        batch.joined[result.storage] = [view.resized(0, result.shape[0]) for view in views]
    return result


def cat(batch: Batch, step: Step, views: Sequence[View], dim: int = 0) -> View:
    result = step.result
    views = [view for view in views if view.rank == result.dim()]  # an empty vector joins anything
    dim %= result.dim()
    views = [view for view in views if view.shape[dim] != 0] or views
    if len(views) == 1:
        return batch.copy(views[0], result.dtype)
    rest = batch.common_shape([view.resized(dim, ONE) for view in views])
    for view in views:
        for other in set(range(view.rank)) - {dim}:
            batch.require_equal(view.shape[other], rest[other])
    views = [view.rearranged(range(view.rank), (*rest[:dim], view.shape[dim], *rest[dim + 1 :])) for view in views]
    if not any(batch.varies(view.shape[dim]) for view in views):
        frame = batch.frame_for(views, rest)
        return batch.wrap(torch.cat([batch.read(view, frame).to(result.dtype) for view in views], dim + 1), frame)
    # All the pieces of all rows are laid end to end, and one gather puts each row's together.
    scope = batch.frame_for(views, rest).scope
    parts = [batch.dim_as_level(view, dim, scope) for view in views]
    bases = itertools.accumulate((level.size for _, level in parts), initial=0)
    starts = torch.stack([level.starts + base for (_, level), base in zip(parts, bases, strict=False)], 1)
    lengths = torch.stack([level.lengths for _, level in parts], 1)
    pieces = scope.child(len(parts))
    items = pieces.child(lengths.reshape(pieces.size), sum(level.size for _, level in parts))
    places = items.lift(starts.reshape(pieces.size), pieces) + items.positions
    data = ops.take(torch.cat([data.to(result.dtype) for data, _ in parts]), [places])
    return batch.gather_levels(data, items, scope, rest, dim)


@composite(aten.stack)
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@composite(aten.repeat)
def _repeat(tensor: Tensor, repeats: Sequence[Any]) -> Tensor:
    tensor = tensor[(None,) * (len(repeats) - tensor.dim())]
    for dim, count in enumerate(repeats):
        before, size, after = tensor.shape[:dim], tensor.shape[dim], tensor.shape[dim + 1 :]
        if is_one(size):
            tensor = tensor.expand(*before, count, *after)
        elif not is_one(count):
            tensor = tensor.unsqueeze(dim).expand(*before, count, size, *after).reshape(*before, count * size, *after)
    return body_ops.fresh(tensor)


@composite(aten.constant_pad_nd)
def _pad(tensor: Tensor, widths: Sequence[Any], value: Any = 0) -> Tensor:
    shape, starts = list(tensor.shape), {}
    for place in range(len(widths) // 2):
        dim, (before, after) = tensor.dim() - 1 - place, widths[2 * place : 2 * place + 2]
        shape[dim] += before + after
        cut, starts[dim] = torch.sym_max(-before, 0), torch.sym_max(before, 0)
        tensor = body_ops.narrow(tensor, dim, cut, tensor.shape[dim] - cut - torch.sym_max(-after, 0))
    result = inside = tensor.new_full(shape, value)
    for dim, start in starts.items():
        inside = body_ops.narrow(inside, dim, start, tensor.shape[dim])
    inside.copy_(tensor)
    return result
