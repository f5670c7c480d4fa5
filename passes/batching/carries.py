"""Works out what a variable that is carried from one step of a loop to the next does.

All steps can run at once if each only folds something into it (a sum, a maximum, a minimum or a cat), or replaces
it without reading it. A sum that the body also reads, such as a cursor, is a prefix sum. Any other needs a scan.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from jagfuse.ir import row_loop
from jagfuse.ir.compat.symbolic import functions
from jagfuse.ir.compat.trees import tree_leaves
from jagfuse.ir.replay import tensors_in
from jagfuse.ir.symbols import SYMBOLIC, expression, memory
from jagfuse.passes.batching.tape import Step

aten = torch.ops.aten

_FOLDS = {aten.add: "sum", aten.sub: "sum", aten.maximum: "amax", aten.minimum: "amin"}
_SCALAR_FOLDS = {sympy.Add: "sum", functions.Max: "amax", functions.Min: "amin", sympy.Max: "amax", sympy.Min: "amin"}
_COPIES = (aten._local_scalar_dense, aten.scalar_tensor, aten._to_copy, aten.clone, aten.alias)
_OPENERS = (row_loop.each, row_loop.when)
_RESULTS = (row_loop.collect, row_loop.concatenate, row_loop.carry_out, row_loop.last)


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
    is_handed_on: bool = False
    """Whether the scan of an inner loop runs on from row to row, and needs only the first value."""


def keys_in(values: Any) -> Iterator[Hashable]:
    """The tensors and symbols in `values`."""
    for value in tree_leaves(values):
        if isinstance(value, Tensor):
            yield id(value)
        for number in value.shape if isinstance(value, Tensor) else [value]:
            yield from expression(number).free_symbols if isinstance(number, SYMBOLIC) else ()


def made_by(step: Step) -> set[Hashable]:
    return set(keys_in(step.result)) - set(keys_in((step.args, step.kwargs)))


def memories_of(step: Step) -> set[int | None]:
    return set(map(memory, tensors_in((step.args, step.kwargs, step.result))))


class Dataflow:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps, self._running = steps, set(steps)
        self._makers: dict[Hashable, Step] = {}
        self._all_makers: defaultdict[Hashable, list[Step]] = defaultdict(list)
        """To read one place twice gives one symbol, which each branch makes for itself."""
        self.enclosing: dict[Step, tuple[Step, ...]] = {}
        self.closers: dict[Step, Step] = {}
        self._ends = {_one_key(step.args[1]): step for step in steps if step.op is row_loop.carry_out}
        open_scopes: list[Step] = []
        for step in steps:
            self.enclosing[step] = tuple(open_scopes)
            for key in made_by(step):
                self._makers.setdefault(key, step)
                self._all_makers[key].append(step)
            if step.op in _OPENERS:
                open_scopes.append(step)
            elif step.op is row_loop.close:
                self.closers[open_scopes.pop()] = step

    def initial(self, out: Step) -> Any:
        """The value before the loop of the variable that the `carry_out` marker `out` ends."""
        return self._makers[_one_key(out.args[1])].args[1]

    def end_of(self, start: Step) -> Any:
        """What a step leaves in the variable of the `carried` marker `start`."""
        return self._ends[_one_key(start.result)].args[2]

    def body_of(self, loop: Step) -> list[Step]:
        body = self._steps[self._steps.index(loop) + 1 : self._steps.index(self.closers[loop])]
        return [step for step in body if step in self._running]

    @contextlib.contextmanager
    def within(self, steps: Iterable[Step]) -> Iterator[None]:
        """While only `steps` run, the body of a loop among them has no others."""
        before, self._running = self._running, set(steps)
        try:
            yield
        finally:
            self._running = before

    def results_of(self, loop: Step) -> list[Step]:
        """The markers through which values leave `loop`."""
        later = self._steps[self._steps.index(self.closers[loop]) + 1 :]
        return [step for step in later if step.op in _RESULTS and any(each is loop.result for each in step.args)]

    def markers_of(self, loop: Step, marker: Any) -> list[Step]:
        return [step for step in self.body_of(loop) if step.op is marker and step.args[0] is loop.result]

    def is_fold(self, out: Step) -> bool:
        """Whether what the `carry_out` marker `out` gives is made of every row, whichever branches they take."""
        start = self._makers[_one_key(out.args[1])]
        affected = made_by(start)
        for step in self._affected(start, out)[1]:
            arms = step.args[1::2] if step.op is row_loop.either else [(step.args, step.kwargs)]
            affected |= made_by(step) if all(affected.intersection(keys_in(each)) for each in arms) else set()
        return not affected.isdisjoint(keys_in(out.args[2]))

    def needed(
        self, body: Sequence[Step], values: Any, roots: Iterable[Step] = (), given: Collection[Step] = ()
    ) -> list[Step]:
        """Those steps of `body` that `values` and the steps `roots` need, without looking behind those `given`.

        Writes to a tensor that the body has not made count only if they are among the roots.
        """
        inside, found = set(body), set[Step]()
        made = {memory(each) for step in body for each in tensors_in(step.result)}
        made -= {
            memory(each) for step in body for each in tensors_in(step.args) if self._makers.get(id(each)) not in inside
        }
        writes = [step for step in body if step.writes and memory(step.result) in made]

        def sources(operands: Any) -> list[Step]:
            read = set(map(memory, tensors_in(operands)))
            makers = [maker for key in keys_in(operands) for maker in self._all_makers.get(key, ())]
            return [*makers, *(step for step in writes if memory(step.result) in read)]

        pending = [*sources(values), *roots]
        while pending:
            if (step := pending.pop()) in inside and step not in found:
                found.add(step)
                if step not in given:
                    pending += [*sources((step.args, step.kwargs)), *self.enclosing[step]]
                    pending += [self.closers[step]] if step in self.closers else []
                    pending += sources(self.end_of(step)) if step.op is row_loop.carried else []
                    pending += self.markers_of(step, row_loop.stop) if step.op is row_loop.each else []
        return [step for step in body if step in found]

    def _affected(self, start: Step, out: Step) -> tuple[set[Hashable], list[Step]]:
        """The values that depend on a carried variable, and the steps that read one of them."""
        affected, readers = set(keys_in(start.result)) - set(keys_in(start.args)), []
        later = self._steps[self._steps.index(start) + 1 : self._steps.index(out)]
        tensors = tensors_in([each.result for each in later])
        for step in later:
            if not affected.isdisjoint(keys_in((step.args, step.kwargs))):
                readers.append(step)
                affected |= {key for key in keys_in(step.result) if self._makers.get(key) is step}
                if step.writes:  # Whatever shares that memory may now hold the variable too.
                    affected |= {id(each) for each in tensors if memory(each) == memory(step.result)}
        return affected, readers

    def handed_on_by(self, start: Step) -> Step | None:
        """The variable of the loop around that is the variable of `start` and no more, as one state for all rows is."""
        outer, out = self._makers.get(_one_key(start.args[1])), self._ends[_one_key(start.result)]
        if outer is None or outer.op is not row_loop.carried or self.end_of(outer) is not out.result:
            return None
        readers = (step for step in self._steps if _one_key(outer.result) in keys_in((step.args, step.kwargs)))
        is_its_alone = {*readers} == {start, self._ends[_one_key(outer.result)]} and start.args[1] is outer.result
        return outer if is_its_alone and self.enclosing[start][:-1] == self.enclosing[outer] else None

    def analyse(self, start: Step) -> Carry | None:
        """What the loop does with the variable of the `carried` marker `start`. None if that needs a scan."""
        inner = (step for step in self._steps if step.op is row_loop.carried and step.args[1] is start.result)
        if any(self.handed_on_by(step) is start and self._analyse(step) is None for step in inner):
            return Carry(None, False, self.end_of(start), [], is_handed_on=True)
        return self._analyse(start)

    def _analyse(self, start: Step) -> Carry | None:
        out = self._ends[_one_key(start.result)]
        affected, readers = self._affected(start, out)
        chain: set[Step] = set()
        kinds: set[str] = set()
        replaced = affected.isdisjoint(keys_in(out.args[2]))
        if not replaced and not (self._is_fold(out.args[2], start, affected, chain, kinds) and len(kinds) <= 1):
            return None
        fold = None if replaced else kinds.pop() if kinds else "sum"
        is_read = not chain.issuperset(readers)
        grows = next((f"cat {dim % out.result.dim()}" for dim in out.args[3:] if dim is not None), None)
        if (is_read and fold not in (None, "sum")) or grows != (fold if fold and "cat" in fold else None):
            return None
        if grows is not None:
            return Carry("cat", False, out.args[2], [], out.args[3] % out.result.dim())
        prelude = self._prelude(start, out) if is_read else []
        return None if prelude is None else Carry(fold, is_read, out.args[2], prelude)

    def _is_fold(self, value: Any, start: Step, affected: set[Hashable], chain: set[Step], kinds: set[str]) -> bool:
        def is_affected(operand: Any) -> bool:
            keys = operand.free_symbols if isinstance(operand, sympy.Basic) else keys_in(operand)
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

    def _prelude(self, start: Step, out: Step) -> list[Step] | None:
        """None if it reads what the loop changes in place."""
        later = self._steps[self._steps.index(start) + 1 : self._steps.index(out)]
        needed = self.needed(later, out.args[2])
        changed = {memory(step.args[0]) for step in later if step.writes}
        tensors = tensors_in([out.args[2], *(step.args for step in needed)])
        return needed if changed.isdisjoint(map(memory, tensors)) else None


def _one_key(value: Any) -> Hashable:
    return next(keys_in(value), None)
