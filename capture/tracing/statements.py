"""Where a function's bytecode can be cut, so that some of its statements run apart from the others."""

import functools
from collections.abc import Sequence
from typing import Any

from jagfuse.capture.tracing.bytecode import LOADS, STORES, Flow, reach

_MOVES = ("STORE_FAST", "SWAP", "BUILD_TUPLE", "UNPACK_SEQUENCE", "LOAD_CONST")


class Statements(Flow):
    def _edges(self, place: int) -> list[int]:
        """The successors, and the handler of an exception."""
        entry = place != self.end and self.instructions[place].exn_tab_entry
        return [*self._successors(place), *([self._positions[id(entry.target)]] if entry else [])]

    def begins_a_statement(self, place: int) -> bool:
        """Whether the function can be cut there: the stack is empty, and no loop, `with` or `try` is open."""
        if place == self.end or self._depths.get(place) != 0 or self.instructions[place].exn_tab_entry:
            return False
        has_begun = any(each.opname == "RESUME" for each in self.instructions[:place])
        return has_begun and place not in reach(self._edges(place), self._edges)

    def statements_after(self, start: int, place: int) -> frozenset[int]:
        """The first statements that can be reached from `start`, and from which `place` cannot.

        One that only joins up a list which the function has built, such as `return torch.stack(out)`, is passed over.
        """
        lists = {self._names(at + 1, STORES) for at in range(self.end - 1) if self._makes_a_list(at)} - {None}

        @functools.cache
        def is_after(at: int) -> bool:
            if not self.begins_a_statement(at) or place in reach([at], self._edges):
                return False
            return self.loops_in_statement(at) or lists.isdisjoint(
                self._names(each, LOADS) for each in self._statement(at)
            )

        return frozenset(filter(is_after, reach([start], lambda at: [] if is_after(at) else self._edges(at))))

    def iteration_at(self, place: int) -> tuple[frozenset[int], frozenset[int]]:
        """For the loop or the comprehension that is under way at `place`: where it begins, and where it is over."""
        first = next((at for at in range(place, 0, -1) if self.instructions[at].opname == "GET_ITER"), None)
        if first is None or self.instructions[place].opname == "COMPARE_OP":  # a `while` loop
            return frozenset([place]), frozenset()

        def is_over(at: int) -> bool:
            # Nothing may come between the two instructions of a call.
            return at != self.end and self._depths[at] < self._depths[first] and self.instructions[at].opname != "CALL"

        reached = reach(self._successors(place), lambda at: [] if is_over(at) else self._successors(at))
        return frozenset([first]), frozenset(filter(is_over, reached))

    def hides_a_cell(self, cells: Sequence[str]) -> bool:
        """Whether an inlined comprehension puts a cell of its own in the place of one of the function's."""
        return any(each.opname == "LOAD_FAST_AND_CLEAR" and each.argval in cells for each in self.instructions)

    def unused_lists(self, ends: frozenset[int]) -> frozenset[str]:
        """The variables that are only ever set to `[]` or a constant, and that are not read before any of `ends`."""
        statements = (self._statement(at) for at, depth in self._depths.items() if depth == 0 and at != self.end)
        plain = {at for each in statements if all(map(self._only_moves, each)) for at in each}
        stores = {at: name for at in range(self.end) if (name := self._names(at, STORES))}
        names = set(stores.values()) - {name for at, name in stores.items() if at not in plain}
        loads = (at for at in range(self.end) if self._names(at, LOADS) in names)
        read = {self._names(at, LOADS) for at in loads if not ends.isdisjoint(reach(self._edges(at), self._edges))}
        return frozenset(names - read)

    def _only_moves(self, place: int) -> bool:
        instruction = self.instructions[place]
        return instruction.opname in _MOVES or (instruction.opname, instruction.arg) == ("BUILD_LIST", 0)

    def _statement(self, place: int) -> set[int]:
        """The instructions from `place` on, until the stack is empty."""
        return reach([place], lambda at: [each for each in self._successors(at) if self._depths.get(each)]) - {self.end}

    def loops_in_statement(self, place: int) -> bool:
        return any(self.instructions[at].opname == "GET_ITER" for at in self._statement(place))

    def _makes_a_list(self, place: int) -> bool:
        """Whether it is `[]`, or the end of a comprehension, which differs from one Python to the next."""
        recent = [each.opname for each in self.instructions[max(place - 2, 0) : place + 1]]
        return recent[-1] == "BUILD_LIST" or "END_FOR" in recent[:-1] or recent == ["GET_ITER", "PRECALL", "CALL"]


def statements_of(tx: Any) -> Statements:
    if not hasattr(tx, "jagfuse_statements"):
        tx.jagfuse_statements = Statements(tx.instructions)
    return tx.jagfuse_statements
