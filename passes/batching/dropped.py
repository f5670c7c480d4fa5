"""Values that a row computes and may then drop, as in `s = row.std(0)` before `if len(row) < 2: continue`.

A branch can drop a value, and so can an inner loop that does not run, a later row that overwrites it, or whoever
picks from the list that it is collected in. `ir/gates.py` keeps such rows out of backward.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from jagfuse.ir import body_ops, gates, row_loop
from jagfuse.ir.compat.trees import tree_leaves, tree_map_only
from jagfuse.ir.replay import tensors_in
from jagfuse.ir.symbols import memory
from jagfuse.passes.batching.batch import Batch
from jagfuse.passes.batching.levels import Level, deepest
from jagfuse.passes.batching.rules import indexing
from jagfuse.passes.batching.rules.products import shared_matrix
from jagfuse.passes.batching.tape import Step, sharded_rows
from jagfuse.passes.batching.views import View

aten = torch.ops.aten

# The markers through which a value leaves its row, or its branch.
_HAND_OVER = (
    row_loop.collect,
    row_loop.concatenate,
    row_loop.either,
    row_loop.carried,
    row_loop.carry_out,
    row_loop.last,
)
# Their gradient of zero is zero, whatever the operands are. Every other operator is gated.
_ONLY_MOVE_OR_ADD = {
    *(row_loop.piece, body_ops.narrowed, indexing.lookup, indexing.table_rows, aten.cat, aten.clone, aten._to_copy),
    *(
        row_loop.member,
        sharded_rows,
        body_ops.unflattened,
        aten._unsafe_view,
        aten.add,
        aten.sub,
        aten.neg,
        aten.where,
        aten.sum,
        aten.cumsum,
    ),
}

_READ_NOTHING = {
    *(aten.new_empty, aten.new_full, aten.new_ones, aten.new_zeros),
    *(aten.empty_like, aten.full_like, aten.ones_like, aten.zeros_like),
}
# They may leave elements of their first operand unread.
_READ_A_PART = _READ_NOTHING | {
    *(row_loop.piece, body_ops.narrowed, indexing.lookup, indexing.table_rows, aten.slice, aten.select),
    *(aten.diagonal, aten.unfold, aten.unbind, aten.split, aten.split_with_sizes),
}

Scope = tuple[Step, ...]
"""The loops and branches that are open, outermost first."""


def learning_memory(steps: Sequence[Step], learning: Collection[Tensor]) -> set[int | None]:
    """The memory of the tensors that may need a gradient. A carried one may, since a later row can give it one."""
    found = set(map(memory, learning))
    for step in steps if found else ():
        is_made_from_them = not found.isdisjoint(map(memory, _floats((step.args, step.kwargs))))
        if step.op is row_loop.carried or (is_made_from_them and not _stops_gradients(step)):
            found.update(map(memory, _floats(step.result)))
    return found


def find_droppable(steps: Sequence[Step], used: Collection[Tensor], is_fold: Callable[[Step], bool]) -> None:
    """Sets `is_droppable` where a row may run a step whose result reaches none of the tensors `used`."""
    around, inside = _scopes(steps)
    detached = _detached(steps)
    needed_in: defaultdict[int | None, set[Scope]] = defaultdict(set)
    needed_in |= {memory(tensor): {()} for tensor in used if id(tensor) not in detached}
    for step in reversed(steps):
        own, results = around[step], _floats(step.result)
        is_kept = any(scope == own[: len(scope)] for result in results for scope in needed_in[memory(result)])
        step.is_droppable = bool(results) and not is_kept
        keeps_last_row_only = step.op is row_loop.last or (step.op is row_loop.carry_out and not is_fold(step))
        if is_kept and not keeps_last_row_only and not _stops_gradients(step):
            for operand, closed in _operands(step, _floats):
                if id(operand) not in detached:
                    needed_in[memory(operand)].add(inside.get(id(closed), own))


def _stops_gradients(step: Step) -> bool:
    return step.op is aten.detach.default or _packet(step) in _READ_NOTHING


def _detached(steps: Sequence[Step]) -> set[int]:
    """The `id`s of detached tensors and of their views. They share memory with a value, and pass it no gradient."""
    found = set[int]()
    for step in steps:
        operands = _floats(step.args[:1])
        if step.op is aten.detach.default or (operands and id(operands[0]) in found):
            found |= {id(result) for result in _floats(step.result) if memory(result) in map(memory, operands)}
    return found


def find_unread(steps: Sequence[Step], used: Collection[Tensor]) -> None:
    """Clears `is_read_whole` where some elements of a step's result may reach neither `used` nor a write or a test."""
    around, inside = _scopes(steps)
    read_in: defaultdict[int, set[Scope]] = defaultdict(set, {id(tensor): {()} for tensor in used})
    live = set(map(memory, used))
    for step in reversed(steps):
        own, results = around[step], tensors_in(step.result)
        is_read = any(scope == own[: len(scope)] for result in results for scope in read_in[id(result)])
        step.is_read_whole = is_read or (step.writes and memory(step.result) in live) or step.op is row_loop.when
        live.update(map(memory, tensors_in((step.args, step.kwargs)) if step.is_read_whole else ()))
        if step.is_read_whole and step.op is not row_loop.last:
            for operand, closed in _operands(step, tensors_in):
                if _packet(step) not in _READ_A_PART or operand is not step.args[0]:
                    read_in[id(operand)].add(inside.get(id(closed), own))


