"""Batching rules for a user's own operators."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from jagfuse.ir.compat.operators import OpOverload, OpOverloadPacket, operator_behind, schema_of
from jagfuse.ir.compat.trees import tree_leaves, tree_map_only
from jagfuse.ir.diagnostics import Declined, log
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.rules.table import COMPOSITES, RULES
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.views import Frame, View

UserRule = TypeVar("UserRule", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rows:
    """One tensor for each row of a loop.

    Without `lengths`, `values` stacks them: `[rows, ...]`. With `lengths`, their first dimension differs from row
    to row, and `values` joins them along it: `[lengths.sum(), ...]`.
    """

    values: Tensor
    lengths: Tensor | None = None


def batching_rule(op: Any) -> Callable[[UserRule], UserRule]:
    """Registers how to apply `op` to all rows of a loop at once.

    The rule takes the arguments of `op`, with `Rows` for each tensor or number that differs from row to row, and
    returns `Rows` for each result. It is traced, so it must not read values. It may return `NotImplemented`.
    """
    op = operator_behind(op)
    if not isinstance(op, OpOverload | OpOverloadPacket):
        raise TypeError(f"batching_rule takes a torch.library.custom_op or an operator in torch.ops, not {op!r}")
    overloads = [op] if isinstance(op, OpOverload) else [getattr(op, name) for name in op.overloads()]
    if any(schema_of(each).is_mutable or each.is_view for each in overloads):
        raise ValueError(f"{op} changes an argument or returns a view of one, so it cannot have a batching rule")
    if any(key in COMPOSITES for each in overloads for key in (each, each.overloadpacket)):
        raise ValueError(f"jagfuse writes {op} in terms of other operators, so a rule for it would never run")

    def register(rule: UserRule) -> UserRule:
        RULES.update(dict.fromkeys(overloads, lambda *args, **kwargs: _apply(rule, *args, **kwargs)))
        return rule

    return register


def _apply(rule: Callable[..., Any], batch: Batch, step: Step, /, *args: Any, **kwargs: Any) -> Any:
    def per_row(number: Any) -> Any:
        expr = batch.expr(number)
        return batch.scalar(expr) if batch.varies(expr) else batch.number(expr)

    args, kwargs = tree_map_only((torch.SymInt, torch.SymFloat), per_row, (args, kwargs))
    scope = batch.frame_for([each for each in tree_leaves((args, kwargs)) if isinstance(each, View)], ()).scope
    ragged: dict[int, Frame] = {}

    def unwrap(view: View) -> Tensor | Rows:
        if batch.is_shared(view):
            return batch.whole(view)
        frame = batch.frame(view.shape, scope)
        if frame.levels.keys() - {0}:
            raise Declined(f"an argument of {step.op} is ragged in a dimension other than its first", "transpose it")
        if not frame.levels:
            return Rows(batch.read(view, frame))
        ragged[id(frame.bottom.counts)] = frame
        return Rows(batch.read(view, frame).squeeze(1), frame.bottom.counts)

    def wrap(result: Any, traced: Tensor) -> View:
        if not isinstance(result, Rows) or (result.lengths is not None and id(result.lengths) not in ragged):
            raise Declined(f"the rule for {step.op} must return Rows, with no lengths or those of an argument")
        data, frame = result.values, Frame(scope, (), {})
        if result.lengths is not None:
            data, frame = data.unsqueeze(1), ragged[id(result.lengths)]
        if (data.dim() - 1, data.dtype) != (traced.dim(), traced.dtype):
            found, wanted = f"{data.dim() - 1}-d {data.dtype}", f"{traced.dim()}-d {traced.dtype}"
            raise Declined(f"the rule for {step.op} gives each row a {found} tensor, but the operator a {wanted} one")
        for found_size, size in zip(data.shape[1:], traced.shape, strict=True):
            if isinstance(found_size, int) and isinstance(size, int) and found_size != size:
                raise Declined(f"the rule for {step.op} gives each row a size of {found_size}, but the operator {size}")
        return batch.wrap(data, frame)

    args, kwargs = tree_map_only(View, unwrap, (args, kwargs))
    if not any(isinstance(each, Rows) for each in tree_leaves((args, kwargs))):
        return tree_map_only(Tensor, batch.shared, step.op(*args, **kwargs))
    if (results := _called(rule, step, args, kwargs)) is NotImplemented:
        raise Declined(f"the rule for {step.op} does not cover these arguments")
    if isinstance(step.result, Tensor):
        return wrap(results, step.result)
    if not isinstance(results, list | tuple) or len(results) != len(step.result):
        raise Declined(f"the rule for {step.op} must return Rows for each of its {len(step.result)} results")
    return [wrap(*pair) for pair in zip(results, step.result, strict=True)]


def _called(rule: Callable[..., Any], step: Step, args: Any, kwargs: Any) -> Any:
    try:
        return rule(*args, **kwargs)
    except Declined:
        raise
    except Exception as error:
        log.debug("the rule for %s failed", step.op, exc_info=error)
        _, *inside = traceback.extract_tb(error.__traceback__)
        place = f" at {inside[0].filename}:{inside[0].lineno}" if inside else ""
        cause = str(error).partition("\n")[0]
        raise Declined(f"the rule for {step.op} raised {type(error).__name__}{place}: {cause}") from error
