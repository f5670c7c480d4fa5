"""The jagged operators that passes emit, each with a fake, a gradient and a plain PyTorch reference.

A jagged tensor is `[total, ...]` items, cut into rows by int64 `lengths` of shape `[rows]` that add up to
`total`. Every index that depends on data goes through `take` or `put`, which check it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from jagfuse.ir.compat.operators import OpOverload, OpOverloadPacket
from jagfuse.ir.compat.runtime import is_watched, shorten
from jagfuse.ir.errors import CHECKS, BadLookup
from jagfuse.ir.reductions import REDUCTIONS, accumulator, column

ops = torch.ops.jagfuse

PLAIN_DTYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)
"""The dtypes that the batching rules and the kernels are written for."""
INDEX_OUT_OF_RANGE = "index out of range in a batched lookup"
LENGTHS_OUT_OF_RANGE = "row lengths are negative or do not add up to the number of items"

# A reference that reads its data on the host cannot be part of a CUDA graph.
WAITS = (torch.Tag.cudagraph_unsafe,)


def is_ours(target: Any) -> bool:
    """Whether a node's target is a jagfuse operator, with or without its overload."""
    return isinstance(target, OpOverload | OpOverloadPacket) and str(target).startswith("jagfuse.")


def _row_of_item(lengths: Tensor, total: int) -> Tensor:
    if bool(((lengths < 0) | (lengths > total)).any()) or int(lengths.sum()) != total:
        raise CHECKS["RuntimeError"](LENGTHS_OUT_OF_RANGE)
    return torch.repeat_interleave(lengths, output_size=total)


def _check_indices(tensor: Tensor, indices: Sequence[Tensor]) -> None:
    if any(bool(((index < 0) | (index >= size)).any()) for index, size in zip(indices, tensor.shape, strict=False)):
        raise BadLookup(INDEX_OUT_OF_RANGE)


@custom_op("jagfuse::rows", mutates_args=())
def rows(tensor: Tensor) -> Tensor:
    """A copy of `tensor`, which tells the fuser that a loop ran over its first dimension."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _total(lengths: Tensor) -> int:
    """The number of items. It reads data, so the fuser drops it wherever no jagged tensor is stored."""
    count = int(lengths.sum())
    if count < 0:
        raise CHECKS["RuntimeError"](LENGTHS_OUT_OF_RANGE)
    return count


def _past_the_dispatcher(dispatch: Callable[[Tensor], int]) -> Callable[[Tensor], int]:
    """It takes several times as long as the sum, and only tracing and profiling need it."""
    return lambda lengths: dispatch(lengths) if type(lengths) is not Tensor or is_watched() else _total(lengths)


total = custom_op("jagfuse::total", _total, mutates_args=(), tags=WAITS)
shorten(ops.total.default, _past_the_dispatcher)


@custom_op("jagfuse::read_integers", mutates_args=(), schema="(Tensor vector, int[] places) -> SymInt[]", tags=WAITS)
def read_integers(vector: Tensor, places: Sequence[int]) -> list[int]:
    """`[vector[place].item() for place in places]`, in one synchronisation."""
    numbers = vector.tolist()
    return [numbers[place] for place in places]


@custom_op("jagfuse::starts", mutates_args=())
def starts(lengths: Tensor) -> Tensor:
    """Where each row begins: the sum of the lengths before it."""
    return lengths.cumsum(0) - lengths


@custom_op("jagfuse::positions", mutates_args=(), tags=WAITS)
def positions(lengths: Tensor, total: int) -> Tensor:
    """Each item's place in its row."""
    return torch.arange(total, device=lengths.device) - starts(lengths)[_row_of_item(lengths, total)]


@custom_op("jagfuse::broadcast", mutates_args=(), tags=WAITS)
def broadcast(tensor: Tensor, lengths: Tensor, total: int) -> Tensor:
    """`[rows, ...]` to `[total, ...]`: each item gets its row's value."""
    return tensor.index_select(0, _row_of_item(lengths, total))


@custom_op("jagfuse::reduce", mutates_args=(), tags=WAITS)
def reduce(items: Tensor, lengths: Tensor, kind: str) -> Tensor:
    """`[total, ...]` to `[rows, ...]`, by one of `REDUCTIONS`."""
    reduction, wide = REDUCTIONS[kind], items.to(accumulator(items.dtype))
    result = wide.new_full((len(lengths), *items.shape[1:]), reduction.identity(items.dtype))
    index = column(_row_of_item(lengths, len(items)), items).expand_as(items)
    return result.scatter_reduce_(0, index, wide, reduction.scatter).to(items.dtype)


@custom_op("jagfuse::scan", mutates_args=(), tags=WAITS)
def scan(items: Tensor, lengths: Tensor, kind: str = "sum") -> Tensor:
    """The running result of one of `REDUCTIONS` within each row. A sum has a gradient, and so has a product of no 0."""
    # Doubling steps never mix rows, as subtracting from one long running sum would for NaN and large values.
    place, sums, step = column(positions(lengths, len(items)), items), items.to(accumulator(items.dtype)), 1
    while len(lengths) and step < lengths.max():
        sums = torch.where(place >= step, getattr(torch, REDUCTIONS[kind].combine)(sums, sums.roll(step, 0)), sums)
        step *= 2
    return sums.to(items.dtype, copy=True, memory_format=torch.contiguous_format)


