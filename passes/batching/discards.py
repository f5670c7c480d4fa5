"""Values that some rows compute and then drop, as in `s = row.std(0)` before `if len(row) < 2: continue`.

Eager never differentiates those. The batch does, with a gradient of zero, and zero times an infinite slope is NaN.
So where such a value can have one, the batched code checks that it has not.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from jagfuse.ir import row_loop
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.views import View

aten = torch.ops.aten

_STEEP = (aten.div, aten.reciprocal, aten.sqrt, aten.rsqrt, aten.pow, aten.log, aten.log2, aten.log1p, aten.exp)
_RESULTS = (row_loop.collect, row_loop.concatenate, row_loop.carry_out, row_loop.last)

Branches = frozenset[Step]


def steep_and_dropped(steps: Sequence[Step]) -> set[Step]:
    branches, inside = _branches(steps)
    # For each tensor: the sets of branches in which it reaches a result. None stands for the last row alone.
    needs: dict[int, set[Branches | None]] = {}
    found = set()
    for step in reversed(steps):
        own = branches[step]
        wanted = set[Branches | None]().union(*(needs.get(id(each), ()) for each in _floats(step.result)))
        if step.op in _RESULTS or (step.args and step.result is step.args[0]):
            wanted = {own}
        if not wanted:
            continue
        is_kept = any(need is not None and need <= own for need in wanted)
        if not is_kept and getattr(step.op, "overloadpacket", None) in _STEEP:
            found.add(step)
        for operand, scope in _operands(step):
            more = inside.get(id(scope), frozenset())
            passed = {None if need is None or step.op is row_loop.last else need | more for need in wanted}
            needs.setdefault(id(operand), set()).update({own | more} if is_kept and None not in passed else passed)
    return found


def require_finite_slope(batch: Batch, step: Step, result: View) -> None:
    is_root = step.op.overloadpacket is aten.sqrt
    is_safe = batch.map(lambda data: (data.abs() < torch.inf) & (data != 0 if is_root else True), result)
    batch.require_all(is_safe, "AssumptionFailed", "a value that only some rows use has no finite gradient in one")


def _branches(steps: Sequence[Step]) -> tuple[dict[Step, Branches], dict[int, Branches]]:
    """Those around each step, and those within each scope, by the `id` of its symbol."""
    around, inside, stack = {}, {}, [frozenset[Step]()]
    for step in steps:
        around[step] = stack[-1]
        if step.op in (row_loop.each, row_loop.when):
            stack.append(stack[-1] | {step} if step.op is row_loop.when else stack[-1])
            inside[id(step.result)] = stack[-1]
        elif step.op is row_loop.close:
            stack.pop()
    return around, inside


def _operands(step: Step) -> Iterator[tuple[Tensor, Any]]:
    """Each with the closed scope that it is read in, if there is one."""
    if step.op is row_loop.either:
        pairs = [(step.args[1], step.args[0]), (step.args[3], step.args[2])]
    else:
        scope = step.args[1] if step.op in (row_loop.collect, row_loop.concatenate) else None
        pairs = [((step.args, step.kwargs), scope)]
    return ((tensor, scope) for values, scope in pairs for tensor in _floats(values))


def _floats(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor) and each.is_floating_point()]
