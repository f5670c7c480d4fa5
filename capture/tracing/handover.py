"""Hands the statement of a refused loop over to Python, where Dynamo would unroll it or give the whole function up.

The frame is compiled up to that statement, and `entry/continuation.py` goes on from there. If the loop is in a function
that the statement calls, Dynamo then meets that as a frame of its own. A few rows that never change in number are
still unrolled, as by stock Dynamo, unless that breaks the graph.
"""

import inspect
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch._dynamo.bytecode_transformation import create_instruction
from torch._dynamo.codegen import PyCodegen

from jagfuse.capture.entry import continuation
from jagfuse.capture.entry.continuation import Stretch
from jagfuse.capture.tracing.sites import Site
from jagfuse.capture.tracing.statements import statements_of
from jagfuse.ir.row_loop import is_data_dependent

# A loop of more rows takes Inductor longer to compile, unrolled, than anyone would wait.
MAX_UNROLLED_ROWS = 16
# A list of up to this many may be features or layers. If nothing loops over it, each item is just one input.
MAX_UNROLLED_ITEMS = 64

Lengths = dict[Hashable, tuple[int, set[int]]]
"""For each place in a function: the version that first met it, and the lengths that it had there."""


@dataclass(frozen=True)
class _Loop:
    sites: frozenset[Site]
    """If lifting is off at one of these, the loop cannot be lifted."""
    stretch: Stretch
    statement: int
    is_long: bool
    is_reported_later: bool
    """Whether it is in a function that will be compiled as a frame of its own."""
    inner_sources: set[Site] = field(default_factory=set)
    """Where the rows of the loops within it come from."""


