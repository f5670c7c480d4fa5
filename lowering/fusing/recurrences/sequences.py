"""The two ways in which a kernel's rows take the sequences of a recurrence."""

from dataclasses import dataclass

import torch
from torch import fx

from jagfuse.ir.editor import Editor
from jagfuse.ir.jagged import ops
from jagfuse.ir.recurrence import Recurrence
from jagfuse.ir.symbols import fake
from jagfuse.lowering.fusing import inline, pointwise
from jagfuse.lowering.program import Expr, add, cast, const, make, multiply
from jagfuse.lowering.scheduling.block_tiles import MIN_DOT_SIDE
from jagfuse.lowering.scheduling.thread_tiles import BLOCK

# With fewer groups, the thread that has the longest sequences would finish long after the others.
GROUPS_PER_THREAD = 4


@dataclass(frozen=True)
class Sequences:
    row: Expr
    time: Expr
    """The serial axis."""
    lead: Expr
    """The entry of a temporary that a sequence has."""
    number: Expr
    """Its place among the sequences."""
    start: Expr
    length: Expr

    def step(self, lengths: fx.Node, plan: Recurrence) -> Expr:
        """The place of the current step among all steps."""
        position = self.time
        if plan.learning:
            position = add(add(self.length, const(-1)), pointwise.neg(self.time))
        elif plan.stops:  # A run of places would be checked at once, with those of steps that are never taken.
            position = make("during", self.time, self.time)
        return make("flat", self.start, position, attr=(lengths, self.number))


def apart(lengths: fx.Node, edit: Editor, target: str) -> Sequences:
    """Each row is one sequence."""
    row = make("row", inline.size(fake(lengths).shape[0]))
    time = make("item", length := _load(lengths, row), row)
    start = make("prefix", length, row) if target == "cpp" else _load(edit.call(ops.starts.default, lengths), row)
    return Sequences(row, time, make("during", row, time), row, start, length)


def in_groups(lengths: fx.Node, edit: Editor, target: str) -> Sequences:
    """Each row is some sequences of about one length. A step of those that are still running is one matrix product."""
    count = fake(lengths).shape[0]
    ordered, order = edit.parts(edit.call(torch.ops.aten.sort.default, lengths, 0, True))
    share = count // (GROUPS_PER_THREAD * torch.get_num_threads())
    group = torch.sym_max(torch.sym_min(share, BLOCK), 2) if target == "cpp" else MIN_DOT_SIDE
    row = make("row", inline.size((count + group - 1) // group))
    time = make("item", _load(ordered, first := multiply(row, inline.size(group))), row)

    member, last = make("lane", inline.size(group), attr=0), add(inline.size(count), const(-1))
    is_long_enough = pointwise.lt(time, _load(ordered, pointwise.minimum(add(first, member), last)))
    is_running = pointwise.both(pointwise.le(add(first, member), last), is_long_enough)
    lead = add(first, make("item", make("reduce", cast(is_running, torch.int64), member, attr="add"), time))
    starts, number = edit.call(ops.starts.default, lengths), _load(order, lead)
    return Sequences(row, time, lead, number, _load(starts, number), _load(ordered, lead))


def _load(vector: fx.Node, place: Expr) -> Expr:
    return make("load", place, attr=inline.buffer_of(vector))
