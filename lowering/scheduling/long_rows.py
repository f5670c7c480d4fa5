"""Schedules a row kernel for a GPU so that many programs share each long row.

Programs cannot wait for each other, so that takes several launches:

    queue    runs the short rows, and lists the long ones in the workspace
    phase k  PARTS programs to a long row each store their part of every reduction that needs k - 1 earlier ones
    last     the same programs merge those parts, and run the statements
"""

import math
from collections.abc import Sequence

from jagfuse.kernels.row_kernel import PARTS, PHASE_WARPS, QUEUED_ROWS
from jagfuse.lowering import loops
from jagfuse.lowering.loops import If, Nest, Parallel, Value, Var, op
from jagfuse.lowering.program import Expr, Program, Store
from jagfuse.lowering.scheduling import blocks
from jagfuse.lowering.scheduling.blocks import PART, Blocking, BlockScheduler, BlockScope

MAX_PHASES = 4

_WORKSPACE, _SLOT = Var("workspace", is_array=True), Var("slot")
_QUEUE = op("add", _WORKSPACE, 1)
"""The workspace starts with the number of long rows, and then lists them."""


def split(program: Program, reports: bool) -> tuple[Nest, list[Nest], int] | None:
    """The queue, the phases and the size of the workspace, if the rows of `program` can be split."""
    if not (first := _Phase(program, reports, 1)).can_split():
        return None
    phases = [_Phase(program, reports, phase).nest() for phase in range(1, first.last + 1)]
    return _Queue(program, reports, blocks.USUAL).nest(), phases, first.workspace


class _Queue(BlockScheduler):
    """The long rows that find no room in the queue run here."""

    more_arrays, shares_rows = (_WORKSPACE,), False

    def note_long_rows(self, items: Sequence[Expr], scope: BlockScope) -> Value:
        row = self.program.row
        live, is_long = scope.masks[row], super().note_long_rows(items, scope)
        slot = self.let("slot", op("fetch_add", _WORKSPACE, self.zeros([row]), 1, is_long))
        queued = self.let("queued", op("and", is_long, op("lt", slot, QUEUED_ROWS)))
        self.add(loops.Store(_QUEUE, slot, scope.values[row], mask=queued))
        scope.masks[row] = self.let("mask", op("and", live, op("eq", queued, 0)))
        return is_long


class _Phase(BlockScheduler):
    more_arrays, shares_rows = (_WORKSPACE,), False

    def __init__(self, program: Program, reports: bool, phase: int) -> None:
        super().__init__(program, reports, Blocking(blocks.MOST_LANES, blocks.MOST_LANES, PHASE_WARPS))
        self.blocks[program.row] = 1
        self._phase, self._split = phase, program.splittable_axes()
        self._phases: dict[Expr, int] = {}
        self._places: dict[Expr, int] = {}
        """For each reduction over a split axis: its phase, and where its parts lie in the workspace."""
        self.workspace, needs = 2 * QUEUED_ROWS, dict[Expr, int]()
        for expr in program.exprs:
            needs[expr] = max((needs[arg] for arg in expr.args), default=0)
            if expr.op == "reduce" and expr.args[1] in self._split:
                self._phases[expr] = needs[expr] = needs[expr] + 1
                self._places[expr] = self.workspace
                self.workspace += QUEUED_ROWS * PARTS * math.prod(self.shape(expr.axes))
        self.last = 1 + max(self._phases.values(), default=0)
        self._has_fixed_lengths = not any(needs[axis] for axis in self._split)

    def can_split(self) -> bool:
        lanes = {axis for expr in self._phases for axis in expr.axes if axis.op == "lane"}
        in_blocks = lanes <= set(self.resident) and all(axis in self.dims for axis in self._split)
        return bool(self._split) and in_blocks and self._has_fixed_lengths and self.last <= MAX_PHASES

    def programs(self) -> None:
        is_queued = op("lt", _SLOT, op("load", _WORKSPACE, 0))
        with self.inside(Parallel(_SLOT, QUEUED_ROWS)), self.inside(Parallel(PART, PARTS)), self.inside(If(is_queued)):
            scope = self.open_rows(op("load", _QUEUE, _SLOT))
            if self._phase == self.last:
                return self.statements(scope)
            for expr in (each for each, phase in self._phases.items() if phase == self._phase):
                self.add(loops.Store(*self._part(expr, PART, scope), self.value(expr, scope)))

    def bounds(self, axis: Expr, stop: Value, exprs: Sequence[Expr], scope: BlockScope) -> tuple[Value, Value, int]:
        start, stop, step = super().bounds(axis, stop, exprs, scope)
        return (op("mul", PART, step), stop, PARTS * step) if axis in self._split else (start, stop, step)

    def _part(self, reduction: Expr, part: Value, scope: BlockScope) -> tuple[Value, Value]:
        """The array and the offset of one program's share of `reduction`."""
        offset = op("add", op("mul", _SLOT, PARTS), part)
        for lane in sorted((axis for axis in reduction.axes if axis.op == "lane"), key=self.dims.__getitem__):
            offset = op("add", op("mul", offset, self.blocks[lane]), scope.values[lane])
        array = op("reinterpret", op("add", _WORKSPACE, self._places[reduction]), dtype=reduction.dtype)
        return array, self.spread(offset, reduction.axes)

    def reduce(self, expr: Expr, scope: BlockScope) -> Value:
        if self._phases.get(expr, self._phase) == self._phase:
            return super().reduce(expr, scope)
        block = min(PARTS, self.blocks[expr.args[1]])
        parts = self.let("parts", self.places_along(expr.args[1], block))
        total = self.declare("total", op("load", *self._part(expr, parts, scope), dtype=expr.dtype))
        with self.inside(loops.Loop(self.fresh("first"), block, PARTS, block)) as loop:
            more = op("load", *self._part(expr, op("add", loop.index, parts), scope), dtype=expr.dtype)
            self.add(loops.Update(total, self.let("v", more), expr.attr))
        return self.fold(expr, total)

    def store(self, store: Store, value: Value, scope: BlockScope) -> None:
        if any(axis in self._split for axis in store.axes):
            return super().store(store, value, scope)
        self.offset(store.buffer, store.index, scope)  # Later statements cannot see what is computed in the branch.
        with self.inside(If(op("eq", PART, 0))):
            super().store(store, value, scope)