class Handovers:
    def __init__(self, lengths: Lengths, version: int, is_allowed: bool) -> None:
        self._lengths, self._version, self._is_allowed = lengths, version, is_allowed
        self._loops: dict[Site, _Loop] = {}
        self._refused: list[_Loop] = []
        self._chosen: dict[int, Stretch] = {}
        self._trail: dict[int, None] = {}
        """The places at which this trace has found the frame's stack empty."""
        self._before_rows = 0
        """How many of those came before it lifted anything."""

    def begin_attempt(self, disabled: Collection[Site], lifts: bool) -> None:
        self._trail, self._before_rows = {}, 0
        self._refused = [loop for loop in self._loops.values() if not (lifts and loop.sites.isdisjoint(disabled))]
        for loop in (each for each in self._refused if each.is_long):
            self._chosen.setdefault(loop.stretch.start, loop.stretch)

    def is_reported_later(self, site: Site) -> bool:
        loop = self._loops.get(site)
        return loop is not None and loop.is_reported_later and loop.stretch.start in self._chosen

    def bystanders(self) -> list[Site]:
        """The loops that were seen to be liftable, and that run as Python in the statement of one that is not."""
        chosen = [each for each in self._refused if each.stretch.start in self._chosen]
        others = {site: loop for site, loop in self._loops.items() if loop not in chosen and not loop.is_reported_later}
        return [site for site, loop in others.items() if any(loop.statement == each.statement for each in chosen)]

    def loops_over(self, sites: Iterable[Site]) -> set[Site]:
        """The loops whose rows come from one of `sites`."""
        return {site for site, loop in self._loops.items() if not loop.sites.isdisjoint(sites)}

    def visit(self, root: Any, has_lifted: bool) -> Stretch | None:
        """Notes where the frame's own translator is, and gives what is to run as Python from there."""
        if root.stack or root.block_stack or root.is_tracing_resume_prologue:
            return None
        self._trail[root.instruction_pointer] = None
        self._before_rows = self._before_rows if has_lifted else len(self._trail)
        return self._chosen.get(root.instruction_pointer)

    def follows_the_batch(self, key: Hashable, count: Any, limit: float) -> bool:
        """Whether a graph with work for each of `count` rows would be too large, or would soon be compiled again."""
        if is_data_dependent(count):
            return True
        length = count.node.hint if isinstance(count, torch.SymInt) else count
        version, known = self._lengths.setdefault(key, (self._version, set()))
        if version >= self._version:
            known.add(length)
        return length > limit or length not in known

    def note_loop(self, tx: Any, site: Site, sources: Iterable[Site], count: Any, has_batched: bool) -> None:
        """Call this before an outermost loop is opened."""
        if (stretch := self._stretch(tx, has_batched, is_loop=True)) is None:
            return
        is_long = self.follows_the_batch(site.where, count, MAX_UNROLLED_ROWS)
        is_plain_call = tx.output.is_root_tracer() and not tx.f_code.co_flags & inspect.CO_GENERATOR
        statement = self._statement(tx.output.root_tx, self._trail)
        # A function may be called from several statements. The first is handed over, and the rest is another frame.
        if site not in self._loops or statement <= self._loops[site].statement:
            is_reported_later = is_plain_call and not _is_own(tx)
            self._loops[site] = _Loop(frozenset([site, *sources]), stretch, statement, is_long, is_reported_later)

    def note_inner_loop(self, outermost: Site, sources: Iterable[Site]) -> None:
        if outermost in self._loops:
            self._loops[outermost].inner_sources.update(sources)

    def forget(self, site: Site) -> None:
        """The loop has turned out not to be over rows."""
        self._loops.pop(site, None)

    def choose_statement(self, tx: Any, has_batched: bool, is_loop: bool = False) -> bool:
        """Says whether the next trace will hand over the statement that this one is in."""
        stretch = self._stretch(tx, has_batched, is_loop)
        return stretch is not None and self._choose(stretch)

    def choose_loops(self, sites: Iterable[Site]) -> set[Site]:
        """Hands over, as one and however few their rows, the loops at `sites` or over what those make. Gives them."""
        found, chosen = set(sites), list[Stretch]()
        for site, loop in self._loops.items():
            if not found.isdisjoint(loop.sites | loop.inner_sources):
                found.add(site)
                chosen.append(loop.stretch)
        if chosen:
            unwatched, watched = zip(*((each.unwatched, each.watched) for each in chosen), strict=True)
            switches = {"unwatched": frozenset().union(*unwatched), "watched": frozenset().union(*watched)}
            self._chosen[chosen[0].start] = replace(chosen[-1], start=chosen[0].start, **switches)
        return found

    def choose_broken(self, root: Any) -> bool:
        """The graph breaks here. Says whether that is in a refused loop, which the next trace will hand over."""
        statement = self._statement(root, self._trail) if self._refused else None
        around = (each for each in self._refused if statement is not None and each.stretch.start <= statement)
        return any(self._choose(each.stretch) for each in around if statement <= each.statement)  # type: ignore[operator]

    def _choose(self, stretch: Stretch) -> bool:
        is_new = stretch.start not in self._chosen
        self._chosen.setdefault(stretch.start, stretch)
        return is_new

    def _stretch(self, tx: Any, has_batched: bool, is_loop: bool) -> Stretch | None:
        """Unless a loop has been batched, it starts where rows were first made: a graph of that alone only costs."""
        root = tx.output.root_tx
        flow, place = statements_of(root), root.instruction_pointer - 1
        must_compile = (
            root.is_tracing_resume_prologue or root.one_graph or root.error_on_graph_break or tx.error_on_graph_break
        )
        trail = list(self._trail)[: None if has_batched else self._before_rows]
        if must_compile or not self._is_allowed or flow.hides_a_cell(root.f_code.co_cellvars):
            return None
        if (start := self._statement(root, trail)) is None:
            return None
        ends = flow.statements_after(start, place)
        unwatched, watched = flow.iteration_at(place) if is_loop and _is_own(tx) else (frozenset[int](),) * 2
        return Stretch(start, ends, unwatched, watched, flow.unused_lists(ends).difference(root.f_locals))

    @staticmethod
    def _statement(root: Any, trail: Iterable[int]) -> Any:
        return next(filter(statements_of(root).begins_a_statement, reversed(list(trail))), None)


def _is_own(tx: Any) -> bool:
    """Whether `tx` traces the frame's own function, or a comprehension in that."""
    return tx.parent is None or (tx.f_code.co_varnames[:1] == (".0",) and _is_own(tx.parent))


def hand_over(root: Any, stretch: Stretch) -> None:
    """Ends the trace. Dynamo compiles what it has, puts the frame's variables in place, and jumps to a call of ours."""
    code, codegen = root.f_code, PyCodegen(root)
    cells = [*map(codegen.create_load_closure, continuation.cells_of(code))]
    run = continuation.runner(code, root.f_globals, stretch)
    tail = continuation.call_of(
        run, continuation.call_of(locals), [*cells, create_instruction("BUILD_TUPLE", arg=len(cells))]
    )
    root.current_instruction = root.instructions[stretch.start]
    root.current_speculation = root.speculate()
    for instruction in tail:
        instruction.positions = root.current_instruction.positions
    root.step_graph_break(tail[0])
    root.output.add_output_instructions([*tail, create_instruction("RETURN_VALUE")])
