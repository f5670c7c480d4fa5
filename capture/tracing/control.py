"""Opens and closes lifted loops and branches."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch._dynamo.current_scope_id import current_scope_id
from torch._dynamo.variables import ListVariable, VariableTracker

from jagfuse.capture.tracing import carrying, loop_variables, rows, values
from jagfuse.capture.tracing.audit.doubts import MIXED_TYPES, Trait
from jagfuse.capture.tracing.audit.ledger import Ledger, ledger
from jagfuse.capture.tracing.body import Body
from jagfuse.capture.tracing.bytecode import flow_of
from jagfuse.capture.tracing.collect import Collector
from jagfuse.capture.tracing.merging import merged
from jagfuse.capture.tracing.rows import Pieces, RowSequence, Stacked
from jagfuse.capture.tracing.scopes import Appended, Branch, Fork, Loop, Scope, State, Variables
from jagfuse.capture.tracing.session import Session
from jagfuse.capture.tracing.sites import Site
from jagfuse.capture.tracing.values import Value, call, example, plain, variable
from jagfuse.capture.tracing.variables import Opaque, RowsVariable, wrap
from jagfuse.ir import row_loop
from jagfuse.ir.diagnostics import Declined
from jagfuse.ir.symbols import expression, same

# Loops and branches within one another. Real code has three or four.
MAX_NESTING = 12


class Control:
    def __init__(self, session: Session, output: Any) -> None:
        self.session, self.output = session, output
        self.scopes: list[Scope] = []
        self.closing: Loop | None = None
        self.has_closed_a_branch = False
        self.finished: set[Site] = set()
        """The loops that have been lifted."""
        self.unrollable: set[Site] = set()
        """The inner loops that were lifted only for their length, and the calls that gave them their ranges."""
        self.outer_loops: dict[Site, Site] = {}
        self.body = Body(session, output)

    @property
    def loops(self) -> list[Loop]:
        return [scope for scope in self.scopes if isinstance(scope, Loop)]

    @property
    def ledger(self) -> Ledger:
        return ledger()

    def abandon(self) -> None:
        while self.scopes:
            self.scopes.pop().leave()
        self.body.abandon()

    def open_loop(self, tx: Any, site: Site, count: Value, is_row_loop: bool, summary: str) -> Loop:
        if len(self.scopes) >= MAX_NESTING:
            raise Declined(f"loops and branches are nested more than {MAX_NESTING} deep")
        if not self.body.is_open:
            self.body.open()
            if not values.holds(operator.gt, count, 0):
                call(row_loop.assume, call(operator.gt, count, 0), True, "AssumptionFailed", "the loop has no rows")
        self.body.origins.append(row_loop.Origin(site, site.where, summary))
        symbols = self.body.symbols()
        loop = Loop(tx, call(row_loop.each, count), symbols, site, count, is_row_loop)
        self.ledger.doubts.body_start = self.ledger.doubts.body_start or values.node_of(loop.handle)
        if self.loops:
            self.outer_loops[site] = self.loops[-1].site
        self.scopes.append(loop)
        return loop

    def close_loop(self) -> None:
        loop = self.closing = self.loops[-1]
        if any(loop.list_reads.get(key, 0) > 0 for key in loop.appends):
            if loop.site not in self.session.tail_readers:
                self.session.tail_readers.add(loop.site)
                self.session.restart(self.output)
            raise Declined("the loop reads a list that it appends to", "keep what the next row needs in a variable")
        ends = {key: loop.appends[key].entries if key in loop.appends else [start] for key, start in loop.tails.items()}
        if any(isinstance(entries[-1], RowSequence) for entries in ends.values()):
            raise Declined("the loop reads a list that only some rows append to")
        variables = Variables(loop.tx)
        finals = {
            key: part
            for name in loop.carried_names
            for key, part in carrying.parts_of(name, variables.get(name)).items()
        }
        for name, (items, _) in loop.carried_lists.items():
            finals |= carrying.parts_of(name, variable(tuple(items.items)))
        for name in sorted(finals.keys() ^ loop.carried.keys()):
            raise Declined(f"`{name}` is carried from one row to the next, and changes its type")
        carrying.link(loop, finals)
        for key, entries in ends.items():
            self.ledger.note_alias(loop.tails[key], entries[-1])
        with self._closing(loop) as extensions:
            for key, entries in ends.items():
                call(row_loop.carry_out, loop.handle, loop.tails[key], entries[-1])
            for name, (items, scope) in loop.carried_lists.items():
                items.items[:] = loop_variables.carry_out(self, loop, name, variable(tuple(items.items)), finals).items
                items.mutation_type.scope = scope
            for name in loop.shape.stored if loop.shape else ():
                variables.set(name, loop_variables.after(self, loop, name, variables.get(name), finals))
        self.closing = None
        for target, content in extensions:
            self.append(target, content, [loop.site])
        self.closing = loop
        for target, check in loop.hidden.values():
            check(target)
        self.closing = None

    @contextlib.contextmanager
    def _closing(self, scope: Loop) -> Iterator[list[tuple[VariableTracker, RowSequence]]]:
        """Ends `scope`. The block may add results, and then gets the rows that each list has gained."""
        contents = [(each.target, _as_one(each.entries, scope.site)) for each in scope.appends.values()]
        if len(self.scopes) == 1 and self.ledger.modes.uses_a_changed_row():
            reason = "autograd refuses a change in place to a row that came from iterating or splitting"
            call(row_loop.assume, False, True, "AssumptionFailed", reason)
        self._close(scope)
        extensions: list[tuple[VariableTracker, RowSequence]] = []
        gathered = [(target, self._gather(scope, scope.steps, scope.site, target, own)) for target, own in contents]
        yield extensions
        self.finished.add(scope.site)
        if not self.scopes:
            self.body.close()
        extensions += gathered

    def _gather(self, closed: Scope, count: Value, site: Site, target: Any, appended: Any) -> RowSequence:
        outlived = (scope for scope in self.scopes if target.mutation_type and not scope.has_made(target))
        return Collector(self.body, closed, count, site, next(outlived, closed)).gather(appended)

    def _close(self, scope: Scope) -> None:
        scope.check_modes()
        if len(self.scopes) > 1:
            scope.check_assumptions()
            self.has_closed_a_branch = self.ledger.doubts.has_branched = True
        call(row_loop.close, scope.handle)
        self.scopes.pop().leave()
        self.body.is_ending = not self.scopes

    def loop_of(self, tx: Any) -> Loop | None:
        """The innermost open loop that is written in the frame of `tx`."""
        return next((each for each in reversed(self.loops) if each.tx is tx and each.shape), None)

    def require_one_type(self, value: Value) -> None:
        if self.ledger.doubts.differs(Trait.WIDE, value):
            raise Declined(*MIXED_TYPES)

    def carriers(self, value: Value) -> list[tuple[Loop, str]]:
        """The loops that carry `value` and have not changed it yet, innermost first, each with its name there."""
        found = []
        for loop in reversed(self.loops):
            if name := next((name for name, start in loop.carried.items() if start is value), None):
                found.append((loop, name))
                value = plain(loop.initial[name])
        return found

    def initial_value(self, value: Value) -> Value:
        """If `value` is a carried variable as an iteration finds it, what that was before the loops. Otherwise None."""
        return next((plain(loop.initial[name]) for loop, name in reversed(self.carriers(value))), None)

    def note_update_in_place(self, tx: Any, number: Value) -> None:
        """An operator like `+=` is given `number` and a tensor."""
        held = [*Variables(tx).snapshot().values()]
        held += [entry for scope in self.scopes for each in scope.appends.values() for entry in each.entries]
        for loop, name in self.carriers(number):
            if sum(each is loop.carried[name] for each in held) > (loop.carried[name] is number):
                raise carrying.changed_in_place(name)
            loop.updated_in_place.add(name)

    def owns(self, target: Any) -> bool:
        """Whether the list `target` was made in the innermost scope."""
        return not self.scopes or target.mutation_type.scope == current_scope_id()

    def last_item(self, target: Any) -> Value:
        """`target[-1]` in a loop that appends to `target`, where it is one more carried variable."""
        loop = self.loops[-1]
        if self.scopes[-1] is not loop or loop.site not in self.session.tail_readers or self.owns(target):
            return None
        if id(target) in loop.appends or type(target) is not ListVariable or not target.items:
            return None
        if id(target) not in loop.tails:
            loop.tails[id(target)] = call(row_loop.carried, loop.handle, target.items[-1], "the last item of a list")
        self.count_read(target, -1)
        return loop.tails[id(target)]

    def count_read(self, value: Any, change: int) -> None:
        """A list is loaded to be appended to. Any other load is a read."""
        for loop in self.loops:
            loop.list_reads[id(value)] = loop.list_reads.get(id(value), 0) + change

    def append(self, target: Any, entry: Any, sites: Iterable[Site] = ()) -> None:
        """Adds an item, or rows, to a list that the trace has made."""
        if not self.owns(target):
            self.scopes[-1].appends.setdefault(id(target), Appended(target)).entries.append(entry)
        elif isinstance(target, RowsVariable):
            target.parts.append(entry if isinstance(entry, RowSequence) else rows.from_items([entry]))
            target.sites |= set(sites)
            target.additions += 1
        elif isinstance(entry, RowSequence):
            sites = sites or [self.loops[-1].site]
            parts = [rows.from_items(target.items, sites)] if target.items else []
            # Every name for the list must see the rows, so the variable itself changes.
            target.__class__, mutation = RowsVariable, target.mutation_type
            target.__dict__.clear()
            target.__init__([*parts, entry], list, sites, mutation_type=mutation)
            target.additions += 1
        else:
            target.items.append(entry)

    def map_rows(
        self, site: Site, content: RowSequence, function: Callable[[Value, Any], Value], summary: str = ""
    ) -> RowSequence | None:
        """A loop that the user did not write. It collects what `function(index, item)` returns, if anything."""
        loop = self.open_loop(values.translator(), site, content.count(), True, summary)
        result, collected = function(loop.handle, self.item(loop, content)), ListVariable([])
        if result is not None:
            loop.appends[id(collected)] = Appended(collected, [wrap(result, [site])])
        with self._closing(loop) as extensions:
            pass
        return extensions[0][1] if extensions else None

    def item(self, loop: Loop, content: RowSequence, index: Value = None) -> Any:
        """An item of `content`, by default that of the current iteration."""
        index = loop.handle if index is None else index
        for pieces in _pieces_in(content):
            if same(example(index), example(loop.handle)) and same(example(pieces.count()), example(loop.count)):
                length = Stacked(pieces.lengths, True).item(index)
                loop.totals[expression(example(length))] = values.size(pieces.tensor, pieces.dim)
        return content.item(index)

    def fork(self, tx: Any, condition: Value, then: State, otherwise: State, others: Iterable[int] = ()) -> None:
        """The arm for a true condition may go on from any of `others`, too."""
        if len(self.scopes) >= MAX_NESTING:
            raise Declined(f"loops and branches are nested more than {MAX_NESTING} deep")
        loop = self.loop_of(tx)
        join = flow_of(tx).join([then.place, otherwise.place, *others], loop.shape if loop else None)
        self._enter_arm(tx, Fork(condition, join, otherwise), then)

    def _enter_arm(self, tx: Any, fork: Fork, state: State) -> None:
        symbols = self.body.symbols()
        self.scopes.append(Branch(tx, call(row_loop.when, fork.condition, fork.first is None), symbols, fork))
        tx.instruction_pointer, tx.stack[:], tx.block_stack[:] = state.place, state.stack, state.blocks
        variables = Variables(tx)
        for name, value in variables.snapshot().items():
            if value is not state.variables.get(name):
                variables.set(name, state.variables.get(name) or Opaque([self.loops[-1].site], f"`{name}` is not set"))

    def join(self, live: Callable[[Sequence[str]], frozenset[str]]) -> None:
        """Ends an arm: goes back for the other one, or merges the two."""
        arm = self.scopes[-1]
        assert isinstance(arm, Branch)
        tx, fork, variables = arm.tx, arm.fork, Variables(arm.tx)
        state = State(tx.instruction_pointer, list(tx.stack), variables.snapshot(), list(tx.block_stack))
        for appended in arm.appends.values():
            appended.entries = [_as_one(appended.entries, self.loops[-1].site)]
        self._close(arm)
        if fork.first is None:
            fork.first = (arm, state)
            return self._enter_arm(tx, fork, fork.otherwise)
        (first, before), site = fork.first, self.loops[-1].site

        def merge(chosen: Any, other: Any) -> VariableTracker:
            return merged(self.loops, first, chosen, arm, other) or Opaque(
                [site], "the arms of a branch give values of different kinds"
            )

        tx.stack[:] = [merge(*pair) for pair in zip(before.stack, state.stack, strict=True)]
        changed = [
            name
            for name in {**before.variables, **state.variables}
            if before.variables.get(name) is not state.variables.get(name)
        ]
        needed = live(changed) | variables.cells
        for loop in (each for each in self.loops if each.tx is tx):
            needed |= loop.carried_names | (loop.shape.used_at_exits if loop.shape and loop.exits else set())
        for name in changed:
            pair = (before.variables.get(name), state.variables.get(name))
            variables.set(name, merge(*pair) if name in needed else Opaque([site], f"`{name}` was not kept"))
        for key in {**first.appends, **arm.appends}:
            self._merge_appends([(each, each.appends[key]) for each in (first, arm) if key in each.appends])

    def _merge_appends(self, arms: list[tuple[Branch, Appended]]) -> None:
        target, entries = arms[0][1].target, [appended.entries[0] for _, appended in arms]
        if len(arms) == 2 and not any(isinstance(entry, RowSequence) for entry in entries):
            if (item := merged(self.loops, arms[0][0], entries[0], arms[1][0], entries[1])) is None:
                raise Declined("the arms of a branch append values of different kinds", "give both one dtype and rank")
            return self.append(target, item)
        for (arm, _), entry in zip(arms, entries, strict=True):
            self.append(target, self._gather(arm, None, self.loops[-1].site, target, entry))


def _as_one(entries: Sequence[Any], site: Site) -> Any:
    """One item, or else one sequence of rows."""
    if len(entries) == 1:
        return (
            Stacked(rows.as_tensor(entries[0]), True)
            if isinstance(entries[0], rows.Range | rows.Repeated)
            else entries[0]
        )
    return rows.join(
        [entry if isinstance(entry, RowSequence) else rows.from_items([entry]) for entry in entries], [site]
    )


def _pieces_in(content: RowSequence) -> Iterator[Pieces]:
    if isinstance(content, Pieces):
        yield content
    for field in content.fields if isinstance(content, rows.Records) else ():
        yield from _pieces_in(field)
