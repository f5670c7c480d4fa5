"""Emits the scan of one loop, and hands its states to the body."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from jagfuse.ir import row_loop
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.jagged import ops
from jagfuse.ir.replay import tensors_in
from jagfuse.ir.symbols import expression, is_one, memory
from jagfuse.passes.batching import control
from jagfuse.passes.batching.carries import keys_in, made_by, memories_of
from jagfuse.passes.batching.levels import Level
from jagfuse.passes.batching.scans.cells import Cells, uses_of
from jagfuse.passes.batching.scans.lessons import CONFLICT, CONFLICT_HINT
from jagfuse.passes.batching.scans.outline import Outline
from jagfuse.passes.batching.scans.slices import (
    Slice,
    carried_memories,
    is_a_view,
    serial_starts,
    slice_for_state,
    slice_for_stops,
)
from jagfuse.passes.batching.tape import Step
from jagfuse.passes.batching.views import Frame, Storage, View

if TYPE_CHECKING:
    from jagfuse.passes.batching.batcher import Batcher

# One sequence has one thread or program, which computes about this many elements while eager makes a call.
ELEMENTS_PER_CALL = 4096
# Every step's state is kept, and with a larger one eager's calls cost little beside its work.
MAX_STATE = 2**16
# An inner loop that can stop early has room for the state of all its steps, though it may mean to take few.
MAX_ROOM = 2**18


@dataclass
class Scan:
    found: dict[Step, View] = field(default_factory=dict)
    """By its `carried` marker, each variable as a step finds it."""
    final: dict[int, View] = field(default_factory=dict)
    """By the `id` of that marker's result, each variable after the loop."""
    ends: dict[int, View] = field(default_factory=dict)
    """By `id`, the tensors that a step leaves in the variables. The body need not compute them again."""
    known: dict[int, View] = field(default_factory=dict)
    """Those, and what the body uses of the tensors whose places are carried."""
    written: list[tuple[Cells, View]] = field(default_factory=list)
    origins: dict[Storage, Storage] = field(default_factory=dict)
    """For each step's copy of a cell, the tensor that it is a part of."""


def needs_scan(batcher: "Batcher", loop: Step) -> bool:
    return bool(serial_starts(batcher.dataflow, loop) or carried_memories(batcher.dataflow, batcher.lessons, loop))


def scan_for(batcher: "Batcher", loop: Step) -> Scan | None:
    """For the `loop` that has just been opened, if it needs one."""
    if (own := slice_for_state(batcher.dataflow, batcher.lessons, loop)) is None:
        return None
    batch, scan = batcher.batch, Scan()
    level, computed = batch.level, set().union(*map(made_by, own.inside))
    histories, sources, all_cells = (scanner := _Scanner(batcher, own)).run()

    def at(history: Tensor, places: Tensor) -> View:
        return batch.wrap(ops.take(history, [places]), Frame(level, (), {}))

    for start, history, (source,) in zip(own.starts, histories, sources, strict=False):
        scan.found[start] = at(history, source)
        scan.final[id(start.result)] = control.at_the_end(batch, history, level, scanner.restarts[start])
        if id(end := batcher.dataflow.end_of(start)) in computed and memory(end) not in batch.written:
            scan.known[id(end)] = scan.ends[id(end)] = at(history, level.numbers)
    for cells, history, places in zip(all_cells, histories[len(own.starts) :], sources[len(own.starts) :], strict=True):
        copies = [at(history, each) for each in places]
        scan.known |= cells.redirected(copies, lambda whole, terms, shape: View(whole.storage, tuple(terms), shape))
        scan.origins |= {each.storage: cells.storage for each in copies}
        scan.written.append((cells, at(history, level.numbers)))
    return scan


def count_steps(batcher: "Batcher", loop: Step) -> Tensor:
    """How many steps each row takes of the `loop` that has just been opened, with all the steps that it might."""
    level = batcher.batch.level
    assert level.parent is not None
    own = slice_for_stops(batcher.dataflow, batcher.lessons, loop)
    if (scanner := _Scanner(batcher, own)).outermost is not level:
        raise Declined("where the loop stops depends on what it has done for earlier rows")
    (counts,), *_ = scanner.run(stops=True)
    return counts


