"""What the handlers of instructions and calls share."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NoReturn

from torch._dynamo.variables import ListVariable, RangeVariable, TupleVariable, VariableTracker

from jagfuse.capture.as_written import is_tracing_a_region
from jagfuse.capture.tracing import arrays, members, rows, values
from jagfuse.capture.tracing.audit.doubts import MIXED_TYPES, UNKNOWN, Trait
from jagfuse.capture.tracing.control import Control
from jagfuse.capture.tracing.handover import MAX_UNROLLED_ITEMS
from jagfuse.capture.tracing.packing import NOT_PACKABLE, is_data_argument, request_packing
from jagfuse.capture.tracing.rows import Held, Range, RowSequence, Stacked
from jagfuse.capture.tracing.session import Session
from jagfuse.capture.tracing.sites import Site
from jagfuse.capture.tracing.values import Value, call, example, method, plain
from jagfuse.capture.tracing.variables import Opaque, RowsVariable
from jagfuse.ir import row_loop
from jagfuse.ir.diagnostics import Declined, Location, is_inside_torch

# A list that the trace has built item by item can join a row loop if it has no more items than this.
MAX_JOINED_ITEMS = 256
# A range with a larger step is taken to cut a job into chunks that fit in memory.
MAX_STEP = 64


class Context(Control):
    def __init__(self, session: Session, output: Any) -> None:
        super().__init__(session, output)
        self.has_lifted = False
        self.selects_groups = False
        """Whether an unrolled loop picks its own items by a mask, so that stock Dynamo would give the frame up."""
        self.puts_off_logs = False
        """Whether a call of a logger, at which stock Dynamo would break the graph, is made after it."""
        self.drained: dict[int, VariableTracker] = {}
        """For each generator frame that is being run to its end, the list that takes what it yields."""
        self.first_splits: dict[Any, rows.Pieces] = {}
        """For the node of some lengths, what was first split by them."""

    def site(self) -> Site:
        tx = values.translator()
        instruction = tx.current_instruction
        line = instruction.positions.lineno if instruction.positions else None
        return Site((tx.f_code, instruction.offset), Location(tx.f_code.co_filename, line or tx.lineno))

    def may_lift(self) -> bool:
        site, effects = self.site(), self.output.side_effects
        if values.translator().f_globals.get("__name__", "").startswith("jagfuse."):
            return False
        unguarded = (
            effects.should_allow_side_effects_in_hop()
            or effects.should_allow_externally_visible_side_effects_in_subtracer()
        )
        return (
            self.session.lifts
            and not is_tracing_a_region()
            and site not in self.session.disabled
            and not (unguarded or is_inside_torch(site.where.file))
        )

    def lifted(self, content: RowSequence, kind: Any, sources: Sequence[Value] = ()) -> RowsVariable:
        self.has_lifted = True
        inherited = [site for source in sources if isinstance(source, RowsVariable) for site in source.sites]
        return RowsVariable([content], kind, [self.site(), *inherited]).reading(sources)

    def is_rows(self, value: Value) -> bool:
        """Whether iterating over `value` is, for certain, a loop over rows."""
        if values.is_tensor(value):
            return example(value).dim() > 0 and not values.is_parameter(value)
        return isinstance(value, RowsVariable) or arrays.holds_numbers(value)

    def as_rows(self, value: Value, beside_rows: bool = False) -> RowSequence | None:
        """`value` as rows, if it can be. A list from the caller makes the trace start again, with it packed."""
        if isinstance(value, RowsVariable):
            return value.take()
        if arrays.holds_numbers(value):
            return arrays.ArrayRows(arrays.tensor_behind(value), self.site())
        if self.is_rows(value):
            return Stacked(value)
        if isinstance(value, RangeVariable):
            span = value.as_python_constant()
            return Range(span.start, len(span), span.step) if abs(span.step) <= MAX_STEP else None
        if options := self.routed_options(value):
            return members.Members(options, self.site())
        if type(value) not in (ListVariable, TupleVariable):
            return None
        if value.source is not None and not self.session.client.exports:  # An export fixes the length of each list.
            request_packing(self.session, self.output, value, self.site(), beside_rows)
            self._leave_if_unpacked(value)
        if beside_rows and 0 < len(value.items) <= MAX_JOINED_ITEMS:
            items = [plain(item) for item in value.items]
            are_rows = all(values.is_tensor(item) and not values.is_parameter(item) for item in items)
            if are_rows or all(map(values.is_number, items)):
                return rows.from_items(items, [self.site()])
        return None

    def routed_options(self, value: Value) -> list[Value] | None:
        """The layers in `value`, if this is the head of a loop in which each picks its own items."""
        return members.options_in(value) if self.site().where in self.session.routed else None

    def _leave_if_unpacked(self, sequence: Value) -> None:
        """Dynamo would unroll the loop over a list argument that is not packed, and again for each length."""
        if self.scopes or not is_data_argument(sequence, self.output.root_tx):
            return
        name, handovers = sequence.source.name, self.session.handovers
        was_packed = name in self.session.packing.lists
        # However long, a list of tensors that keeps its length may be a model's weights or their gradients.
        may_be_fixed = was_packed or values.is_tensor(sequence.items[0])
        is_long = handovers.follows_the_batch(
            name, len(sequence.items), math.inf if may_be_fixed else MAX_UNROLLED_ITEMS
        )
        if is_long and handovers.choose_statement(values.translator(), bool(self.finished), is_loop=True):
            if not was_packed:
                self.session.leave_loop(self.site(), Declined(*NOT_PACKABLE))
            self.session.restart(self.output)

    def hand_over(self) -> None:
        """Starts the trace again, to run this statement as Python, if that can be done."""
        if self.session.handovers.choose_statement(values.translator(), bool(self.finished)):
            self.session.restart(self.output)

    def hand_over_if_long(self, count: Any, limit: int) -> None:
        if self.session.handovers.follows_the_batch(self.site().where, count, limit):
            self.hand_over()

    def note_loop(self, sources: Iterable[Site], count: Value) -> None:
        if self.scopes:
            self.session.handovers.note_inner_loop(self.loops[0].site, sources)
        else:
            self.session.handovers.note_loop(
                values.translator(), self.site(), sources, example(count), bool(self.finished)
            )

    def require(self, condition: Value, error: str, message: str) -> None:
        self.body.check(self.site(), row_loop.assume, condition, True, error, message)

    def require_rows(self, content: RowSequence, error: str) -> None:
        if not values.holds(operator.gt, content.count(), 0):
            self.require(call(operator.gt, content.count(), 0), error, "a list of rows is empty")

    def require_of_rows(self, content: Held, how_many: Literal["any", "all"], places: Value = None) -> None:
        """What is made of the items, or those at `places`, has the traced type if `how_many` of them do."""
        for trait, flags in content.flags.items():
            if flags is not UNKNOWN:
                flags = flags if places is None else method(flags, "index_select", 0, places)
                holds = method(flags, how_many if trait is Trait.WIDE else "any")
                self.require(holds, "AssumptionFailed", f"in too few rows {trait.value}")
            elif trait is Trait.WIDE:
                raise Declined(*MIXED_TYPES)

    def refuse_stand_in(self, value: Value, question: str) -> None:
        if values.is_tensor(value) and self.ledger.copies.is_stand_in(example(value)):
            self.refuse_tensor(value, f"the code needs {question} of a tensor that came from a list or a branch")

    def refuse_tensor(self, value: Value, reason: str) -> NoReturn:
        Opaque(self.ledger.copies.sites(example(value)), reason).refuse()

    def mark_row_loops(self, index: Value) -> None:
        """`index` picks rows, so the loops that it depends on are loops over rows."""
        symbols = values.symbols_in(index)
        for loop in self.loops:
            loop.is_row_loop |= bool(symbols - loop.symbols)
