"""The control flow of one function's bytecode: its loops, where branches meet again, and what is live."""

import dis
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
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
    test: int
    """The instruction at which an iteration is over."""
    after: int
    body: frozenset[int]
    breaks: frozenset[int]
    """The ways out of the body that go on as the loop does when it has run to its end."""
    exits: frozenset[int]
    """The other ways out, but for those that raise."""
    repeats: Mapping[int, int]
    """Jumps that are to go elsewhere."""
    stored: tuple[str, ...]
    carried: frozenset[str]
    """The variables among `stored` whose value an iteration may read, or hand on to code that does."""
    updated_in_place: frozenset[str]
    """The variables that are only stored by an operator like `+=`."""
    also_in_place: frozenset[str]
    """The variables that are stored in both ways."""
    used_after: frozenset[str]
    used_at_exits: frozenset[str]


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

    def always_raises(self, place: int) -> bool:
        return place not in self._returning

    def join(self, starts: Sequence[int], loop: LoopShape | None) -> int:
        """The first instruction that every path from `starts` comes to, leaving aside those that raise.

        A path that leaves the lifted `loop` goes to the end of the iteration.
        """
        goal = loop.test if loop else self.end

        def within(places: Iterable[int]) -> list[int]:
            return [at if not loop or at in loop.body else goal for at in places if at in self._returning]

        def onward(place: int, barrier: int = goal) -> list[int]:
            return [] if place in (goal, barrier) else within(self._successors(place))

        routes = {(first := within(starts)[0]): [first]}
        for place in (frontier := [first]):
            new = {at: [*routes[place], at] for at in onward(place) if at not in routes}
            routes |= new
            frontier += new
        passed = (at for at in routes[goal] if goal not in reach(within(starts), functools.partial(onward, barrier=at)))
        return next(passed, goal)

    def live(
        self, start: int, names: Iterable[str], stop: int | None = None, at_stop: Collection[str] = ()
    ) -> frozenset[str]:
        """Which of `names` may be read from `start` on, before they are stored. From `stop` on, only `at_stop` are."""

        def is_read(name: str) -> bool:
            def onward(place: int) -> list[int]:
                return (
                    [] if place in (stop, self.end) or self._names(place, STORES) == name else self._successors(place)
                )

            reached = reach([start], onward) - {self.end}
            return (name in at_stop and stop in reached) or any(self._names(at, LOADS) == name for at in reached)

        return frozenset(filter(is_read, names))

    def _names(self, place: int, opnames: Sequence[str]) -> str | None:
        return self.instructions[place].argval if self.instructions[place].opname in opnames else None

    def loop(self, first: int, test: int, after: int) -> LoopShape:
        """The loop whose body begins at `first` and comes back to `test`, and which is left for `after`."""
        breaks, repeats = self._breaks(first, test, after), self._repeats(first, test)
        ends = {test, *breaks, *repeats}
        reached = reach([first], lambda at: [] if at in ends else self._successors(at))
        inside = reach(ends, lambda at: [] if at == first else self._predecessors[at])
        body = frozenset((reached & inside) - breaks | {test})
        ways_out = {first, *(each for at in body - ends for each in self._successors(at))} - body
        exits = frozenset(ways_out & self._returning - breaks)
        stores = [place for place in sorted(body) if self._names(place, STORES)]
        stored = tuple(dict.fromkeys(self.instructions[place].argval for place in stores))
        rebound = {self.instructions[place].argval for place in stores if not self.is_in_place_operator(place - 1)}
        updated = {self.instructions[place].argval for place in stores if self.is_in_place_operator(place - 1)}
        in_place = frozenset(updated - rebound), frozenset(updated & rebound)
        used = self.live(after, stored), frozenset().union(*(self.live(each, stored) for each in exits))
        carried = self.live(first, stored, test, used[0])
        return LoopShape(test, after, body, breaks, exits, repeats, stored, carried, *in_place, *used)

    def _breaks(self, first: int, test: int, after: int) -> frozenset[int]:
        """A `for` loop drops its iterator first. A short way to the function's end is copied, and not jumped to."""
        has_iterator, depths = self.instructions[test].opname == "FOR_ITER", self._depths
        outside = depths[test] - 1 if has_iterator else depths[first]
        usual = self._code_from(next(at for at in range(after, self.end) if depths[at] <= outside))

        def is_outside(place: int) -> bool:
            return place != self.end and depths[place] == outside and (has_iterator or self._code_from(place) == usual)

        reached = reach([first], lambda at: [] if at == test or at < first or is_outside(at) else self._successors(at))
        leaving = (at for at in reached - {self.end} if at >= first and is_outside(at) and self._code_from(at) == usual)
        return frozenset(at - has_iterator for at in leaving)

    def _repeats(self, first: int, test: int) -> dict[int, int]:
        """In a `while` loop, `continue` goes to the first copy of the test. This has the place in the second."""
        positions = self.instructions[test].positions
        copies = [at for at in range(first) if self.instructions[at].positions == positions]
        if self.instructions[test].opname != "COMPARE_OP" or not copies:
            return {}
        jumps = {at: self.target(at) for at in range(first, test) if self.instructions[at].opname in _ALWAYS_JUMPS}
        return {
            at: test - (copies[0] - target)
            for at, target in ((at, self.following(target - 1)) for at, target in jumps.items())
            if target < first and self.instructions[target].positions.lineno == positions.lineno
        }

    def _code_from(self, place: int) -> Any:
        """Equal for two places from which the same code runs."""
        while self.instructions[place].opname in (*_ALWAYS_JUMPS, *_PADDING):
            (place,) = self._successors(place)
        code = []
        for each in itertools.takewhile(lambda each: each.target is None, self.instructions[place:]):
            code += [] if each.opname in _PADDING else [(each.opname, repr(each.argval))]
            if each.opname in RETURNS:
                return code
        return place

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
        copies = (at for at in range(jump, self.end) if self.instructions[at].opname == "COMPARE_OP")
        repeat = next(
            (at for at in copies if self.instructions[at].positions == self.instructions[test].positions), None
        )
        if repeat is None or repeat not in reach(
            [self.following(repeat)], lambda at: [] if at == test else self._successors(at)
        ):
            return None
        return jump + 1, repeat, self.target(jump)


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
