"""New tensors, and the way from a tensor to a Python number."""

from typing import Any

import sympy
import torch
from torch import Tensor

from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.compat.dispatch import without_modes
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.row_loop import SCALAR_DTYPES, kind_of
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.rules.table import composite, rule
from jagfuse.passes.batching.tape import Step, evaluate
from jagfuse.passes.batching.views import View

aten = torch.ops.aten

MAX_CONSTANT_ELEMENTS = 256
_FILLS = {"zeros": 0, "ones": 1, "empty": 0}


@rule(aten.full, aten.zeros, aten.ones, aten.empty, aten.full_like, aten.zeros_like, aten.ones_like, aten.empty_like)
@rule(aten.new_full, aten.new_zeros, aten.new_ones, aten.new_empty)
def _filled(batch: Batch, step: Step, *args: Any, **_: Any) -> View:
    name = step.op.overloadpacket.__name__
    if name.endswith("_like"):
        shape = args[0].shape
    else:
        shape = tuple(batch.count(batch.expr(size)) for size in args[name.startswith("new_")])
    value = _FILLS.get(name.removeprefix("new_").removesuffix("_like"), args[-1])
    return batch.full(shape, value, step.result.dtype)


@rule(aten.scalar_tensor)
def _scalar_tensor(batch: Batch, step: Step, value: Any, **_: Any) -> View:
    return batch.full((), value, step.result.dtype)


@composite(aten.lift_fresh, aten.lift_fresh_copy)
def _constant(tensor: Tensor) -> Tensor:
    if hasattr(tensor, "fake_mode"):
        return tensor
    if tensor.numel() > MAX_CONSTANT_ELEMENTS:
        raise Declined(
            f"the loop builds a constant of over {MAX_CONSTANT_ELEMENTS} elements", "build it before the loop"
        )
    with without_modes():
        data = tensor.tolist()
    return body_ops.tensor_of(data, tensor.dtype, tensor.device)


@rule(aten.arange)
def _arange(batch: Batch, step: Step, *bounds: Any, **options: Any) -> View:
    exprs = [batch.expr(bound) for bound in bounds]
    if not any(map(batch.varies, exprs)):
        return batch.shared(step.op(*map(batch.number, exprs), **options | {"device": batch.root.device}))
    start, stop, stride = (*([sympy.Integer(0)] * (len(exprs) == 1)), *exprs, sympy.Integer(1))[:3]
    if not (start.is_integer and stop.is_integer and stride.is_Integer):
        raise Declined("arange has no batching rule for fractional bounds, or for a step that differs from row to row")
    span = sympy.expand((stop - start) * sympy.sign(stride))
    count = batch.count(span)
    if abs(stride) != 1:
        count = batch.counted(batch.derive(lambda size: (size + abs(int(stride)) - 1) // abs(int(stride)), count))
    result = step.result
    positions, first = batch.arange(count), batch.scalar(start)
    return batch.map(lambda at, base: (base + at * int(stride)).to(result.dtype), positions, first)


@rule(evaluate)
def _evaluate(batch: Batch, step: Step, number: Any) -> None:
    if batch.varies(expr := batch.expr(number)):
        batch.on(expr, batch.level)


@composite(aten._assert_async)
def _assert(condition: Tensor, message: str = "an assertion in a batched loop failed") -> None:
    row_loop.assume(condition, True, "RuntimeError", message)


@rule(aten._local_scalar_dense)
def _item(batch: Batch, step: Step, view: View) -> sympy.Expr:
    number = batch.formula(batch.copy(view, SCALAR_DTYPES[float if kind_of(step.result) is float else int]))
    if kind_of(step.result) is bool:  # a symbolic bool is "some integer equals 1"
        for symbol in step.result.node.expr.free_symbols:
            batch.meanings[symbol] = number
        return batch.expr(step.result)
    if view.dtype == torch.int64:
        batch.unbounded.add(number)
    return number
