"""Applies a batching rule to each step of a loop body."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from jagfuse.ir import row_loop
from jagfuse.ir.compat.trees import tree_map_only
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.symbols import expression, memory
from jagfuse.passes.batching import control, groups, scans
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.carries import Dataflow
from jagfuse.passes.batching.dropped import Gates, find_droppable, find_unread
from jagfuse.passes.batching.folds import Folds
from jagfuse.passes.batching.hazards import separate_rows
from jagfuse.passes.batching.levels import Level
from jagfuse.passes.batching.overlap import require_apart
from jagfuse.passes.batching.rules import rule_for
from jagfuse.passes.batching.scans.lessons import CONFLICT, CONFLICT_HINT
from jagfuse.passes.batching.tape import SHARES_MEMORY, Step
from jagfuse.passes.batching.views import Storage, View


@dataclass
class _Open:
    """A loop that is being batched."""

    step: Step
    limit: sympy.Expr | None = None
    """If it can stop early: how many steps it takes otherwise."""
    scan: scans.Scan | None = None


class Batcher:
    def __init__(
        self, batch: Batch, steps: Sequence[Step], used: Sequence[Tensor], lessons: scans.Lessons | None = None
    ) -> None:
        """`used` are the results and operands that the code after the loop takes whole."""
        self._steps, self.dataflow, self.lessons = steps, Dataflow(steps), lessons or scans.Lessons()
        find_unread(steps, used)
        if batch.learning:
            find_droppable(steps, used, self.dataflow.is_fold)
        self._begin(batch, is_one_step=False)

    def _begin(self, batch: Batch, is_one_step: bool) -> None:
        self.batch, self._gates, self._is_one_step = batch, Gates(batch, self._view), is_one_step
        self._views: dict[int, View] = {}
        self._folds = Folds(self)
        self._open: list[_Open] = []
        self._finals: dict[int, View] = {}
        self._written: dict[Step, Storage] = {}

    def for_one_step(self, batch: Batch) -> "Batcher":
        """A batcher for the steps that go into a scan."""
        inner = copy.copy(self)
        inner._begin(batch, is_one_step=True)
        return inner

    @contextlib.contextmanager
    def looking_ahead(self) -> Iterator[None]:
        """The steps that run in the block may run again after it."""
        views, meanings = dict(self._views), dict(self.batch.meanings)
        yield
        self._views, self.batch.meanings = views, meanings

    def bind(self, tensor: Tensor, view: View) -> None:
        if not any(each.scan and id(tensor) in each.scan.known for each in self._open):
            self._views[id(tensor)] = view

    def marked(self, values: Any) -> Any:
        return self._gates.marked(values)

    def view(self, value: Any) -> Any:
        return tree_map_only(Tensor, self._view, value)

    def _view(self, tensor: Tensor) -> View:
        for each in reversed(self._open):
            if each.scan and id(tensor) in each.scan.known:
                return each.scan.known[id(tensor)]
        if id(tensor) not in self._views:
            raise Declined("the loop uses a constant tensor that it did not build from numbers")
        return self._views[id(tensor)]

    def run(self, steps: Sequence[Step] | None = None) -> None:
        with self.dataflow.within(self._steps if steps is None else steps):
            for step in self._steps if steps is None else steps:
                self._run(step)

    def _run(self, step: Step) -> None:
        try:
            result = None
            if step.op is row_loop.each:
                self._open_loop(step)
            elif step.op is row_loop.close:
                self._close(step)
            elif step.op is row_loop.carried:
                result = self._carry_in(step)
            elif step.op is row_loop.carry_out:
                result = self._carry_out(step)
            elif step.op is SHARES_MEMORY:
                self._require_apart(*self.view(step.args))
            else:
                args, kwargs = self._gates.arguments(step)
                result = rule_for(step.op)(self.batch, step, *args, **kwargs)
                groups.note(self.batch, step, args)
                self._written |= {step: self._origin_of(args[0].storage)} if step.writes else {}
            self.define(step.result, result)
        except Declined as declined:
            declined.where = declined.where or step.where
            raise

    def define(self, traced: Any, result: Any) -> None:
        if isinstance(result, View):
            assert (result.rank, result.dtype) == (traced.dim(), traced.dtype), (
                f"a rule gave {result.rank}-d {result.dtype} for {traced}"
            )
            shape = [self.batch.define(size, own) for size, own in zip(traced.shape, result.shape, strict=True)]
            self.bind(traced, result.rearranged(range(result.rank), shape))
        elif isinstance(result, sympy.Expr):
            self.batch.define(traced, result)
        elif isinstance(result, list | tuple):
            for pair in zip(traced, result, strict=True):
                self.define(*pair)

    def _open_loop(self, step: Step) -> None:
        batch, loop, size = self.batch, _Open(step), self.batch.expr(step.args[0])
        can_stop = self.dataflow.markers_of(step, row_loop.stop)
        if self._is_one_step and (can_stop or scans.needs_scan(self, step)):
            raise Declined("a loop that carries state or stops early is part of a step of another", "flatten the two")
        if can_stop:
            control.open_loop(batch, step, size, as_ragged=True)
            with batch.unlogged():
                counts = scans.count_steps(self, step)
            control.close(batch, step.result)
            loop.limit, size = batch.count(size), batch.counted(batch.name(batch.level, counts))
        control.open_loop(batch, step, size)
        loop.scan = scans.scan_for(self, step)
        self._open.append(loop)

    def _close(self, step: Step) -> None:
        batch, level = self.batch, self.batch.level
        if not self._open or self._open[-1].step.result is not step.args[0]:
            control.close(batch, step.args[0])
            return
        loop = self._open.pop()
        if loop.scan:
            for cells, values in loop.scan.written:
                cells.write_back(values)
            self._finals |= loop.scan.final
            self._views |= loop.scan.ends
        if loop.limit is not None:
            self._require_same_exits(level, loop.limit)
        index, accesses = batch.meanings[expression(step.args[0])], control.close(batch, step.args[0])
        with batch.inside(level):
            separate_rows(batch, index, accesses, lambda *conflict: self._rows_may_meet(loop.step, *conflict))

    def _require_same_exits(self, level: Level, limit: sympy.Expr) -> None:
        """The steps were counted by other code, which may round otherwise."""
        assert level.parent is not None
        count, stops = level.lift(level.lengths, level.parent), self.batch.exits[level] > 0
        agree = torch.where(level.positions + 1 < count, ~stops, stops | (count == self.batch.on(limit, level)))
        self.batch.require(agree, "AssumptionFailed", "rounding decides where a loop stops")

    def _require_apart(self, target: View, operand: View, may_coincide: bool) -> None:
        """Two cells of a scan are known to be apart."""
        one, other = target.storage, operand.storage
        if one is other or self._origin_of(one) is not self._origin_of(other):
            require_apart(self.batch, target, operand, may_coincide)

    def _origin_of(self, storage: Storage) -> Storage:
        """The tensor itself, if `storage` is a step's copy of one of its cells."""
        return next(
            (each.scan.origins[storage] for each in self._open if each.scan and storage in each.scan.origins), storage
        )

    def _rows_may_meet(self, loop: Step, storage: Storage, is_certain: bool) -> None:
        """If they might, a scan is tried where what is written depends on what is read."""
        body = self.dataflow.body_of(loop)
        writes = [step for step in body if self._written.get(step) is storage]
        if writes and (is_certain or (self.lessons.may_guess and scans.feeds_back(self.dataflow, loop, writes))):
            self.lessons.carry(self.dataflow, memory(writes[0].result), loop, not is_certain)
        if is_certain:
            raise Declined(CONFLICT, CONFLICT_HINT)

    def first_value(self, start: Step) -> View:
        """What the variable of the `carried` marker `start` is before the loop, with the type that it has in it."""
        batch, (_, initial, _, *wider) = self.batch, start.args
        with batch.inside(batch.level.parent or batch.root):
            view = batch.as_view(self.marked(initial))
            if wider[1:]:
                return batch.copy(batch.expand(view, tuple(map(batch.expr, wider[0]))), wider[1])
            return batch.copy(view, torch.float64 if wider else None)

    def _carry_in(self, step: Step) -> Any:
        batch = self.batch
        if found := next((each.scan.found[step] for each in self._open if each.scan and step in each.scan.found), None):
            return self._state(step, batch.borrow(found, batch.as_view(self.view(step.args[1]))))
        return self._folds.carry_in(step)

    def _carry_out(self, step: Step) -> Any:
        batch, level = self.batch, control.level_of(self.batch, step.args[0])
        if final := self._finals.get(id(step.args[1])):
            with batch.inside(level):  # Python's arithmetic is checked as it is computed.
                end = batch.as_view(self.view(step.args[2]))
            return self._state(step, batch.borrow(final, end))
        return self._folds.carry_out(step)

    def _state(self, step: Step, view: View) -> Any:
        """`view` as the result of a marker. An integer that a scan has computed may be any."""
        if isinstance(result := control.result_like(self.batch, step, view), sympy.Expr):
            self.batch.unbounded.add(result)
        return result
