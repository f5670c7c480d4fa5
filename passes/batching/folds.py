"""Batches the carried variables that need no scan: those that steps fold something into, or replace."""

from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch import Tensor

from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.reductions import REDUCTIONS, accumulator
from jagfuse.passes.batching import control
from jagfuse.passes.batching.carries import Carry
from jagfuse.passes.batching.levels import Level
from jagfuse.passes.batching.rules.shapes import cat
from jagfuse.passes.batching.scalars import INTEGER_LIMIT
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.views import Frame, View

if TYPE_CHECKING:
    from jagfuse.passes.batching.batcher import Batcher


class Folds:
    def __init__(self, batcher: "Batcher") -> None:
        self._batcher, self._batch = batcher, batcher.batch
        self._carries: dict[int, tuple[Carry, View, View | None]] = {}

    def carry_in(self, step: Step) -> Any:
        batch = self._batch
        carry = self._batcher.dataflow.analyse(step)
        assert carry is not None
        initial = self._batcher.first_value(step)
        # A fold that starts from its identity leaves just the row's own share.
        if carry.fold == "cat":
            empty = batch.copy(initial.resized(min(carry.dim, initial.rank - 1), sympy.Integer(0)))
        else:
            empty = batch.full(initial.shape, REDUCTIONS[carry.fold or "sum"].identity(initial.dtype), initial.dtype)
        share, is_large = self._look_ahead(step, carry, empty) if carry.is_read else (None, False)
        self._carries[id(step.result)] = (carry, initial, share)
        value = self._before(step, carry, initial, share) if share else initial if carry.is_handed_on else empty
        result = control.result_like(batch, step, batch.borrow(value, initial), step.args[1:2] if carry.is_read else ())
        if is_large and isinstance(result, sympy.Expr):
            batch.unbounded.add(result)
        return result

    def _look_ahead(self, step: Step, carry: Carry, empty: View) -> tuple[View, bool]:
        """The row's own share, and whether that may be a large integer."""
        with self._batcher.looking_ahead():
            self._batcher.define(step.result, control.result_like(self._batch, step, empty))
            self._batcher.run(carry.prelude)
            return self._batch.as_view(self._batcher.marked(carry.end)), control.may_be_large(self._batch, [carry.end])

    def _before(self, step: Step, carry: Carry, initial: View, share: View) -> View:
        """The value that each iteration finds."""
        batch, level = self._batch, self._batch.level
        changes_kind = initial.dtype.is_floating_point != share.dtype.is_floating_point
        gains_a_history = not isinstance(step.result, Tensor) and batch.learns(carry.end)
        if changes_kind or gains_a_history or share.shape != initial.shape or any(map(batch.varies, share.shape)):
            self._batcher.lessons.widen(step, carry.end)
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

    def carry_out(self, step: Step) -> Any:
        batch, level = self._batch, control.level_of(self._batch, step.args[0])
        carry, initial, share = self._carries[id(step.args[1])]
        share = share or batch.as_view(self._batcher.marked(carry.end))
        if carry.fold == "cat":
            return cat(batch, step, [initial, control.joined(batch, share, level, carry.dim)], carry.dim)
        if carry.fold is None:
            last = batch.borrow(batch.copy(control.final(batch, share, level, initial)), share)
            return control.result_like(batch, step, last, [carry.end])
        if any(map(batch.varies, share.shape)):
            raise Declined("the loop accumulates tensors whose size differs from row to row")
        data = batch.read(share, Frame(level, share.shape, {}))
        data = data.to(accumulator(data.dtype))
        total = batch.wrap(level.reduce(data, batch.level, carry.fold), Frame(batch.level, share.shape, {}))
        combine: Any = {"sum": torch.add, "amax": torch.maximum, "amin": torch.minimum}[carry.fold]
        result = batch.map(lambda old, new: combine(old.to(new), new), initial, total)
        sources = [self._batcher.dataflow.initial(step), carry.end]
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