def _packet(step: Step) -> Any:
    return getattr(step.op, "overloadpacket", step.op)


def _scopes(steps: Sequence[Step]) -> tuple[dict[Step, Scope], dict[int, Scope]]:
    """The scope around each step, and the scope within each loop or branch, by the `id` of its symbol."""
    around, inside, scope = {}, {}, Scope()
    for step in steps:
        around[step] = scope
        if step.op in (row_loop.each, row_loop.when):
            scope = inside[id(step.result)] = (*scope, step)
        elif step.op is row_loop.close:
            scope = scope[:-1]
    return around, inside


def _operands(step: Step, select: Callable[[Any], list[Tensor]]) -> Iterator[tuple[Tensor, Any]]:
    """The tensors that `select` finds among the operands, each with the closed scope that it is read in, if any."""
    if step.op is row_loop.either:
        pairs = [(step.args[1], step.args[0]), (step.args[3], step.args[2])]
    elif step.op in (row_loop.collect, row_loop.concatenate):
        pairs = [(step.args[0], step.args[1])]
    else:
        pairs = [((step.args, step.kwargs), step.args[0] if step.op is row_loop.carry_out else None)]
    return ((tensor, scope) for values, scope in pairs for tensor in select(values))


def _floats(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor) and each.is_floating_point()]


class Gates:
    """Gives each step its operands, gated if it is droppable, and marked if it hands them over."""

    def __init__(self, batch: Batch, view: Callable[[Tensor], View]) -> None:
        self._batch, self._view = batch, view
        self._tokens: dict[int, dict[Tensor, Level]] = {}
        """For each tensor of the tape, the tokens of the gates that it was computed from."""

    def arguments(self, step: Step) -> tuple[Any, Any]:
        if step.op in _HAND_OVER:
            return self.marked(step.args), {}
        if step.writes:
            return (self._view(step.args[0]), *self.marked(step.args[1:])), self.marked(step.kwargs)
        operands = [] if _stops_gradients(step) else _floats((step.args, step.kwargs))
        tokens = {token: level for each in operands for token, level in self._tokens.get(id(each), {}).items()}
        is_harmless = getattr(step.op, "is_view", False) or _packet(step) in _ONLY_MOVE_OR_ADD
        gated = self._gated(step, operands, tokens) if step.is_droppable and not is_harmless else {}
        self._tokens |= {id(result): tokens for result in _floats(step.result) if self._batch.learns(result)}
        return tree_map_only(Tensor, lambda each: gated.get(id(each)) or self._view(each), (step.args, step.kwargs))

    def marked(self, values: Any) -> Any:
        """The views of `values`, for a use that carries no tokens on."""
        return tree_map_only(Tensor, self._marked, values)

    def _gated(self, step: Step, operands: list[Tensor], tokens: dict[Tensor, Level]) -> dict[int, View]:
        """Each row gets a gate of its own on a shared operand, ahead of the sum that would mix their gradients."""
        batch, gated = self._batch, dict[int, View]()
        if not any(map(batch.learns, _floats(step.result))):
            return gated
        views = [self._view(each) for each in tree_leaves((step.args, step.kwargs)) if isinstance(each, Tensor)]
        numbers = [
            batch.expr(each) for each in tree_leaves(step.args) if isinstance(each, torch.SymInt | torch.SymFloat)
        ]
        scope = deepest([batch.frame_for(views, ()).scope, batch.scope(numbers)])
        if step.op in (aten.mm.default, aten.bmm.default) and (side := shared_matrix(batch, *views)) is not None:
            operands = [operands[1 - side]]
        for operand in filter(batch.learns, operands):
            if id(operand) not in gated:
                frame = batch.frame(self._view(operand).shape, scope)
                data, token = gates.gate(batch.read(self._view(operand), frame))
                gated[id(operand)], tokens[frame.bottom.reduce(token, scope, "sum")] = batch.wrap(data, frame), scope
        return gated

    def _marked(self, tensor: Tensor) -> View:
        batch, view = self._batch, self._view(tensor)
        if not (tokens := self._tokens.get(id(tensor))):
            return view
        frame = batch.frame(view.shape, scope := deepest([batch.scope_of([view]), *tokens.values()]))
        first, *others = (scope.lift(token, level) for token, level in tokens.items())
        token = frame.bottom.lift(sum(others, first), scope)
        return batch.borrow(batch.wrap(gates.mark(batch.read(view, frame), token), frame), view)
