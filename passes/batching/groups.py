"""Masks by equality: `labels == key`, with one `labels` for all rows and a key for each.

    before:  for k in keys:  x[labels == k]        every row looks at every label
    after:   order, starts, counts = group(labels, keys);  row k reads x[order[starts[k]:][:counts[k]]]

The mask is batched as any comparison is, and is dropped if its only uses are those that ask here: the places where it
holds, their number, and a sum of what `where` lets through.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.groups import group
from jagfuse.ir.symbols import is_one, memory
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.views import Frame, View

aten = torch.ops.aten

_KEEP_ORDER = (aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.alias, aten.clone, aten._to_copy)
_ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros)


@dataclass(frozen=True)
class Equality:
    """A tensor whose elements, in order, are 1 where `kept` holds and `labels` equals the row's `key`, and else 0."""

    labels: Tensor
    key: View
    kept: Tensor | None = None


@dataclass(frozen=True)
class Selection:
    """A tensor that is `values` at the places along `dim` where `mask` holds, and else 0."""

    mask: Equality
    values: View
    dim: int


ZERO = "zero"


def note(batch: Batch, step: Step, args: Sequence[Any]) -> None:
    """Remembers what the result of `step` is, if it is an `Equality`, a `Selection` or all zeros."""
    if isinstance(step.result, Tensor) and memory(step.result) not in batch.written:
        known = [batch.masks.get(id(each)) for each in step.args]
        batch.masks[id(step.result)] = _meaning(batch, step, args, known)


def _meaning(batch: Batch, step: Step, args: Sequence[Any], known: list[Any]) -> Any:
    operator = getattr(step.op, "overloadpacket", step.op)
    match known:
        case _ if operator in _ZEROS or (operator is aten.scalar_tensor and _is_zero(step.args[0])):
            return ZERO
        case [Equality() as mask, *_] if operator in _KEEP_ORDER or (operator is aten.ne and _is_zero(step.args[1])):
            return mask
        case [Equality() as mask, _] | [_, Equality() as mask] if operator in (aten.bitwise_and, aten.logical_and):
            return _narrowed(batch, mask, *(args if known[0] is mask else args[::-1]))
        case [Equality() as mask, _, other] if operator is aten.where and other is ZERO:
            return _selection(batch, step, mask, args[0], args[1])
        case [_, _] if operator is aten.eq:
            return _equality(batch, step, *args) or _equality(batch, step, *args[::-1])
    return None


def _is_zero(value: Any) -> bool:
    return isinstance(value, int | float) and value == 0


def _equality(batch: Batch, step: Step, labels: Any, key: Any) -> Equality | None:
    if not (isinstance(labels, View) and labels.rank and batch.is_shared(labels)):
        return None
    key = batch.as_view(key) if isinstance(key, torch.SymInt) else key
    if not isinstance(key, View) or batch.scope_of([key]) is batch.root:
        return None
    common = torch.result_type(*(0 if isinstance(each, torch.SymInt) else each for each in step.args))
    # Eager does not round a number to half precision, and may wrap one that is too large for a narrow integer.
    if any(size != 1 for size in key.shape) or (common.is_floating_point and common.itemsize < 4):
        return None
    flat, key = batch.whole(labels).detach().flatten().to(common), batch.copy(key.without(range(key.rank)), common)
    return Equality(
        _as_integers(flat), batch.map(_as_integers, key), flat == flat if common.is_floating_point else None
    )


def _as_integers(numbers: Tensor) -> Tensor:
    """Two floats other than NaN are equal if their bits are, once -0.0 has become 0.0."""
    if not numbers.is_floating_point():
        return numbers.long()
    return torch.where(numbers == 0, 0.0, numbers.detach().double()).view(torch.int64)


def _narrowed(batch: Batch, mask: Equality, own: View, other: Any) -> Equality | None:
    if not (isinstance(other, View) and other.dtype == torch.bool and other.shape == own.shape):
        return None
    kept = batch.whole(other).flatten() if batch.is_shared(other) else None
    return None if kept is None else replace(mask, kept=kept if mask.kept is None else mask.kept & kept)


def _selection(batch: Batch, step: Step, mask: Equality, condition: View, values: View) -> Selection | None:
    dims = [dim for dim in range(-condition.rank, 0) if not is_one(condition.shape[dim])]
    shape = tuple(map(batch.expr, step.result.shape))
    if len(dims) != 1 or not batch.is_shared(values) or values.shape != shape or values.dtype != step.result.dtype:
        return None
    # A copy, since the tensor may be changed before it is summed.
    return Selection(mask, batch.copy(values), dims[0] % values.rank)


def places(batch: Batch, mask: Equality) -> View:
    """The flat places at which `mask` holds."""
    frame = Frame(scope := batch.scope_of([mask.key]), (), {})
    order, starts, counts = group(mask.labels, batch.read(mask.key, frame), mask.kept)
    return batch.shared(order).narrowed(0, batch.name(scope, starts), batch.counted(batch.name(scope, counts)))


def summed(batch: Batch, traced: Tensor, view: View, dims: Sequence[int]) -> View | None:
    """The sum of `view` over `dims`, which are kept, if only the items of one group add to it."""
    match batch.masks.get(id(traced)):
        case Equality() as mask if all(dim in dims or size == 1 for dim, size in enumerate(view.shape)):
            count = batch.copy(batch.scalar(places(batch, mask).shape[0]), view.dtype)
            return count.rearranged([None] * view.rank)
        case Selection(mask, values, dim) if dim in dims and values.dtype == view.dtype:
            chosen = places(batch, mask)
            return batch.reduce(values.indexed({dim: chosen}, dim, chosen.shape), dims, "sum")
    return None
