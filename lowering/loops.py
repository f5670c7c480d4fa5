"""The loop IR: a kernel once every choice about its loops and its memory is made. A renderer only prints it.

    parallel row in range(0, size0):
        total = 0.0
        vector j in range(0, in1[row]) carrying total:
            total add= in0[start + j]
        out0[row] = total

A value is a number or, on a GPU, a tile of numbers that `tile` and broadcasting give their shape. Loops stand side by
side or within one another as they please. A loop carries the variables that are declared outside it and updated in it.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from jagfuse.lowering.program import INDEX


@dataclass(frozen=True, eq=False)
class Var:
    name: str
    dtype: torch.dtype = INDEX
    is_array: bool = False


@dataclass(frozen=True)
class Const:
    value: float
    dtype: torch.dtype = INDEX


@dataclass(frozen=True)
class Op:
    """One of `OPERATIONS`."""

    name: str
    args: tuple["Value", ...]
    dtype: torch.dtype = INDEX
    attr: Any = None


Value = Var | Const | Op | int
"""A bare integer takes the type of whatever it meets."""

# For each, its arguments. One in brackets may be left out, and the rest of a line after a semicolon is `attr`.
OPERATIONS = {
    **dict.fromkeys(("neg", "not", "abs", "exp", "log", "sqrt", "erf", "sin", "cos", "floor", "cast"), "x"),
    **dict.fromkeys(("add", "sub", "mul", "div", "quotient", "modulo", "and", "or", "maximum", "minimum"), "x y"),
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne"), "x y"),
    **dict.fromkeys(("larger", "smaller"), "x y"),  # As `maximum` and `minimum`, but a NaN may be lost.
    "where": "condition x y",
    "round": "x; the narrower dtype",
    "load": "array offset [mask]",
    # On a CPU: bounds and memory,
    "fits": "start [count] bound",
    "fill": "array count value",
    "clear": "array count value",  # As `fill`, on this thread.
    "prefetch": "array offset count",
    "prefetch_next_page": "array offset",
    "write_lines": "address line past_the_caches",
    # products,
    "whole_vectors": "count",
    "pitch": "count",
    "vector_width": "",
    "across": "vector; the combining operation",
    "matrix": "address row_stride column_stride",
    "multiply": "address pitch left right rows columns depth adds",
    # what the survey learns of the rows,
    "total": "which",
    "set_total": "which value",
    "prefix": "which row",
    "extend_prefix": "which row value",
    "add_run": "which start count",
    "runs_cover": "which size",
    "runs_in_order": "",
    "add_place": "place size",
    "places_cover": "size",
    # and a row that threads share.
    "should_defer": "items limit",
    "deferred": "",
    "first_of_share": "items",
    "stop_of_share": "items",
    "leads": "",
    "rank_in_team": "",
    "team_size": "",
    "owns": "place",
    "merge": "partial count; the combining operation",
    # On a GPU.
    "parts": "",  # The steps of the inner parallel loop, which the launch chooses.
    "tile": "; a count, the dimension that counts, and the rank",
    "zeros": "; a shape",
    "broadcast": "x; a shape",
    "fold": "x; the combining operation, and a dimension",
    "running": "x; the combining operation, and a dimension",
    "largest": "x",
    "reshape": "x; a shape",
    "trans": "matrix",
    "dot": "left right total; the precision",
    "fetch_add": "array offset value mask",
    "reinterpret": "address",
    "barrier": "",  # After it, each thread of a program sees what the others have stored.
}
IGNORING_NAN = {"maximum": "larger", "minimum": "smaller"}
"""Both OpenMP and Triton reduce with these, so a NaN must be looked for beside them."""


def op(name: str, *args: Value, dtype: torch.dtype = INDEX, attr: Any = None) -> Op:
    return Op(name, args, dtype, attr)


def chained(name: str, values: Iterable[Value], empty: Any = None) -> Value:
    """`values` with the operation `name` between them, from left to right."""
    first, *rest = list(values) or [empty]
    return functools.reduce(lambda left, right: op(name, left, right, dtype=dtype_of(left)), rest, first)


def dtype_of(value: Value) -> torch.dtype:
    return INDEX if isinstance(value, int) else value.dtype


Block = list["Statement"]


@dataclass
class Let:
    """Names a value for good."""

    var: Var
    value: Value


@dataclass
class Declare:
    """Makes a variable that `Update` may change."""

    var: Var
    value: Value | None = None


@dataclass
class Allocate:
    """Makes an array, on the stack or in the thread's growing buffer numbered `slot`."""

    var: Var
    extents: tuple[Value, ...]
    slot: int | None = None


