"""Applies a batching rule to each step of a loop body."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from jagfuse.ir import row_loop
from jagfuse.ir.compat.trees import tree_map_only
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.reductions import REDUCTIONS, accumulator
from jagfuse.passes.batching import control, groups
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.carries import Carry, Dataflow
from jagfuse.passes.batching.dropped import Gates, find_droppable, find_unread
from jagfuse.passes.batching.levels import Level
from jagfuse.passes.batching.overlap import require_apart
from jagfuse.passes.batching.rules import rule_for
from jagfuse.passes.batching.rules.shapes import cat
from jagfuse.passes.batching.scalars import INTEGER_LIMIT
from jagfuse.passes.batching.tape import SHARES_MEMORY, Step
from jagfuse.passes.batching.views import Frame, View


class Batcher:
    def __init__(self, batch: Batch, steps: Sequence[Step], used: Sequence[Tensor]) -> None:
        """`used` are the results and operands that the code after the loop takes whole."""
        self._batch, self._steps = batch, steps
        self._dataflow, self._gates = Dataflow(steps), Gates(batch, self._view)
        find_unread(steps, used)
        if batch.learning:
            find_droppable(steps, used, self._dataflow.is_fold)
        self._views: dict[int, View] = {}
        self._carries: dict[int, tuple[Carry, View, View | None]] = {}
        self._looking_ahead: set[Step] = set()

    def bind(self, tensor: Tensor, view: View) -> None:
        self._views[id(tensor)] = view

    def view(self, value: Any) -> Any:
        return tree_map_only(Tensor, self._view, value)

    def _view(self, tensor: Tensor) -> View:
        if id(tensor) not in self._views:
            raise Declined("the loop uses a constant tensor that it did not build from numbers")
        return self._views[id(tensor)]

    def run(self, steps: Sequence[Step] | None = None) -> None:
        for step in self._steps if steps is None else steps:
            try:
                if step.op is row_loop.carried:
                    result = self._carry_in(step)
                elif step.op is row_loop.carry_out:
                    result = self._carry_out(step)
                elif step.op is SHARES_MEMORY:
                    require_apart(self._batch, *self.view(step.args))
                    continue
                else:
                    args, kwargs = self._gates.arguments(step)
                    result = rule_for(step.op)(self._batch, step, *args, **kwargs)
                    groups.note(self._batch, step, args)
                self._define(step.result, result)
            except Declined as declined:
                declined.where = declined.where or step.where
                raise

    def _define(self, traced: Any, result: Any) -> None:
        if isinstance(result, View):
            assert (result.rank, result.dtype) == (traced.dim(), traced.dtype), (
                f"a rule gave {result.rank}-d {result.dtype} for {traced}"
            )
            shape = [self._batch.define(size, own) for size, own in zip(traced.shape, result.shape, strict=True)]
            self.bind(traced, result.rearranged(range(result.rank), shape))
        elif isinstance(result, sympy.Expr):
            self._batch.define(traced, result)
        elif isinstance(result, list | tuple):
            for pair in zip(traced, result, strict=True):
                self._define(*pair)

    def _carry_in(self, step: Step) -> Any:
        batch, carry = self._batch, self._dataflow.analyse(step)
        initial = batch.as_view(self._gates.marked(step.args[1]))
        with batch.inside(batch.level.parent or batch.root):
            initial = batch.copy(initial)
        # A fold that starts from its identity leaves just the row's own share.
        if carry.fold == "cat":
            empty = batch.copy(initial.resized(min(carry.dim, initial.rank - 1), sympy.Integer(0)))
        else:
            empty = batch.full(initial.shape, REDUCTIONS[carry.fold or "sum"].identity(initial.dtype), initial.dtype)
        share, is_large = self._look_ahead(step, carry, empty) if carry.is_read else (None, False)
        self._carries[id(step.result)] = (carry, initial, share)
        value = empty if share is None else self._before(step, carry, initial, share)
        result = control.result_like(batch, step, batch.borrow(value, initial), step.args[1:2] if carry.is_read else ())
        if is_large and isinstance(result, sympy.Expr):
            batch.unbounded.add(result)
        return result

    def _look_ahead(self, step: Step, carry: Carry, empty: View) -> tuple[View, bool]:
        """The row's own share, and whether that may be a large integer."""
        if step in self._looking_ahead:
            raise Declined(f"`{step.args[2]}` and another carried variable depend on each other")
        batch, views, meanings = self._batch, dict(self._views), dict(self._batch.meanings)
        self._looking_ahead.add(step)
        self._define(step.result, control.result_like(batch, step, empty))
        self.run(carry.prelude)
        share, is_large = batch.as_view(self._gates.marked(carry.end)), control.may_be_large(batch, [carry.end])
        self._looking_ahead.remove(step)
        self._views, batch.meanings = views, meanings
        return share, is_large

    def _before(self, step: Step, carry: Carry, initial: View, share: View) -> View:
        """The value that each iteration finds."""
        batch, level = self._batch, self._batch.level
        changes_kind = initial.dtype.is_floating_point != share.dtype.is_floating_point
        if changes_kind or share.shape != initial.shape or any(map(batch.varies, share.shape)):
            raise Declined(f"`{step.args[2]}` changes its type or shape from one row to the next")
        frame = Frame(level, share.shape, {})
        first, own = batch.read(initial, frame), batch.read(share, frame)
        if carry.fold is not None and not own.is_floating_point():
            return batch.wrap(first + level.prefix(own.long()), frame)
        values = batch.wrap(own if carry.fold is None else first + level.scan(own), frame)
        index = batch.name(level, level.positions)
        previous = control.stacked(batch, values, level).selected(
            0, batch.derive(lambda at: (at - 1).clamp(min=0), index)
        )
        return batch.map(lambda at, old, new: torch.where(at == 0, old, new), batch.scalar(index), initial, previous)

    def _carry_out(self, step: Step) -> Any:
        batch, level = self._batch, control.level_of(self._batch, step.args[0])
        carry, initial, share = self._carries[id(step.args[1])]
        share = share or batch.as_view(self._gates.marked(carry.end))
        if carry.fold == "cat":
            return cat(batch, step, [initial, control.joined(batch, share, level, carry.dim)], carry.dim)
        if carry.fold is None:
            last = batch.borrow(batch.copy(control.final(batch, share, level)), share)
            return control.result_like(batch, step, last, [carry.end])
        if any(map(batch.varies, share.shape)):
            raise Declined("the loop accumulates tensors whose size differs from row to row")
        data = batch.read(share, Frame(level, share.shape, {}))
        data = data.to(accumulator(data.dtype))
        total = batch.wrap(level.reduce(data, batch.level, carry.fold), Frame(batch.level, share.shape, {}))
        combine: Any = {"sum": torch.add, "amax": torch.maximum, "amin": torch.minimum}[carry.fold]
        result = batch.map(lambda old, new: combine(old.to(new), new), initial, total)
        sources = [self._dataflow.initial(step), carry.end]
        if carry.fold != "sum" and data.is_floating_point():
            self._require_one_extreme(step, level, result, initial, share)
        elif carry.fold == "sum" and isinstance(step.result, torch.SymInt) and control.may_be_large(batch, sources):
            self._require_sum_fits(level, initial, data)
        return control.result_like(batch, step, result, sources)

    def _require_one_extreme(self, step: Step, level: Level, extreme: View, initial: View, share: View) -> None:
        """In eager a tie halves the gradient from row to row, and Python's `max` may or may not keep a NaN."""
        batch = self._batch
        if not isinstance(step.result, Tensor):
            batch.require_all(batch.map(torch.eq, extreme, extreme), "AssumptionFailed", "a running maximum meets NaN")
        elif batch.learns(step.result):
            with batch.inside(level):
                attains = batch.map(lambda own, best: (own == best).long(), share, extreme)
                rows = level.reduce(batch.read(attains, Frame(level, attains.shape, {})), level.parent or level, "sum")
            count = batch.wrap(rows, Frame(batch.level, attains.shape, {}))
            is_single = batch.map(lambda n, old, best: n + (old == best) == 1, count, initial, extreme)
            batch.require_all(is_single, "AssumptionFailed", "rows tie for a running maximum that needs a gradient")

    def _require_sum_fits(self, level: Level, initial: View, shares: Tensor) -> None:
        """Python's integers do not wrap. Each row is held to its part of the range, which needs no sum over rows."""
        batch, frame = self._batch, Frame(level, (), {})
        rows = level.lift(level.lengths, level.parent or level)
        reach = shares.double().abs() * rows + batch.read(initial, frame).double().abs()
        batch.require(reach < float(INTEGER_LIMIT // 2), "AssumptionFailed", "a sum of integers may not fit 64 bits")
