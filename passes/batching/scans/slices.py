"""Which variables of a loop need a scan, and which of its steps go into that."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import torch

from jagfuse.ir import row_loop
from jagfuse.ir.replay import tensors_in
from jagfuse.ir.symbols import memory
from jagfuse.passes.batching.carries import Dataflow, keys_in, made_by, memories_of
from jagfuse.passes.batching.scans.lessons import Lessons, Memory
from jagfuse.passes.batching.tape import Step

aten = torch.ops.aten

_MAY_COPY = (aten.detach.default, aten.view.default, aten._unsafe_view.default)
"""Views whose rules may read what they show."""


@dataclass(frozen=True)
class Slice:
    loop: Step
    starts: list[Step]
    """The `carried` markers of its variables."""
    memories: list[Memory]
    """The tensors whose places it carries."""
    ahead: list[Step]
    """What needs no state, and runs for all steps at once."""
    views: list[Step]
    """What picks places of those tensors, and is known ahead too, even if it stands in a branch."""
    inside: list[Step]


def serial_starts(dataflow: Dataflow, loop: Step) -> list[Step]:
    """The variables that are no folds, those that depend on each other, and those that are read and need these."""
    body, starts = dataflow.body_of(loop), dataflow.markers_of(loop, row_loop.carried)
    carries = {start: dataflow.analyse(start) for start in starts}
    read = [start for start, carry in carries.items() if carry is None or carry.is_read]
    needs = {
        start: set(dataflow.needed(body, dataflow.end_of(start), given=starts)) & {*read} - {start} for start in read
    }
    for middle in read:
        needs = {start: own | needs[middle] if middle in own else own for start, own in needs.items()}
    serial = {start for start in read if carries[start] is None or start in needs[start]}
    return [start for start in read if start in serial or needs[start] & serial]


def carried_memories(dataflow: Dataflow, lessons: Lessons, loop: Step) -> list[Memory]:
    return [key for key, inner in lessons.spans if inner is loop and _writes(dataflow.body_of(loop), [key])]


def feeds_back(dataflow: Dataflow, loop: Step, writes: Sequence[Step]) -> bool:
    """Whether what `writes` put into a tensor, or whether they run, depends on what it holds."""
    operands = [step.args[1:] for step in writes]
    needed = dataflow.needed(
        dataflow.body_of(loop), operands, [each for step in writes for each in dataflow.enclosing[step]]
    )
    return memory(writes[0].result) in map(memory, tensors_in([operands, [step.args for step in needed]]))


def slice_for_state(dataflow: Dataflow, lessons: Lessons, loop: Step) -> Slice | None:
    starts, body = serial_starts(dataflow, loop), dataflow.body_of(loop)
    memories = carried_memories(dataflow, lessons, loop)
    if not (starts or memories):
        return None
    ends, writes = [*map(dataflow.end_of, starts)], _writes(body, memories)
    needed = dataflow.needed(body, ends, writes, starts)
    _carry_what_is_read_back(dataflow, lessons, loop, needed, ends, memories)
    views = _views(dataflow, loop, starts, memories)
    inside = _dependent(dataflow, loop, [step for step in needed if step not in views], starts, memories)
    ahead = [step for step in needed if step not in inside]
    return _with_operands_of_views(dataflow, Slice(loop, starts, memories, ahead, views, inside))


def slice_for_stops(dataflow: Dataflow, lessons: Lessons, loop: Step) -> Slice:
    """Nothing runs ahead, since that might raise at a step that is never taken."""
    body, stops = dataflow.body_of(loop), dataflow.markers_of(loop, row_loop.stop)
    carried, memories = carried_memories(dataflow, lessons, loop), list[Memory]()
    while True:
        needed = dataflow.needed(body, (), [*stops, *_writes(body, memories)])
        if (read := [key for key in carried if any(key in memories_of(step) for step in needed)]) == memories:
            break
        memories = read
    starts = [step for step in dataflow.markers_of(loop, row_loop.carried) if step in needed]
    _carry_what_is_read_back(dataflow, lessons, loop, needed, [*map(dataflow.end_of, starts)], memories)
    views, first = _views(dataflow, loop, starts, memories), dataflow.needed(body, [each.args[1] for each in starts])
    inside = [step for step in needed if step not in {*starts, *views, *first}]
    return _with_operands_of_views(dataflow, Slice(loop, starts, memories, [], views, inside))


def _with_operands_of_views(dataflow: Dataflow, own: Slice) -> Slice:
    """Adds to what runs ahead the first values of the variables, and the indices of the views."""
    body, operands = (
        dataflow.body_of(own.loop),
        [*(each.args[1] for each in own.starts), *(each.args[1:] for each in own.views)],
    )
    wanted = {*own.ahead, *dataflow.needed(body, operands, given=own.starts)} - {*own.views, *own.starts}
    return Slice(own.loop, own.starts, own.memories, [step for step in body if step in wanted], own.views, own.inside)


def _writes(body: Sequence[Step], memories: Collection[Memory]) -> list[Step]:
    return [step for step in body if step.writes and memory(step.result) in memories]


def is_a_view(step: Step) -> bool:
    source = tensors_in(step.args[:1])
    return not step.writes and bool(source) and [*map(memory, tensors_in(step.result))] == [memory(source[0])]


def _carry_what_is_read_back(
    dataflow: Dataflow,
    lessons: Lessons,
    loop: Step,
    needed: Sequence[Step],
    ends: Sequence[object],
    known: Sequence[Memory],
) -> None:
    """A scan does not see writes that it does not make, so a tensor that a step writes and then reads is state too."""
    written, own = set[Memory](), {*known, *(memory(step.result) for step in needed if step.writes)}
    for step in dataflow.body_of(loop):
        if step in needed and not is_a_view(step) and (stale := (written - own) & memories_of(step)):
            lessons.carry(dataflow, stale.pop(), loop)
        written |= {memory(step.result)} if step.writes else set()
    if stale := (written - own) & set(map(memory, tensors_in(ends))):
        lessons.carry(dataflow, stale.pop(), loop)


def _views(dataflow: Dataflow, loop: Step, starts: Sequence[Step], memories: Collection[Memory]) -> list[Step]:
    """The views of `memories` whose indices need no state, and are not made in a branch or an inner loop."""
    unknown: set[Hashable] = set().union(*map(made_by, starts))
    depth, found = len(dataflow.enclosing[loop]) + 1, []
    for step in dataflow.body_of(loop):
        touches, needs = (
            not memories_of(step).isdisjoint(memories),
            not unknown.isdisjoint(keys_in((step.args, step.kwargs))),
        )
        if touches and is_a_view(step) and step.op not in _MAY_COPY and not needs:
            found.append(step)
        elif touches or needs or len(dataflow.enclosing[step]) > depth or step in dataflow.closers:
            unknown |= made_by(step)
    return found


def _dependent(
    dataflow: Dataflow, loop: Step, steps: Sequence[Step], starts: Sequence[Step], memories: Collection[Memory]
) -> list[Step]:
    """The steps that need the state. A branch goes with all that it holds, and a write with all that it affects."""
    keys: set[Hashable] = set().union(*map(made_by, starts))
    written, touched = {memory(step.result) for step in steps if step.writes}, set(memories)
    depth, found = len(dataflow.enclosing[loop]) + 1, set[Step]()

    def depends(step: Step) -> bool:
        is_enclosed = any(each in found for each in dataflow.enclosing[step])
        encloses = step in dataflow.closers and any(step in dataflow.enclosing[each][depth:] for each in found)
        reads = keys.intersection(keys_in((step.args, step.kwargs))) or touched & memories_of(step)
        is_merged = step in dataflow.closers and any(id(step.result) in map(id, each.args) for each in found)
        return bool(is_enclosed or encloses or reads or is_merged)

    pending = [step for step in steps if step not in starts]
    while step := next(filter(depends, pending), None):
        pending.remove(step)
        found.add(step)
        keys |= made_by(step)
        touched |= written & memories_of(step)
    return [step for step in steps if step in found]
