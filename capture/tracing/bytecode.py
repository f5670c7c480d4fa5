"""The control flow of one function's bytecode: its loops, where branches meet again, and what is live."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_RAISES = ("RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP")
STORES = ("STORE_FAST", "STORE_DEREF")
LOADS = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_CLOSURE", "DELETE_FAST")
_PADDING = ("NOP", "EXTENDED_ARG", "TO_BOOL", "CACHE")


@dataclass(frozen=True)
class LoopShape:
    body: frozenset[int]
    stored: tuple[str, ...]
    carried: frozenset[str]
    """The variables among `stored` that an iteration may read before it stores them."""
    updated_in_place: frozenset[str]
    """The variables that are only stored by an operator like `+=`."""
    also_in_place: frozenset[str]
    """The variables that are stored in both ways."""
    used_after: frozenset[str]


class Flow:
    """Instructions are known by their position. `len(instructions)` stands for the function's return."""

    def __init__(self, instructions: Sequence[Any]) -> None:
        self.instructions, self.end = instructions, len(instructions)
        self._positions = {id(instruction): place for place, instruction in enumerate(instructions)}

    def target(self, place: int) -> int:
        return self._positions[id(self.instructions[place].target)]

    def following(self, place: int) -> int:
        return next((at for at in range(place + 1, self.end) if self.instructions[at].opname not in _PADDING), place)

    def _successors(self, place: int) -> list[int]:
        if place == self.end or (instruction := self.instructions[place]).opname in _RAISES:
            return []
        if instruction.opname in RETURNS:
            return [self.end]
        jumps = [] if instruction.target is None else [self.target(place)]
        return jumps if instruction.opname in _ALWAYS_JUMPS else [place + 1, *jumps]

    @functools.cached_property
    def _predecessors(self) -> list[list[int]]:
        predecessors: list[list[int]] = [[] for _ in range(self.end + 1)]
        for place in range(self.end):
            for successor in self._successors(place):
                predecessors[successor].append(place)
        return predecessors

    @functools.cached_property
    def _returning(self) -> set[int]:
        return reach([self.end], self._predecessors.__getitem__)

    def always_raises(self, place: int) -> bool:
        return place not in self._returning

    def join(self, branch: int) -> int:
        """The first instruction that every path from `branch` comes to, leaving aside those that raise."""
        route = self._route(branch)
        for candidate in route[1:-1]:
            if self.end not in reach([branch], lambda at: [] if at == candidate else self._successors(at)):  # noqa: B023
                return candidate
        return self.end

    def _route(self, start: int) -> list[int]:
        routes, frontier = {start: [start]}, [start]
        for place in frontier:
            for successor in self._successors(place):
                if successor not in routes:
                    routes[successor] = [*routes[place], successor]
                    frontier.append(successor)
        return routes[self.end]

    def live(self, start: int, names: Iterable[str], stop: int | None = None) -> frozenset[str]:
        """Which of `names` may be read from `start` on, before they are stored and before `stop`."""

        def is_read(name: str) -> bool:
            def onward(place: int) -> list[int]:
                return (
                    [] if place in (stop, self.end) or self._names(place, STORES) == name else self._successors(place)
                )

            return any(place != self.end and self._names(place, LOADS) == name for place in reach([start], onward))

        return frozenset(filter(is_read, names))

    def _names(self, place: int, opnames: Sequence[str]) -> str | None:
        return self.instructions[place].argval if self.instructions[place].opname in opnames else None

    def loop(self, first: int, test: int, after: int) -> LoopShape:
        """The loop whose body begins at `first` and comes back to `test`, and which is left for `after`."""
        reached = reach([first], lambda at: [] if at == test else self._successors(at))
        body = frozenset(reached & reach([test], lambda at: [] if at == first else self._predecessors[at]))
        stores = [place for place in sorted(body) if self._names(place, STORES)]
        stored = tuple(dict.fromkeys(self.instructions[place].argval for place in stores))
        rebound = {self.instructions[place].argval for place in stores if not self.is_in_place_operator(place - 1)}
        updated = {self.instructions[place].argval for place in stores if self.is_in_place_operator(place - 1)}
        in_place = frozenset(updated - rebound), frozenset(updated & rebound)
        return LoopShape(body, stored, self.live(first, stored, test), *in_place, self.live(after, stored))

    def is_in_place_operator(self, place: int) -> bool:
        # The second half of BINARY_OP's arguments are the operators that end in "=".
        return self.instructions[place].opname == "BINARY_OP" and 13 <= self.instructions[place].arg <= 25

    def subscripts_by_target(self, head: int) -> bool:
        """Whether the `for` loop at `head` seems to put its variable first in the subscript of a plain name."""
        name = self.instructions[head + 1].argval
        return any(
            self._names(at, LOADS) == name and self._names(at - 1, LOADS) and self.instructions[at + 1].opname != "CALL"
            for at in range(head + 2, min(self.end - 1, self.target(head) if self.instructions[head].target else head))
        )

    def loop_around(self, place: int) -> int | None:
        """The head of the innermost `for` loop that `place` is in."""
        heads = (at for at in range(place, 0, -1) if self.instructions[at].opname == "FOR_ITER")
        return next((at for at in heads if place < self.target(at)), None)

    def plain_return(self) -> int:
        """An instruction that returns the top of the stack."""
        return next(at for at, instruction in enumerate(self.instructions) if instruction.opname == "RETURN_VALUE")

    def while_loop(self, test: int) -> tuple[int, int, int] | None:
        """If the comparison `test` enters a `while` loop: its body's start, its repeat of the test, and its exit."""
        jump = self.following(test)
        if not self.instructions[jump].opname.endswith("IF_FALSE"):
            return None
        for back in self._predecessors[jump + 1]:
            repeats = [
                at for at in range(back - 1, max(back - 5, jump), -1) if self.instructions[at].opname == "COMPARE_OP"
            ]
            if repeats and self.instructions[repeats[0]].positions == self.instructions[test].positions:
                return jump + 1, repeats[0], self.target(jump)
        return None


def flow_of(tx: Any) -> Flow:
    """The control flow of the frame that Dynamo's translator `tx` is tracing."""
    if not hasattr(tx, "jagfuse_flow"):
        tx.jagfuse_flow = Flow(tx.instructions)
    return tx.jagfuse_flow


def reach(starts: Iterable[int], neighbours: Callable[[int], Iterable[int]]) -> set[int]:
    seen, pending = set(starts), list(starts)
    while pending:
        for place in neighbours(pending.pop()):
            if place not in seen:
                seen.add(place)
                pending.append(place)
    return seen
