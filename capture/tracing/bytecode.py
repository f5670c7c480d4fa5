"""The control flow of one function's bytecode: its loops, where branches meet again, and what is live."""

import dis
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_RAISES = ("RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP")
_STORES = ("STORE_FAST", "STORE_DEREF")
_LOADS = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_CLOSURE", "DELETE_FAST")
_MOVES = ("STORE_FAST", "SWAP", "BUILD_TUPLE", "UNPACK_SEQUENCE", "LOAD_CONST")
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
        return _reach([self.end], self._predecessors.__getitem__)

    def always_raises(self, place: int) -> bool:
        return place not in self._returning

    def join(self, branch: int) -> int:
        """The first instruction that every path from `branch` comes to, leaving aside those that raise."""
        route = self._route(branch)
        for candidate in route[1:-1]:
            if self.end not in _reach([branch], lambda at: [] if at == candidate else self._successors(at)):  # noqa: B023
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
                    [] if place in (stop, self.end) or self._names(place, _STORES) == name else self._successors(place)
                )

            return any(place != self.end and self._names(place, _LOADS) == name for place in _reach([start], onward))

        return frozenset(filter(is_read, names))

    def _names(self, place: int, opnames: Sequence[str]) -> str | None:
        return self.instructions[place].argval if self.instructions[place].opname in opnames else None

    def loop(self, first: int, test: int, after: int) -> LoopShape:
        """The loop whose body begins at `first` and comes back to `test`, and which is left for `after`."""
        reached = _reach([first], lambda at: [] if at == test else self._successors(at))
        body = frozenset(reached & _reach([test], lambda at: [] if at == first else self._predecessors[at]))
        stores = [place for place in sorted(body) if self._names(place, _STORES)]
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
            self._names(at, _LOADS) == name
            and self._names(at - 1, _LOADS)
            and self.instructions[at + 1].opname != "CALL"
            for at in range(head + 2, min(self.end - 1, self.target(head) if self.instructions[head].target else head))
        )

    def _edges(self, place: int) -> list[int]:
        """The successors, and the handler of an exception."""
        entry = place != self.end and self.instructions[place].exn_tab_entry
        return [*self._successors(place), *([self._positions[id(entry.target)]] if entry else [])]

    @functools.cached_property
    def _depths(self) -> dict[int, int]:
        """The size of the stack before each instruction."""
        depths, pending = {0: 0}, [0]
        for place in (each for each in pending if each != self.end):
            instruction, found = self.instructions[place], {}
            argument = (instruction.arg or 0) if instruction.opcode >= dis.HAVE_ARGUMENT else None
            for successor in self._successors(place):
                jumps = instruction.target is not None and successor == self.target(place)
                found[successor] = depths[place] + dis.stack_effect(instruction.opcode, argument, jump=jumps)
            if entry := instruction.exn_tab_entry:
                found[self._positions[id(entry.target)]] = entry.depth + entry.lasti + 1
            pending += found.keys() - depths.keys()
            depths |= {at: depth for at, depth in found.items() if at not in depths}
        return depths

    def begins_a_statement(self, place: int) -> bool:
        """Whether the function can be cut there: the stack is empty, and no loop, `with` or `try` is open."""
        if place == self.end or self._depths.get(place) != 0 or self.instructions[place].exn_tab_entry:
            return False
        has_begun = any(each.opname == "RESUME" for each in self.instructions[:place])
        return has_begun and place not in _reach(self._edges(place), self._edges)

    def statements_after(self, start: int, place: int) -> frozenset[int]:
        """The first statements that can be reached from `start`, and from which `place` cannot.

        One that only joins up a list which the function has built, such as `return torch.stack(out)`, is passed over.
        """
        lists = {self._names(at + 1, _STORES) for at in range(self.end - 1) if self._makes_a_list(at)} - {None}

        @functools.cache
        def is_after(at: int) -> bool:
            if not self.begins_a_statement(at) or place in _reach([at], self._edges):
                return False
            return self.loops_in_statement(at) or lists.isdisjoint(
                self._names(each, _LOADS) for each in self._statement(at)
            )

        return frozenset(filter(is_after, _reach([start], lambda at: [] if is_after(at) else self._edges(at))))

    def iteration_at(self, place: int) -> tuple[frozenset[int], frozenset[int]]:
        """For the loop or the comprehension that is under way at `place`: where it begins, and where it is over."""
        first = next((at for at in range(place, 0, -1) if self.instructions[at].opname == "GET_ITER"), None)
        if first is None or self.instructions[place].opname == "COMPARE_OP":  # a `while` loop
            return frozenset([place]), frozenset()

        def is_over(at: int) -> bool:
            # Nothing may come between the two instructions of a call.
            return at != self.end and self._depths[at] < self._depths[first] and self.instructions[at].opname != "CALL"

        reached = _reach(self._successors(place), lambda at: [] if is_over(at) else self._successors(at))
        return frozenset([first]), frozenset(filter(is_over, reached))

    def loop_around(self, place: int) -> int | None:
        """The head of the innermost `for` loop that `place` is in."""
        heads = (at for at in range(place, 0, -1) if self.instructions[at].opname == "FOR_ITER")
        return next((at for at in heads if place < self.target(at)), None)

    def hides_a_cell(self, cells: Sequence[str]) -> bool:
        """Whether an inlined comprehension puts a cell of its own in the place of one of the function's."""
        return any(each.opname == "LOAD_FAST_AND_CLEAR" and each.argval in cells for each in self.instructions)

    def unused_lists(self, ends: frozenset[int]) -> frozenset[str]:
        """The variables that are only ever set to `[]` or a constant, and that are not read before any of `ends`."""
        found, others = set[Any](), set[Any]()
        for start in (at for at, depth in self._depths.items() if depth == 0 and at != self.end):
            statement = [self.instructions[at] for at in self._statement(start)]
            is_plain = all(each.opname in _MOVES or (each.opname, each.arg) == ("BUILD_LIST", 0) for each in statement)
            found |= {each.argval for each in statement if each.opname == "STORE_FAST" and is_plain}
            others |= {each.argval for each in statement if each.opname in _STORES and not is_plain}
        loads = (at for at in range(self.end) if self._names(at, _LOADS) in found - others)
        read = {self._names(at, _LOADS) for at in loads if not ends.isdisjoint(_reach(self._edges(at), self._edges))}
        return frozenset(found - others - read)

    def _statement(self, place: int) -> set[int]:
        """The instructions from `place` on, until the stack is empty."""
        return _reach([place], lambda at: [each for each in self._successors(at) if self._depths.get(each)]) - {
            self.end
        }

    def loops_in_statement(self, place: int) -> bool:
        return any(self.instructions[at].opname == "GET_ITER" for at in self._statement(place))

    def _makes_a_list(self, place: int) -> bool:
        """Whether it is `[]`, or the end of a comprehension, which differs from one Python to the next."""
        recent = [each.opname for each in self.instructions[max(place - 2, 0) : place + 1]]
        return recent[-1] == "BUILD_LIST" or "END_FOR" in recent[:-1] or recent == ["GET_ITER", "PRECALL", "CALL"]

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


def _reach(starts: Iterable[int], neighbours: Callable[[int], Iterable[int]]) -> set[int]:
    seen, pending = set(starts), list(starts)
    while pending:
        for place in neighbours(pending.pop()):
            if place not in seen:
                seen.add(place)
                pending.append(place)
    return seen