@custom_op("jagfuse::transposed", mutates_args=(), tags=WAITS)
def transposed(
    pairs: Tensor, lengths: Tensor, heights: Tensor, widths: Tensor, own_lengths: Tensor, total: int
) -> Tensor:
    """Each row's `[height, width]` pairs, column by column. `own_lengths` cut `pairs`, and `lengths` the result."""
    columns = len(lengths)
    first = broadcast(starts(heights * widths), widths, columns) + positions(widths, columns)
    step = broadcast(broadcast(widths, widths, columns), lengths, total)
    return take(pairs, [broadcast(first, lengths, total) + positions(lengths, total) * step])


@custom_op("jagfuse::take", mutates_args=(), tags=WAITS)
def take(tensor: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """`tensor[*indices]` for int64 indices of one shape. Negative indices are errors."""
    _check_indices(tensor, indices)
    return tensor[tuple(indices)].contiguous()


@custom_op("jagfuse::put", mutates_args=(), tags=WAITS)
def put(tensor: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool) -> Tensor:
    """A copy of `tensor` with `values` written, or added, where `take` would read."""
    _check_indices(tensor, indices)
    return tensor.clone(memory_format=torch.contiguous_format).index_put_(tuple(indices), values, accumulate)


@custom_op("jagfuse::require", mutates_args=(), tags=WAITS)
def require(condition: Tensor, error: str, message: str) -> None:
    """Raises `CHECKS[error]` unless `condition` holds everywhere."""
    if not condition.all():
        raise CHECKS[error](message)


torch.fx.node.has_side_effect(ops.require.default)


def _resized(tensor: Tensor, count: int) -> Tensor:
    return tensor.new_empty(count, *tensor.shape[1:])


rows.register_fake(lambda tensor: tensor.new_empty(tensor.shape))
total.register_fake(lambda lengths: torch.library.get_ctx().new_dynamic_size())
read_integers.register_fake(
    lambda vector, places: [vector.fake_mode.shape_env.create_unbacked_symint() for _ in places]
)
starts.register_fake(lambda lengths: lengths.new_empty(lengths.shape))
positions.register_fake(_resized)
broadcast.register_fake(lambda tensor, lengths, total: _resized(tensor, total))
reduce.register_fake(lambda items, lengths, kind: _resized(items, lengths.shape[0]))
scan.register_fake(lambda items, lengths, kind="sum": items.new_empty(items.shape))
transposed.register_fake(lambda pairs, lengths, heights, widths, own_lengths, total: _resized(pairs, total))
take.register_fake(lambda tensor, indices: tensor.new_empty(*indices[0].shape, *tensor.shape[len(indices) :]))
put.register_fake(lambda tensor, indices, values, accumulate: tensor.new_empty(tensor.shape))
require.register_fake(lambda condition, error, message: None)


def _save_lengths(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _save_reduce(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    items, lengths, kind = inputs
    ctx.reduction, ctx.total = REDUCTIONS[kind], items.shape[0]
    ctx.save_for_backward(items if ctx.reduction.reads_items else None, lengths)


def _reduce_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return ctx.reduction.gradient(grad, *ctx.saved_tensors, ctx.total), None, None


def _save_scan(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    items, lengths, kind = inputs
    assert kind in ("sum", "prod"), f"a running {kind} has no gradient"
    ctx.save_for_backward(lengths, *([items, output] if kind == "prod" else []))


def _scan_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    (lengths, *of_product), count = ctx.saved_tensors, grad.shape[0]
    mirror = [broadcast(starts(lengths) + lengths - 1, lengths, count) - positions(lengths, count)]
    later = take(scan(take(grad * of_product[1] if of_product else grad, mirror), lengths), mirror)
    return later / of_product[0] if of_product else later, None, None


def _save_transposed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.total = inputs[0].shape[0]
    ctx.save_for_backward(*inputs[1:5])


def _transposed_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return transposed(grad, *reversed(ctx.saved_tensors), ctx.total), *[None] * 5


def _save_take(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape = inputs[0].shape
    ctx.save_for_backward(*inputs[1])


def _take_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, list[None]]:
    indices, wide = list(ctx.saved_tensors), grad.to(accumulator(grad.dtype))
    return put(wide.new_zeros(ctx.shape), indices, wide, True).to(grad.dtype), [None] * len(indices)


def _save_put(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.accumulate = inputs[3]
    ctx.save_for_backward(*inputs[1])


def _put_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, list[None], Tensor, None]:
    indices = list(ctx.saved_tensors)
    written = take(grad, indices)
    kept = grad if ctx.accumulate else put(grad, indices, grad.new_zeros(written.shape), False)
    return kept, [None] * len(indices), written, None


rows.register_autograd(lambda ctx, grad: grad)
broadcast.register_autograd(
    lambda ctx, grad: (reduce(grad, ctx.saved_tensors[0], "sum"), None, None), setup_context=_save_lengths
)
reduce.register_autograd(_reduce_backward, setup_context=_save_reduce)
scan.register_autograd(_scan_backward, setup_context=_save_scan)
transposed.register_autograd(_transposed_backward, setup_context=_save_transposed)
take.register_autograd(_take_backward, setup_context=_save_take)
put.register_autograd(_put_backward, setup_context=_save_put)