@dataclass
class Update:
    """`var = value`, or `var = combine(var, value)`."""

    var: Var
    value: Value
    combine: str | None = None


@dataclass
class Store:
    """As `Update`, for an element of an array. On a GPU, one that combines is atomic."""

    array: Value
    offset: Value
    value: Value
    combine: str | None = None
    mask: Value | None = None


@dataclass
class Do:
    """Runs an operation for its effect. One that `may_fail` gives a status, which ends the row unless it is zero."""

    call: Op
    may_fail: bool = False


@dataclass
class Return:
    """Ends the row, or the kernel, with a status."""

    status: Value


@dataclass
class Assert:
    """Stops the device unless `condition` holds everywhere."""

    condition: Value
    message: str


@dataclass
class If:
    condition: Value
    body: Block = field(default_factory=list)
    otherwise: Block = field(default_factory=list)


@dataclass
class Loop:
    """Runs its steps in order, unless it `is_vector`. It may then only combine values into what it carries."""

    index: Var
    start: Value
    stop: Value
    step: Value = 1
    is_vector: bool = False
    width: int | None = None
    """The steps in a vector, if the compiler is not to choose."""
    body: Block = field(default_factory=list)

    @property
    def carried(self) -> dict[Var, str | None]:
        """Each variable, with the operation that combines values into it."""
        inner = list(statements(self.body))
        own = {each.var for each in inner if isinstance(each, Declare)}
        return {each.var: each.combine for each in inner if isinstance(each, Update) and each.var not in own}


@dataclass
class Parallel:
    """Threads, or a GPU's programs, take its steps in any order. It is the last statement of its block."""

    index: Var
    stop: Value
    step: int = 1
    only_if: Value | None = None
    """Unless this holds, one thread takes them all, in order."""
    sharing: Literal["deferred", "every"] | None = None
    """The steps that all threads run together: those that have returned `deferred`, or every one."""
    private: tuple[tuple[Var, Value], ...] = ()
    """Arrays, with their sizes, that each stretch of steps has its own copy of. The copies are added up in order."""
    body: Block = field(default_factory=list)


@dataclass
class Survey:
    """A quick pass over the rows in order, before they run at once."""

    index: Var
    stop: Value
    body: Block = field(default_factory=list)


Statement = Let | Declare | Allocate | Update | Store | Do | Return | Assert | If | Loop | Parallel | Survey


@dataclass(frozen=True)
class Input:
    """The parameters after it are its strides, but for that of `unit_dim`, which is 1."""

    rank: int
    unit_dim: int | None
    members: int = 0
    """If it is a stack of tensors that lie apart."""


@dataclass(frozen=True)
class Result:
    """A contiguous tensor that the launch makes. It starts as a copy of the input numbered `copy`, if there is one."""

    shape: tuple[Value, ...]
    copy: int | None


@dataclass(frozen=True)
class Parameter:
    var: Var
    is_written: bool = False
    varies: bool = False
    """Whether the kernel must not be specialised on its value or its alignment."""
    tensor: Input | Result | None = None


@dataclass
class Nest:
    """One kernel."""

    name: str
    parameters: list[Parameter]
    body: Block
    survey: tuple[int, int, int] = (0, 0, 0)
    """How many prefixes, runs and totals the survey keeps."""
    grain: int = 32768
    """With fewer elements in its largest tensor, a kernel on a CPU is done before a second thread wakes."""
    warps: int = 4
    """The size of a program on a GPU."""


def blocks_of(statement: Statement) -> list[Block]:
    return [value for value in vars(statement).values() if isinstance(value, list)]


def statements(block: Block) -> Iterator[Statement]:
    """The statements of `block`, at any depth."""
    for statement in block:
        yield statement
        for inner in blocks_of(statement):
            yield from statements(inner)


def values_of(statement: Statement) -> Iterator[Var | Const | Op]:
    """The values that `statement` reads, with their parts, but not those that its blocks read."""
    pending = [value for name, value in vars(statement).items() if name not in ("var", "index")]
    while pending:
        if isinstance(value := pending.pop(), Var | Const | Op):
            yield value
        pending += value if isinstance(value, tuple) else value.args if isinstance(value, Op) else ()
