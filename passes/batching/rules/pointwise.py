"""Pointwise operators, casts, copies and changes in place."""

from typing import Any

import torch
from torch import Tensor

from jagfuse.ir.compat.operators import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.reductions import accumulator
from jagfuse.ir.symbols import SYMBOLIC, memory
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.hazards import is_own_row
from jagfuse.passes.batching.rules.table import IN_PLACE, POINTWISE, composite, rule
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.views import View

aten = torch.ops.aten

_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod)


@rule(POINTWISE, aten.floor_divide, aten.where.self)
def _pointwise(batch: Batch, step: Step, *args: Any, **kwargs: Any) -> View:
    op, result = step.op, step.result
    if not isinstance(result, Tensor):
        raise Declined(f"{op} has no batching rule")
    if any(isinstance(arg, SYMBOLIC) and batch.varies(batch.expr(arg)) for arg in args):
        op, args = op.overloadpacket, tuple(arg if arg is None else batch.as_view(arg) for arg in args)
    args = tuple(batch.number(batch.expr(arg)) if isinstance(arg, SYMBOLIC) else arg for arg in args)
    places = [place for place, arg in enumerate(args) if isinstance(arg, View)]
    if step.op.overloadpacket in _DIVISIONS and not result.is_floating_point() and 1 in places:
        args = (args[0], _nonzero(batch, args[1]), *args[2:])
    dtypes = _operand_dtypes(step)

    def apply(*data: Tensor) -> Tensor:
        operands = list(args)
        for place, tensor in zip(places, data, strict=True):
            operands[place] = tensor.to(dtypes.get(place, tensor.dtype))
        return op(*operands, **kwargs).to(result.dtype)

    return batch.map(apply, *(args[place] for place in places))


def _operand_dtypes(step: Step) -> dict[int, torch.dtype]:
    """A number or a 0-d tensor yields to other operands in type promotion. With a batch dimension it would not."""
    numeric = (Tensor, int, float, *SYMBOLIC)
    operands = {place: arg for place, arg in enumerate(step.args) if isinstance(arg, numeric)}
    if step.op is aten.where.self:
        del operands[0]
    weak = [place for place, arg in operands.items() if not isinstance(arg, Tensor) or arg.dim() == 0]
    if not weak:
        return {}
    _, common = elementwise_dtypes(*operands.values(), type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH)
    # Eager does not round a scalar to half precision before it computes with it.
    if step.result.dtype == common and any(isinstance(operands[place], Tensor) for place in weak):
        return dict.fromkeys(operands, accumulator(common))
    return dict.fromkeys(weak, accumulator(common) if step.result.dtype == common else common)


def _nonzero(batch: Batch, divisor: View) -> View:
    batch.require_all(batch.map(lambda data: data != 0, divisor), "RuntimeError", "ZeroDivisionError in a batched loop")
    return batch.map(lambda data: torch.where(data == 0, torch.ones_like(data), data), divisor)


@rule(aten.clone, aten._to_copy)
def _convert(batch: Batch, step: Step, view: View, memory_format: Any = None, **_: Any) -> View:
    source, result = step.args[0], step.result
    is_same = source.dtype == result.dtype
    if is_same and not view.storage.borrowed and batch.written.isdisjoint(map(memory, (source, result))):
        return view
    copy = batch.copy(view, result.dtype)
    # `contiguous` and `reshape` copy unless they need not, as for a row of one item, and tracing cannot tell which.
    is_optional = step.op is aten.clone.default and memory_format not in (None, torch.preserve_format)
    return batch.borrow(copy, view) if is_optional and any(map(batch.varies, view.shape)) else copy


@rule(aten.detach)
def _detach(batch: Batch, step: Step, view: View) -> View:
    return batch.borrow(batch.map(Tensor.detach, view), view)


def prepared(batch: Batch, value: Any, target: View) -> View:
    """`value` with the shape and dtype of `target`."""
    if not isinstance(value, View):
        value = batch.full((), value, target.dtype)
    elif value.dtype != target.dtype:
        value = batch.copy(value, target.dtype)
    while value.rank > target.rank and value.shape[0] == 1:
        value = value.without([0])
    return batch.expand(value, target.shape)


@rule(aten.copy_.default)
def _copy(batch: Batch, step: Step, target: View, value: Any, *_: Any) -> View:
    # `x[i] += y` ends by copying `x[i]` onto itself.
    if value != target:
        batch.write(target, prepared(batch, value, target))
    return target


@rule(aten.fill_)
def _fill(batch: Batch, step: Step, target: View, value: Any) -> View:
    value = prepared(batch, value, target)
    if batch.learns(step.args[0]) and target == target.storage.whole():
        # In eager what was overwritten still gets a gradient, of zero.
        value = batch.map(lambda old, new: torch.where(old.new_zeros((), dtype=torch.bool), old, new), target, value)
    batch.write(target, value)
    return target


composite(aten.fill)(lambda tensor, value: tensor.clone().fill_(value))


@composite(aten.zero_)
def _zero(target: Tensor) -> Tensor:
    return target.fill_(0)


composite(aten.polygamma_)(lambda target, order: target.copy_(torch.polygamma(order, target)))


@composite(IN_PLACE)
def _in_place(op: Any, target: Any, *args: Any, **kwargs: Any) -> Tensor:
    if isinstance(out := kwargs.pop("out", None), Tensor):
        return out.copy_(op.overloadpacket(target, *args, **kwargs))
    functional = getattr(aten, op.overloadpacket.__name__[:-1], None) if op.namespace == "aten" else None
    if functional is None or not op.overloadpacket.__name__.endswith("_") or torch.Tag.inplace_view in op.tags:
        raise Declined(f"{op} changes a tensor in a way that has no batching rule")
    return target.copy_(functional(target, *args, **kwargs))


@rule(aten.add_.Tensor, aten.sub_.Tensor)
def _accumulate(batch: Batch, step: Step, target: View, value: Any, alpha: Any = 1) -> View:
    """Rows may add to one place in any order."""
    factor = batch.as_view(alpha if step.op is aten.add_.Tensor else 0 - alpha)
    wide = torch.promote_types(accumulator(target.dtype), getattr(value, "dtype", target.dtype))
    term = batch.copy(batch.as_view(value), wide)
    if step.op is not aten.add_.Tensor or not isinstance(alpha, int) or alpha != 1:
        term = batch.map(lambda data, scale: data * scale.to(wide), term, factor)
    term = batch.expand(term, target.shape)
    loops = {index: level for index, level in batch.loops.items() if batch.level.is_within(level)}
    sharing = [index for index, level in loops.items() if not target.storage.owner.is_within(level)]
    if target.dtype == torch.bool or all(any(is_own_row(batch, i, each) for each in target.terms) for i in sharing):
        batch.write(target, prepared(batch, batch.map(torch.add, target, term), target))
    else:
        batch.add(target, prepared(batch, term, target))
    return target
