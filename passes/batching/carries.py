"""Works out what a variable that is carried from row to row does.

It can be batched if an iteration only folds something into it (a sum, a maximum, a minimum or a cat), or replaces
it without reading it. A sum that the body also reads, such as a cursor, is a prefix sum.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from jagfuse.ir import row_loop
from jagfuse.ir.compat.symbolic import functions
from jagfuse.ir.compat.trees import tree_leaves
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.symbols import SYMBOLIC, expression, memory
from jagfuse.passes.batching.tape import Step

aten = torch.ops.aten

_FOLDS = {aten.add: "sum", aten.sub: "sum", aten.maximum: "amax", aten.minimum: "amin"}
_SCALAR_FOLDS = {sympy.Add: "sum", functions.Max: "amax", functions.Min: "amin", sympy.Max: "amax", sympy.Min: "amin"}
_COPIES = (aten._local_scalar_dense, aten.scalar_tensor, aten._to_copy, aten.clone, aten.alias)
_OPENERS = (row_loop.each, row_loop.when)


@dataclass(frozen=True)
class Carry:
    fold: str | None
    """The kind of reduction, or None if each iteration replaces the value."""
    is_read: bool
    """Whether the body uses the value for more than the fold."""
    end: Any
    prelude: list[Step]
    """If it is read: the steps that compute `end`, to be run ahead of the body."""
    dim: int = 0
    """If the fold is "cat": along which dimension."""


def _keys(values: Any) -> Iterator[Hashable]:
    """The tensors and symbols in `values`."""
    for value in tree_leaves(values):
        if isinstance(value, Tensor):
            yield id(value)
        for number in value.shape if isinstance(value, Tensor) else [value]:
            yield from expression(number).free_symbols if isinstance(number, SYMBOLIC) else ()


class Dataflow:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._makers: dict[Hashable, Step] = {}
        self._enclosing: dict[Step, tuple[Step, ...]] = {}
        self._closers: dict[Step, Step] = {}
        self._ends = {_one_key(step.args[1]): step for step in steps if step.op is row_loop.carry_out}
        open_scopes: list[Step] = []
        for step in steps:
            self._enclosing[step] = tuple(open_scopes)
            known = set(_keys((step.args, step.kwargs)))
            for key in set(_keys(step.result)) - known:
                self._makers.setdefault(key, step)
            if step.op in _OPENERS:
                open_scopes.append(step)
            elif step.op is row_loop.close:
                self._closers[open_scopes.pop()] = step

    def initial(self, out: Step) -> Any:
        """The value before the loop of the variable that the `carry_out` marker `out` ends."""
        return self._makers[_one_key(out.args[1])].args[1]

    def is_fold(self, out: Step) -> bool:
        """Whether what the `carry_out` marker `out` gives is made of every row, and not of the last alone."""
        affected, _ = self._affected(self._makers[_one_key(out.args[1])], out)
        return not affected.isdisjoint(_keys(out.args[2]))

    def _affected(self, start: Step, out: Step) -> tuple[set[Hashable], list[Step]]:
        """The values that depend on a carried variable, and the steps that read one of them."""
        affected, readers = set(_keys(start.result)) - set(_keys(start.args)), []
        for step in self._steps[self._steps.index(start) + 1 : self._steps.index(out)]:
            if not affected.isdisjoint(_keys((step.args, step.kwargs))):
                readers.append(step)
                affected |= {key for key in _keys(step.result) if self._makers.get(key) is step}
        return affected, readers

    def analyse(self, start: Step) -> Carry:
        """What the loop does with the variable of the `carried` marker `start`."""
        name, out = start.args[2], self._ends[_one_key(start.result)]
        affected, readers = self._affected(start, out)
        chain: set[Step] = set()
        kinds: set[str] = set()
        replaced = affected.isdisjoint(_keys(out.args[2]))
        if not replaced and not (self._is_fold(out.args[2], start, affected, chain, kinds) and len(kinds) <= 1):
            raise _carried(name)
        fold = None if replaced else kinds.pop() if kinds else "sum"
        is_read = not chain.issuperset(readers)
        grows = next((f"cat {dim % out.result.dim()}" for dim in out.args[3:] if dim is not None), None)
        if (is_read and fold not in (None, "sum")) or grows != (fold if fold and "cat" in fold else None):
            raise _carried(name)
        if grows is not None:
            return Carry("cat", False, out.args[2], [], out.args[3] % out.result.dim())
        return Carry(fold, is_read, out.args[2], self._prelude(start, out) if is_read else [])

    def _is_fold(self, value: Any, start: Step, affected: set[Hashable], chain: set[Step], kinds: set[str]) -> bool:
        def is_affected(operand: Any) -> bool:
            keys = operand.free_symbols if isinstance(operand, sympy.Basic) else _keys(operand)
            return not affected.isdisjoint(keys)

        def through(kind: str | None, operands: Sequence[Any], allowed: int) -> bool:
            kinds.update(filter(None, [kind]))
            places = [place for place, operand in enumerate(operands) if is_affected(operand)]
            return (
                len(places) == 1
                and places[0] < allowed
                and self._is_fold(operands[places[0]], start, affected, chain, kinds)
            )

        value = expression(value) if isinstance(value, SYMBOLIC) else value
        if isinstance(value, functions.ToFloat):
            return through(None, value.args, 1)
        if isinstance(value, sympy.Basic) and not value.is_Symbol:
            return type(value) in _SCALAR_FOLDS and through(_SCALAR_FOLDS[type(value)], value.args, len(value.args))
        step = self._makers.get(id(value) if isinstance(value, Tensor) else value)
        if step is None or step is start:
            return step is start
        chain.add(step)
        packet = getattr(step.op, "overloadpacket", None)
        if packet in _FOLDS:
            return through(_FOLDS[packet], step.args, 1 if packet is aten.sub or step.kwargs else 2)
        if packet is aten.cat:
            return through(f"cat {(step.args[1] if step.args[1:] else 0) % step.result.dim()}", step.args[0], 1)
        if packet in _COPIES:
            source = row_loop.as_fake_tensor(step.args[0])
            narrows = source.is_floating_point() and not row_loop.as_fake_tensor(step.result).is_floating_point()
            return not narrows and through(None, step.args, 1)
        if step.op is row_loop.either:
            first, chosen, second, other = step.args
            return not is_affected([first, second]) and through(None, [chosen], 1) and through(None, [other], 1)
        if step.op is row_loop.carried:
            return through(None, step.args[1::-1], 1)
        if step.op is row_loop.carry_out:
            return not is_affected(step.args[0]) and through(None, step.args[2:], 1)
        return False

    def _prelude(self, start: Step, out: Step) -> list[Step]:
        later = self._steps[self._steps.index(start) + 1 : self._steps.index(out)]
        inside, needed = set(later), set()
        pending = [self._makers.get(key) for key in _keys(out.args[2])]
        while pending:
            if (step := pending.pop()) in inside and step not in needed:
                assert step is not None
                needed.add(step)
                pending += [*map(self._makers.get, _keys((step.args, step.kwargs))), *self._enclosing[step]]
                pending.append(self._closers.get(step))
        changed = {memory(step.args[0]) for step in later if step.writes}
        tensors = [value for step in needed for value in tree_leaves(step.args) if isinstance(value, Tensor)]
        if not changed.isdisjoint(map(memory, [*tensors, *(end for end in out.args[2:] if isinstance(end, Tensor))])):
            raise _carried(start.args[2])
        return [step for step in later if step in needed]


def _one_key(value: Any) -> Hashable:
    return next(_keys(value), None)


def _carried(name: str) -> Declined:
    return Declined(
        f"`{name}` is carried from one row to the next, and is not a sum, a maximum, a minimum or a cursor",
        "compute it from the row alone, or collect the values and reduce them after the loop",
    )
