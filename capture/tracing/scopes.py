"""What is open while a lifted loop is traced: loops and branches, and the variables of their frames."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch._dynamo.current_scope_id import current_scope_id, enter_new_scope
from torch._dynamo.variables import ListVariable, VariableTracker
from torch._dynamo.variables.base import ValueMutationNew
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from jagfuse.capture.tracing.audit import modes
from jagfuse.capture.tracing.bytecode import LoopShape
from jagfuse.capture.tracing.rows import Range
from jagfuse.capture.tracing.sites import Site
from jagfuse.capture.tracing.values import Value
from jagfuse.ir.diagnostics import Declined, Location


class Variables:
    """A frame's locals and cells, by name."""

    def __init__(self, tx: Any) -> None:
        self._tx, self._effects = tx, tx.output.side_effects
        self.cells = {*tx.f_code.co_cellvars, *tx.f_code.co_freevars}

    def get(self, name: str) -> VariableTracker | None:
        value = self._tx.symbolic_locals.get(name)
        if value is None or name not in self.cells:
            return value
        if self._effects.has_pending_mutation_of_attr(value, "cell_contents"):
            return self._effects.load_attr(value, "cell_contents", deleted_ok=True)
        return value.pre_existing_contents

    def set(self, name: str, value: VariableTracker) -> None:
        if name not in self.cells:
            self._tx.symbolic_locals[name] = value
            return
        cell = self._tx.symbolic_locals[name]
        scope, cell.mutation_type.scope = cell.mutation_type.scope, current_scope_id()
        self._effects.store_cell(cell, value)
        cell.mutation_type.scope = scope

    def snapshot(self) -> dict[str, VariableTracker]:
        return {name: value for name in self._tx.symbolic_locals if (value := self.get(name)) is not None}


@dataclass
class Appended:
    """What a scope adds to a list that was made outside it: items, and rows of items."""

    target: VariableTracker
    entries: list[Any] = field(default_factory=list)


@dataclass(eq=False)
class Scope:
    """While it is open, Dynamo refuses every change to a Python object that was made before it."""

    tx: Any
    handle: Value
    symbols: set[Any]
    """The symbols that existed before this scope was opened."""
    appends: dict[int, Appended] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self._replaced = set(self.tx.output.shape_env.replacements)
        self._context = contextlib.ExitStack()
        self._context.enter_context(enter_new_scope())
        self._id, self._modes = current_scope_id(), modes.current()

    def has_made(self, container: Any) -> bool:
        return container.source is None and container.mutation_type.scope >= self._id

    def adopt(self, container: Any) -> int:
        """Lets the scope change `container`, and gives the scope that could before."""
        before, container.mutation_type.scope = container.mutation_type.scope, self._id
        return before

    def check_modes(self) -> None:
        if modes.current() != self._modes:
            raise Declined("a row changes the gradient or autocast mode for what follows", "use a `with` block")

    def leave(self) -> None:
        self._context.close()

    def check_assumptions(self) -> None:
        """What tracing learns in code that only some rows run must not be applied to the others, unless guarded."""
        env = self.tx.output.shape_env
        learned = (set(env.replacements) - self._replaced) & self.symbols
        if learned and (env.prefer_deferred_runtime_asserts_over_guards or any(map(free_unbacked_symbols, learned))):
            raise Declined("a branch or an inner loop works for one size only of a tensor that is used outside it")


@dataclass(eq=False)
class Loop(Scope):
    site: Site
    count: Value
    is_row_loop: bool
    """Not until its index is seen to pick rows, if it counts to a constant: it may be a loop over layers."""
    sources: frozenset[Site] = frozenset()
    shape: LoopShape | None = None
    end: int = -1
    """The instruction at which an iteration is over."""
    depth: int = 0
    """The size of the stack there."""
    exits: dict[int, "State"] = field(default_factory=dict)
    """The ways out that the trace has met, by their place."""
    before: dict[str, VariableTracker] = field(default_factory=dict)
    carried: dict[str, Value] = field(default_factory=dict)
    initial: dict[str, Value] = field(default_factory=dict)
    """The carried variables before the loop."""
    gains: dict[tuple[str, Any], Value] = field(default_factory=dict)
    """For each carried variable and each trait, the flag that says whether a row gives it that trait."""
    updated_in_place: set[str] = field(default_factory=set)
    """The carried numbers that an operator like `+=` makes a tensor. From the second row on, it changes that tensor."""
    growing: dict[str, Value] = field(default_factory=dict)
    """The carried tensors that the body concatenates to, each with the dimension."""
    tails: dict[int, Value] = field(default_factory=dict)
    """For a list whose last item the body reads, that item as an iteration finds it."""
    totals: dict[Any, Value] = field(default_factory=dict)
    """For the length of a piece of a split, the sum over all iterations."""
    list_reads: dict[int, float] = field(default_factory=dict)
    """How often the body reads each list. For one that the loop runs over, it is infinite."""
    picks_slices: bool = False
    """Whether its index is used on some dimension of a tensor, if not the first."""
    lacks_a_start: bool = False
    """Whether a variable that it carries is unset, or None, before it."""
    is_first_row: bool = False
    """Whether it is the first row alone of such a loop, which carries nothing and may give the variable a value."""
    at_start: dict[str, VariableTracker] = field(default_factory=dict)
    """For a first row, the variables as it finds them."""
    counter: "Counter | None" = None
    carried_lists: dict[str, tuple[Any, int]] = field(default_factory=dict)
    """By name, the lists whose items it replaces, each with the scope that owns it outside."""

    hidden: dict[str, tuple[VariableTracker, Callable[[Value], None]]] = field(default_factory=dict)

    def hidden_list(self, key: str, check: Callable[[Value], None], scope: int = -1) -> VariableTracker:
        """A list for the body to append to, which the user never sees. `check` is given it after the loop.

        `scope` is the one that owns it, by default none that is open.
        """
        mutation = ValueMutationNew()
        mutation.scope = scope
        return self.hidden.setdefault(key, (ListVariable([], mutation_type=mutation), check))[0]

    @property
    def carried_names(self) -> set[str]:
        """The variables that hold what is `carried`."""
        return {key.partition("[")[0] for key in self.carried} - self.carried_lists.keys()

    @property
    def steps(self) -> Value:
        """How many iterations it takes, or None if that is not known."""
        return None if self.exits else self.count

    @property
    def where(self) -> Location:
        return self.site.where


@dataclass
class Counter:
    """The variable that a `while` loop compares with its `bound`."""

    name: str
    values: Range
    bound: Value


@dataclass(eq=False)
class Branch(Scope):
    fork: "Fork"


@dataclass
class State:
    """A frame, as one arm of a branch starts from it or leaves it."""

    place: int
    stack: list[VariableTracker]
    variables: dict[str, VariableTracker]
    blocks: list[Any]


@dataclass
class Fork:
    condition: Value
    join: int
    otherwise: State
    first: tuple[Branch, State] | None = None
    """The arm for a true condition, once it has been traced."""