class _Scanner:
    def __init__(self, batcher: "Batcher", own: Slice) -> None:
        self._batcher, self._batch, self._own, self._level = batcher, batcher.batch, own, batcher.batch.level
        self._ends = [*map(batcher.dataflow.end_of, own.starts)]
        self.restarts = {start: self._restart_of(start) for start in own.starts}
        """For each variable, the outermost loop that carries it."""
        spans = (control.level_of(self._batch, self._span(key).result) for key in own.memories)
        self.outermost = min([self._level, *self.restarts.values(), *spans], key=lambda level: level.depth)
        for start, end in zip(own.starts, self._ends, strict=True):
            if _kind_of(start.result) != _kind_of(end):
                batcher.lessons.widen(start, end)

    def run(self, stops: bool = False) -> tuple[list[Tensor], list[list[Tensor]], list[Cells]]:
        """The history of each variable and then of each tensor, where the steps read it, and the tensors' cells."""
        batch, level, own = self._batch, self._level, self._own
        assert level.parent is not None and self.outermost.parent is not None
        with self._batcher.looking_ahead():
            self._batcher.run(own.ahead)
            with batch.unchecked():
                self._batcher.run(own.views)
            all_cells = [*map(self._cells_of, own.memories)]
            firsts = [*([self._first_value(each)] for each in own.starts), *(each.first_values() for each in all_cells)]
            histories = [torch.cat(each) if each[1:] else each[0] for each in firsts]
            sources = [*([self._previous(each)] for each in own.starts), *(each.sources() for each in all_cells)]
            outline = self._outlined(histories, sources, all_cells, stops)
        self._weigh(outline, histories, stops)
        return outline.run(self.outermost.parent, histories, stops), sources, all_cells

    def _restart_of(self, start: Step) -> Level:
        outer = self._batcher.dataflow.handed_on_by(start)
        is_handed_on = outer and (carry := self._batcher.dataflow.analyse(outer)) and carry.is_handed_on
        return control.level_of(self._batch, (outer if outer and is_handed_on else start).args[0])

    def _previous(self, start: Step) -> Tensor:
        """Where each step finds the variable of `start` in its history."""
        level, rows = self._level, self._level.parent
        assert rows is not None
        earlier = level.positions
        if self.restarts[start] is not level:
            earlier = earlier + level.lift(rows.prefix(level.lengths), rows)
        return torch.where(earlier > 0, level.numbers - 1, level.lift(rows.numbers, rows) + level.size)

    def _span(self, key: Any) -> Step:
        return self._batcher.lessons.spans[key, self._own.loop]

    def _first_value(self, start: Step) -> Tensor:
        view = self._batcher.first_value(start)
        if any(map(self._batch.varies, view.shape)):
            reason = f"`{start.args[2]}` is carried from step to step, and its size differs from row to row"
            raise Declined(reason, "pad it to one size")
        assert self._level.parent is not None
        return self._batch.read(view, Frame(self._level.parent, view.shape, {}))

    def _cells_of(self, key: Any) -> Cells:
        dataflow, own = self._batcher.dataflow, self._own
        body, outer = dataflow.body_of(own.loop), self._span(key)
        if any(key in memories_of(step) and not is_a_view(step) for step in {*dataflow.body_of(outer)} - {*body}):
            raise Declined(CONFLICT, CONFLICT_HINT)
        used, written, late = uses_of(key, [*body, *dataflow.results_of(own.loop)], own.views)
        views = {name: self._batcher.view(tensor) for name, tensor in used.items()}
        outermost = control.level_of(self._batch, outer.result)
        cells = Cells(self._batch, views, written, late, outermost)
        if key in self._batcher.lessons.guesses and cells.is_whole_tensor:
            raise Declined(CONFLICT, CONFLICT_HINT)
        assert outermost.parent is not None
        self._batch.scanned |= {(cells.storage, level) for level in self._level.below(outermost.parent)}
        return cells

    def _outlined(
        self, histories: Sequence[Tensor], sources: Sequence[Sequence[Tensor]], all_cells: Sequence[Cells], stops: bool
    ) -> Outline:
        outline, own = Outline(self._batch), self._own
        inner, batch = self._batcher.for_one_step(outline.batch), outline.batch
        states = [[outline.state(k, histories[k], each) for each in places] for k, places in enumerate(sources)]
        given: dict[int, View] = {}
        for cells, copies in zip(all_cells, states[len(own.starts) :], strict=True):
            given |= cells.redirected(copies, outline.part_of)
        self._import(outline, inner, given)
        batch.scopes[expression(own.loop.result)] = outline.level
        with outline.inside():
            for start, (state,) in zip(own.starts, states, strict=False):
                inner.define(start.result, control.result_like(batch, start, batch.borrow(state, state)))
            inner.run(own.inside)
            results = [batch.as_view(inner.marked(end)) for end in self._ends]
            results += [copies[0] for copies in states[len(own.starts) :]]
            results = [batch.copy(each, history.dtype) for each, history in zip(results, histories, strict=True)]
            results += [batch.wrap(batch.exits[outline.level] > 0, Frame(outline.level, (), {}))] if stops else []
        outline.finish(results)
        return outline

    def _import(self, outline: Outline, inner: "Batcher", given: dict[int, View]) -> None:
        """Gives the step's batch each tensor and number that it needs and does not make."""
        own, batch = self._own, self._batch
        made = set().union(*map(made_by, [*own.starts, *own.inside]))
        operands = [self._ends, *((step.args, step.kwargs) for step in own.inside)]
        for key in dict.fromkeys(keys_in([operands, [step.result for step in own.inside]])):
            if (
                isinstance(key, sympy.Basic)
                and key not in made
                and batch.is_known(meaning := key.xreplace(batch.meanings))
            ):
                outline.batch.meanings[key] = outline.number(meaning)
        for tensor in {id(each): each for each in tensors_in(operands) if id(each) not in made}.values():
            inner.bind(tensor, given.get(id(tensor)) or outline.view(self._batcher.marked(tensor)))

    def _weigh(self, outline: Outline, histories: Sequence[Tensor], stops: bool) -> None:
        assert self.outermost.parent is not None
        state = sum(math.prod(each.shape[1:]) for each in histories)
        if stops and self._level.depth > 1 and guard_or_false(self._own.loop.args[0] * state > MAX_ROOM):
            raise Declined("the loop can stop early, and has too high a limit for its state", "give it a lower one")
        is_slow = guard_or_false(state > MAX_STATE)
        if is_one(self.outermost.parent.size):
            calls = len(self._batcher.dataflow.body_of(self._own.loop))
            is_slow = is_slow or guard_or_false(self._batch.number(outline.work()) > ELEMENTS_PER_CALL * calls)
        if is_slow:
            raise Declined("each step needs the last, and has work enough to run as fast in eager")


def _kind_of(value: Any) -> Any:
    return (value.dtype, [*map(expression, value.shape)]) if isinstance(value, Tensor) else row_loop.kind_of(value)
