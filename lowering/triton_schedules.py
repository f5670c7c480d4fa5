"""The other ways to run a Triton row kernel, among which the launcher chooses by timing them.

Two change the block: more rows of fewer items, or fewer rows of more. The last splits long rows. Programs cannot
wait for each other, so that takes several launches:

    queue    runs the short rows, and lists the long ones in the workspace
    phase k  PARTS programs to a long row each store their part of every reduction that needs k - 1 earlier ones
    last     the same programs merge those parts, and run the statements
"""

import math
from collections.abc import Sequence

from jagfuse.kernels.row_kernel import PARTS, QUEUED_ROWS, Schedule
from jagfuse.lowering.program import Expr, Program, Store
from jagfuse.lowering.triton import BLOCK_ELEMENTS, BlockScope, TritonRenderer, combined, type_name

OTHER_BLOCK_ITEMS = (2, 64)
MAX_PHASES = 4


def other_schedules(program: Program, reports: bool) -> list[Schedule]:
    renderers = [TritonRenderer(program, reports, items) for items in OTHER_BLOCK_ITEMS]
    schedules = [Schedule(renderer.render(), renderer.rows_per_program) for renderer in renderers]
    queue, first = _Queue(program, reports), _Phase(program, reports, 1)
    if first.can_split():
        phases = [_Phase(program, reports, phase).render() for phase in range(1, first.last + 1)]
        schedules.append(Schedule(queue.render(), queue.rows_per_program, phases, first.workspace))
    return schedules


class _Queue(TritonRenderer):
    """The workspace starts with the number of long rows, and then lists them. Those that find no room run here."""

    more_parameters = ("workspace",)

    def _note_long_rows(self, items: Sequence[Expr], scope: BlockScope) -> str:
        program, zeros = self.program, f"tl.zeros({self._shape([self.program.row])}, tl.int64)"
        live, is_long = scope.masks[program.row], super()._note_long_rows(items, scope)
        slot = self._assign("slot", f'tl.atomic_add(workspace + {zeros}, 1, mask={is_long}, sem="relaxed")')
        queued = self._assign("queued", f"{is_long} & ({slot} < {QUEUED_ROWS})")
        self.line(f"tl.store(workspace + 1 + {slot}, {scope.names[program.row]}, mask={queued})")
        scope.masks[program.row] = self._assign("mask", f"{live} & ({queued} == 0)")
        return is_long


class _Phase(TritonRenderer):
    more_parameters = ("workspace",)

    def __init__(self, program: Program, reports: bool, phase: int) -> None:
        super().__init__(program, reports, BLOCK_ELEMENTS)
        self._blocks[program.row] = 1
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
                self.workspace += QUEUED_ROWS * PARTS * self._width(expr)
        self.last = 1 + max(self._phases.values(), default=0)
        self._has_fixed_lengths = not any(needs[axis] for axis in self._split)

    def can_split(self) -> bool:
        lanes = {axis for expr in self._phases for axis in expr.axes if axis.op == "lane"}
        in_blocks = lanes <= set(self._resident) and all(axis in self._dims for axis in self._split)
        return bool(self._split) and in_blocks and self._has_fixed_lengths and self.last <= MAX_PHASES

    def _width(self, reduction: Expr) -> int:
        return math.prod(self._shape(reduction.axes))

    def _program(self) -> None:
        self.line("slot, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)")
        with self.block("if slot < tl.load(workspace):"):
            scope = self._open_rows("tl.load(workspace + 1 + slot)")
            if self._phase == self.last:
                return self._statements(scope)
            for expr in (each for each, phase in self._phases.items() if phase == self._phase):
                self.line(f"tl.store({self._part(expr, 'part', scope)}, {self.value(expr, scope)})")

    def _steps(self, axis: Expr) -> tuple[str, int]:
        start, step = super()._steps(axis)
        return (f"part * {step}", PARTS * step) if axis in self._split else (start, step)

    def _part(self, reduction: Expr, part: str, scope: BlockScope) -> str:
        offset = f"slot * {PARTS} + {part}"
        for lane in sorted((axis for axis in reduction.axes if axis.op == "lane"), key=self._dims.__getitem__):
            offset = f"({offset}) * {self._blocks[lane]} + {scope.names[lane]}"
        start = f"(workspace + {self._places[reduction]}).to(tl.pointer_type({type_name(reduction.dtype)}))"
        return f"{start} + ({offset} + tl.zeros({self._shape(reduction.axes)}, tl.int64))"

    def _reduce(self, expr: Expr, scope: BlockScope) -> str:
        if self._phases.get(expr, self._phase) == self._phase:
            return super()._reduce(expr, scope)
        block = min(PARTS, self._blocks[expr.args[1]])
        parts = self._assign("parts", self._places_along(expr.args[1], block))
        total, first = self._assign("total", f"tl.load({self._part(expr, parts, scope)})"), self.fresh("first")
        with self.block(f"for {first} in range({block}, {PARTS}, {block}):"):
            value = self._assign("v", f"tl.load({self._part(expr, f'{first} + {parts}', scope)})")
            self.line(f"{total} = {combined(expr.attr, total, value)}")
        return self._fold(expr, total)

    def _store(self, store: Store, value: str, scope: BlockScope) -> None:
        if any(axis in self._split for axis in store.axes):
            return super()._store(store, value, scope)
        with self.block("if part == 0:"):
            super()._store(store, value, scope)
