"""The rules for a row loop's markers: loops, branches, checks, pieces and results."""

import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from jagfuse.ir import body_ops, row_loop, stacks
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.jagged import ops
from jagfuse.ir.symbols import expression
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.levels import Level
from jagfuse.passes.batching.memory import Access
from jagfuse.passes.batching.rules.pointwise import prepared
from jagfuse.passes.batching.rules.shapes import position, reshape
from jagfuse.passes.batching.rules.table import rule
from jagfuse.passes.batching.scalars import LENGTH_LIMIT
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.views import ONE, Frame, View


def _open(batch: Batch, step: Step, level: Level) -> None:
    batch.scopes[expression(step.result)] = level
    batch.opened.append(len(batch.accesses))
    batch.enter(level)


def level_of(batch: Batch, scope: Any) -> Level:
    return batch.scopes[expression(scope)]


def open_loop(batch: Batch, step: Step, size: sympy.Expr, as_ragged: bool = False) -> None:
    """The numbers of the steps of a loop that is opened `as_ragged` take no memory."""
    if batch.varies(size):
        level = batch.level.child(batch.on(batch.count(size), batch.level))
    elif as_ragged:
        level = batch.level.child(batch.on(size, batch.level), batch.level.size * batch.number(size))
    else:
        level = batch.level.child(batch.number(size))
    _open(batch, step, level)
    index = batch.meanings[expression(step.result)] = batch.name(level, level.positions)
    batch.loops[index], batch.loop_counts[index] = level, size


def _truth(batch: Batch, condition: Any, expected: bool) -> Tensor:
    view = batch.as_view(condition)
    data = batch.read(view.without(range(view.rank)), batch.frame((), batch.level))
    return data != 0 if expected else data == 0


@rule(row_loop.when)
def _when(batch: Batch, step: Step, condition: Any, expected: bool) -> None:
    _open(batch, step, batch.level.child(_truth(batch, condition, expected).long()))


def close(batch: Batch, scope: Any) -> list[Access]:
    """Gives the accesses that were made in `scope`."""
    accesses, level = batch.accesses[batch.opened.pop() :], level_of(batch, scope)
    assert level.parent is not None
    batch.enter(level.parent)
    # A formula such as min(n, 8) that was a size in there means only itself out here.
    batch.meanings = {traced: meaning for traced, meaning in batch.meanings.items() if traced.is_Symbol}
    return accesses


@rule(row_loop.stop)
def _stop(batch: Batch, step: Step, loop: Any, exit: int) -> None:
    level = level_of(batch, loop)
    taken = batch.level.reduce(batch.on(sympy.Integer(exit), batch.level), level, "sum")
    batch.exits[level] = torch.maximum(batch.exits[level], taken) if level in batch.exits else taken


@rule(row_loop.exit_of)
def _exit_of(batch: Batch, step: Step, loop: Any) -> sympy.Expr:
    level = level_of(batch, loop)
    return batch.name(batch.level, level.reduce(batch.exits[level], batch.level, "sum"))


@rule(row_loop.ran)
def _ran(batch: Batch, step: Step, scope: Any, times: int, device: torch.device, *flags: View) -> View:
    level, here = level_of(batch, scope), batch.level
    counts = [level.reduce(batch.read(flag, Frame(level, flag.shape, {})).long(), here, "sum") for flag in flags]
    first, *others = counts or [level.lengths]
    return batch.wrap(sum(others, first) >= times, Frame(here, (), {}))


@rule(row_loop.member)
def _member(batch: Batch, step: Step, index: Any, members: Sequence[View]) -> View:
    if not all(map(batch.is_shared, members)):
        raise Declined("the loop picks among tensors that it has made itself", "stack them, and index that")
    stack = batch.shared(stacks.stacked(tensors := [*map(batch.whole, members)]))
    batch.stacks[stack.storage] = tensors
    return batch.borrow(stack.selected(0, position(batch, batch.expr(index), stack.shape[0])), *members)


@rule(row_loop.assume)
def _assume(batch: Batch, step: Step, condition: Any, expected: bool, error: str, message: str) -> None:
    if isinstance(condition, View) or batch.expr(condition) != sympy.sympify(expected):
        batch.require(_truth(batch, condition, expected), error, message)


def may_be_large(batch: Batch, values: Sequence[Any]) -> bool:
    """Whether one of the tape's `values` may be an integer that is larger than any length."""
    integers = [batch.expr(each) for each in values if row_loop.kind_of(each) is int]
    return any(isinstance(each, Tensor) for each in values) or any(
        batch.magnitude(n) > 4 * LENGTH_LIMIT for n in integers
    )


def result_like(batch: Batch, step: Step, view: View, sources: Sequence[Any] = ()) -> View | sympy.Expr | None:
    """`view` as the tensor or the number that the marker gives, which comes of the tape's values `sources`."""
    if isinstance(step.result, Tensor):
        return view if view.dtype == step.result.dtype else batch.copy(view, step.result.dtype)
    kind = row_loop.kind_of(step.result)
    number = batch.formula(batch.copy(view, row_loop.SCALAR_DTYPES[int if kind is bool else kind]))
    if may_be_large(batch, sources):
        batch.unbounded.add(number)
    batch.meanings |= dict.fromkeys(expression(step.result).free_symbols, number)
    return None if kind is bool else number


def _view_in(batch: Batch, scope: Level, value: Any) -> View:
    """A number is computed when it is first needed. Its checks hold only for the rows that came into `scope`."""
    with batch.inside(scope):
        return batch.as_view(value)


