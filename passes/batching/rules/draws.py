"""Random numbers. Each row draws its own, from eager's distribution but not from eager's stream."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir import body_ops, row_loop
from jagfuse.ir.compat.trees import tree_map_only
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.symbols import SYMBOLIC, is_one
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.rules.ordering import MAX_COMPARED
from jagfuse.passes.batching.rules.table import composite, precondition, rule
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.views import View

aten = torch.ops.aten

# Below this, a float64 picks among integers evenly, to one part in a million.
_FLOAT_RANGE = 2**33


@rule(aten.rand_like, aten.randn_like, aten.randint_like, aten.random, aten.uniform, aten.normal_functional)
@rule(aten.bernoulli, aten.native_dropout, aten.normal, aten.exponential, aten.cauchy, aten.geometric, aten.log_normal)
@rule(aten.poisson, aten.binomial, aten._standard_gamma)
def _each_element(batch: Batch, step: Step, *args: Any, **kwargs: Any) -> Any:
    """Unlike other work, a draw never moves out of a loop, and is never shared with its like."""
    if any(isinstance(arg, SYMBOLIC) and batch.varies(batch.expr(arg)) for arg in args):
        raise Declined(f"{step.op} is given a number that differs from row to row", "scale what it draws instead")
    shape = batch.common_shape([arg for arg in args if isinstance(arg, View)])
    frame = batch.frame(shape, batch.level)
    # A step that a carried variable depends on is run twice.
    if (key := (step, frame.bottom)) not in batch.draws:
        args = tree_map_only(View, lambda view: batch.read(batch.expand(view, shape), frame).contiguous(), args)
        args = tree_map_only(SYMBOLIC, lambda number: batch.number(batch.expr(number)), args)
        options = {name: value for name, value in kwargs.items() if name not in ("device", "memory_format")}
        batch.draws[key] = step.op(*args, **options)
    return tree_map_only(Tensor, lambda data: batch.wrap(data, frame), batch.draws[key])


@composite(aten.native_dropout.default)
def _dropout(tensor: Tensor, p: Any, train: bool | None) -> Any:
    """A dense mask owes nothing to `tensor`, so it can be drawn ahead of a scan whose state that is."""
    if train is False or isinstance(p, SYMBOLIC) or not 0 < p < 1 or row_loop.is_data_dependent(tensor.numel()):
        return NotImplemented
    kept = torch.rand(tensor.shape, dtype=torch.float32, device=tensor.device) >= p
    return tensor * kept * (1 / (1 - p)), kept


@precondition(aten.bernoulli.default, aten.bernoulli.Tensor)
def _probabilities(*operands: Tensor, **_: Any) -> None:
    row_loop.require((operands[-1] >= 0) & (operands[-1] <= 1), "a probability is outside [0, 1]")


@precondition(aten.normal.Tensor_Tensor, aten.normal.float_Tensor)
def _deviations(mean: Any, deviation: Tensor, **_: Any) -> None:
    row_loop.require(deviation >= 0, "a standard deviation is negative")


@composite(aten.bernoulli_)
def _fill_with_flags(target: Tensor, p: Any = 0.5, **_: Any) -> Tensor:
    if isinstance(p, Tensor):
        return target.copy_(torch.bernoulli(p.detach().expand(target.shape)))
    if not 0 <= p <= 1:
        raise Declined("a probability is outside [0, 1]")
    return target.copy_(torch.rand(target.shape, device=target.device, dtype=torch.float32) < p)


composite(aten.rand.default)(lambda shape, **options: torch.rand_like(torch.empty(shape, **options)))
composite(aten.randn.default)(lambda shape, **options: torch.randn_like(torch.empty(shape, **options)))
composite(aten.normal_)(lambda target, *args, **_: target.copy_(aten.normal_functional(target, *args)))
composite(aten.normal.float_float)(
    lambda mean, deviation, shape, **options: torch.empty(shape, **options).normal_(mean, deviation)
)


@composite(aten.randint.low)
def _integers(low: Any, high: Any, shape: Sequence[Any], dtype: Any = None, **options: Any) -> Tensor:
    result = torch.empty(shape, dtype=dtype or torch.long, **options)
    if not any(isinstance(bound, SYMBOLIC) for bound in (low, high)):
        return torch.randint_like(result, low, high)
    is_plain = (low < high) & (high - low < _FLOAT_RANGE)
    row_loop.assume(is_plain, True, "AssumptionFailed", "`randint` is given an empty range, or a huge one")
    if result.dtype != torch.long:
        raise Declined("`randint` draws a narrow type from a range that differs from row to row")
    return (torch.rand_like(result, dtype=torch.float64) * (high - low)).long() + low


composite(aten.randint.default)(lambda *args, **options: _integers(0, *args, **options))


@composite(aten.randperm.default)
def _permutation(count: Any, dtype: Any = None, **options: Any) -> Tensor:
    if dtype not in (None, torch.int64, torch.int32):
        raise Declined("`randperm` draws a type that may not hold a row's length")
    return torch.rand(count, dtype=torch.float64, **options).argsort(stable=True).to(dtype or torch.long)


@composite(aten.multinomial.default)
def _choices(weights: Tensor, count: Any, replacement: bool = False, **_: Any) -> Tensor:
    weights = weights.detach().double()
    row_loop.require((weights >= 0) & (weights < torch.inf), "a weight of `multinomial` is negative or not finite")
    row_loop.require((weights.sum(-1) > 0) & (count > 0), "`multinomial` has nothing to choose")
    if not replacement:
        # Of clocks that ring at these rates, the first few to ring are a sample without replacement.
        waits = torch.empty_like(weights).exponential_().clamp(min=torch.finfo(torch.float64).tiny)
        if is_one(count):
            return (weights / waits).argmax(-1, keepdim=True)
        return body_ops.narrow((weights / waits).argsort(stable=True, dim=-1, descending=True), -1, 0, count).clone()
    ends = weights.cumsum(-1)
    points = torch.rand((*weights.shape[:-1], count), dtype=ends.dtype, device=ends.device) * ends.amax(-1, True)
    if row_loop.is_data_dependent(classes := weights.shape[-1]) or classes <= MAX_COMPARED:
        return (ends.unsqueeze(-2) <= points.unsqueeze(-1)).sum(-1)
    return torch.searchsorted(ends, points, right=True)