@rule(row_loop.either)
def _either(batch: Batch, step: Step, first: Any, chosen: Any, second: Any, other: Any) -> Any:
    arms = level_of(batch, first), level_of(batch, second)
    views = [_view_in(batch, arms[0], chosen), _view_in(batch, arms[1], other)]
    if views[0].rank != views[1].rank:  # An accumulator that began as a number.
        views = [batch.expand(view, batch.common_shape(views)) for view in views]
    dtype = step.result.dtype if isinstance(step.result, Tensor) else torch.promote_types(*(v.dtype for v in views))
    here = batch.level

    def merge(values: Sequence[View]) -> View:
        parts = []
        for arm, view in zip(arms, values, strict=True):
            scope = arm if batch.scope_of([view]).is_within(arm) else here
            data = batch.read(view, batch.frame(view.shape, scope)).to(dtype if values is views else view.dtype)
            parts.append(scope.reduce(data, here, "amax" if data.dtype == torch.bool else "sum"))
        taken = (arms[0].lengths != 0).reshape(-1, *[1] * values[0].rank)
        return batch.wrap(torch.where(taken, parts[0], parts[1]), Frame(here, (), {}))

    pairs = list(zip(views[0].shape, views[1].shape, strict=True))
    if all(left == right and not batch.varies(left) for left, right in pairs):
        return result_like(batch, step, batch.borrow(merge(views), *views), step.args[1::2])
    shape = tuple(
        left
        if left == right and here.is_within(batch.scope([left]))
        else batch.counted(batch.formula(merge([*map(batch.scalar, (left, right))])))
        for left, right in pairs
    )
    result = batch.full(shape, 0, dtype)
    for arm, view in zip(arms, views, strict=True):
        with batch.inside(arm):
            part = result.rearranged(range(result.rank), view.shape)
            batch.write(part, prepared(batch, view, part))
    return batch.borrow(result, *views)


def stacked(batch: Batch, item: View, level: Level) -> View:
    """The values of `item` on `level`, along a new first dimension, for each element of its parent."""
    assert level.parent is not None
    data, _ = batch.dim_as_level(item.unsqueezed(0), 0, level)
    return batch.gather_levels(data, level, level.parent, (ONE, *item.shape), 0)


@rule(row_loop.collect)
def _collect(batch: Batch, step: Step, item: Any, scope: Any, count: Any) -> View:
    level = level_of(batch, scope)
    view = _view_in(batch, level, item)
    if not any(map(batch.varies, view.shape)):
        return stacked(batch, view, level)
    # It is ragged only from one outer row to the next, so the loop's own level comes first in its frame.
    frame = batch.frame(view.shape, level)
    levels = {0: level} | {dim + 1: each for dim, each in frame.levels.items()}
    shape = (batch.counted(batch.name(batch.level, level.lengths)), *view.shape)
    return batch.wrap(batch.read(view, frame).unsqueeze(1), Frame(batch.level, shape, levels))


@rule(body_ops.flattened)
def _flatten(batch: Batch, step: Step, view: View, scope: Any) -> View:
    with batch.inside(level_of(batch, scope)):
        return reshape(batch, view, (batch.counted(math.prod(view.shape, start=ONE)),))


def joined(batch: Batch, item: View, level: Level, dim: int) -> View:
    data, items = batch.dim_as_level(item, dim, level)
    return batch.gather_levels(data, items, batch.level, item.shape, dim)


@rule(row_loop.concatenate)
def _concatenate(batch: Batch, step: Step, item: View, scope: Any, dim: int, total: Any) -> View:
    return joined(batch, item, level_of(batch, scope), dim)


def at_the_end(batch: Batch, history: Tensor, level: Level, outermost: Level) -> View:
    """Each row's last entry, which is an earlier row's if the loop `outermost` runs over the rows and this has none.

    `history` has one for each step, and behind them one for each row, in case there is no such entry.
    """
    assert level.parent is not None
    steps = level.lengths if outermost is level else level.parent.scan(level.lengths)
    places = torch.where(steps > 0, level.starts + level.lengths - 1, level.parent.numbers + level.size)
    with batch.inside(level.parent):
        return batch.wrap(ops.take(history, [places]), Frame(level.parent, (), {}))


def final(batch: Batch, view: View, level: Level, default: View | None = None) -> View:
    """The value of `view` in the last iteration of the loop on `level`, or `default` if it has none."""
    is_alike = default and (default.shape, default.dtype) == (view.shape, view.dtype)
    if default and is_alike and not (level.is_uniform or any(map(batch.varies, view.shape))):
        parts = [
            batch.read(each, Frame(scope, view.shape, {})) for each, scope in ((view, level), (default, batch.level))
        ]
        return at_the_end(batch, torch.cat(parts), level, level)
    ragged = [dim for dim, size in enumerate(view.shape) if batch.scope([size]).is_within(level)]
    if len(ragged) > 1:
        raise Declined("a variable that is ragged in two dimensions is used after the loop")
    if not level.is_uniform:
        batch.require(level.lengths > 0, "AssumptionFailed", "a variable is used after a loop that did not run")
    if not batch.scope_of([view]).is_within(level):
        return view
    every = joined(batch, view, level, ragged[0]) if ragged else stacked(batch, view, level)
    if not ragged:
        return every.selected(0, every.shape[0] - 1)
    length = batch.counted(batch.formula(final(batch, batch.scalar(view.shape[ragged[0]]), level)))
    return every.narrowed(ragged[0], every.shape[ragged[0]] - length, length)


@rule(row_loop.last)
def _last(batch: Batch, step: Step, loop: Any, value: Any, ragged: Sequence[int], has_run: bool = True) -> Any:
    view = batch.as_view(value)
    default = None if has_run or ragged else batch.full(view.shape, 0, view.dtype)
    last = batch.copy(final(batch, view, level_of(batch, loop), default))
    return result_like(batch, step, batch.borrow(last, view), step.args[1:2])
