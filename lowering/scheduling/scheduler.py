"""What the schedulers share: the block that is being filled, fresh variables, and which expressions have a value."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch

from jagfuse.ir.reductions import identity_of
from jagfuse.lowering import loops
from jagfuse.lowering.loops import Const, Op, Parameter, Value, Var, chained, op
from jagfuse.lowering.program import INDEX, ONE, ZERO, Buffer, Expr, Program, Requirement, Store, const


@dataclass
class Scope:
    """The inside of some loops."""

    axes: frozenset[Expr] = frozenset()
    values: dict[Expr, Value] = field(default_factory=dict)


Span = tuple[Value, Value]
S = TypeVar("S", bound=Scope)
Compound = TypeVar("Compound", loops.If, loops.Loop, loops.Parallel, loops.Survey)


class Scheduler(Generic[S]):
    def __init__(self, program: Program) -> None:
        self.program = program
        self.block: loops.Block = []
        self._numbers = itertools.count()
        self._vars = {name: Var(name, dtype or INDEX, dtype is not None) for name, dtype in program.parameters()}

    def compute(self, expr: Expr, scope: S) -> Value:
        """Adds the statements that `expr` needs."""
        raise NotImplementedError

    def value(self, expr: Expr, scope: S) -> Value:
        """All the axes of `expr` must be open in `scope`."""
        if expr.op in ("const", "size"):
            return self.size(expr)
        if expr not in scope.values:
            scope.values[expr] = self.compute(expr, scope)
        return scope.values[expr]

    def size(self, expr: Expr) -> Value:
        """A constant, or a size that is given at launch."""
        return (
            Const(expr.attr, expr.dtype) if expr.op == "const" else self._vars[f"size{self.program.sizes.index(expr)}"]
        )

    def pointwise(self, expr: Expr, scope: S) -> Op:
        operands = tuple(self.value(arg, scope) for arg in expr.args)
        if expr.op == "during":
            return Op("add", (operands[0], 0))
        return Op("add", operands) if expr.op == "flat" else Op(expr.op, operands, expr.dtype, expr.attr)

    def parameters(self) -> list[Parameter]:
        program, varying = self.program, self.program.varying_parameters()
        tensors: dict[str, loops.Input | loops.Result] = {
            program.names[buffer]: loops.Input(len(buffer.shape), buffer.unit_dim, buffer.members)
            for buffer in program.inputs
        }
        for output in program.outputs:
            shape = tuple(map(self.size, output.returned_shape))
            copy = program.inputs.index(output.original) if output.original else None
            tensors[program.names[output.buffer]] = loops.Result(shape, copy)
        written = program.results.values()
        return [Parameter(var, name in written, name in varying, tensors.get(name)) for name, var in self._vars.items()]

    def add(self, statement: loops.Statement) -> None:
        self.block.append(statement)

    @contextlib.contextmanager
    def filling(self, block: loops.Block) -> Iterator[None]:
        outer, self.block = self.block, block
        yield
        self.block = outer

    @contextlib.contextmanager
    def inside(self, statement: Compound) -> Iterator[Compound]:
        """Adds `statement`, and then fills its body."""
        self.add(statement)
        with self.filling(statement.body):
            yield statement

    def fresh(self, stem: str, dtype: torch.dtype = INDEX, is_array: bool = False) -> Var:
        return Var(f"{stem}{next(self._numbers)}", dtype, is_array)

    def let(self, stem: str, value: Value) -> Var:
        self.add(loops.Let(var := self.fresh(stem, loops.dtype_of(value)), value))
        return var

    def declare(self, stem: str, value: Value) -> Var:
        self.add(loops.Declare(var := self.fresh(stem, loops.dtype_of(value)), value))
        return var

    def array(self, buffer: Buffer) -> Var:
        return self._vars[self.program.names[buffer]]

    def strided(self, buffer: Buffer, dim: int, place: Value) -> Value:
        """The offset of `place` along one dimension."""
        if buffer in self.program.results:
            return chained("mul", [place, *(self.size(each) for each in buffer.shape[dim + 1 :] if each is not ONE)])
        stride = self.program.strides(buffer)[dim]
        if buffer.members and dim == 0:  # A place that is masked, or only prefetched, may be any number.
            return op("load", self._vars[str(stride)], op("smaller", op("larger", place, 0), buffer.members - 1))
        return op("mul", place, self._vars[stride]) if stride else place

    def offset(self, buffer: Buffer, index: tuple[Expr, ...], scope: S) -> Value:
        places = ((dim, self.value(place, scope)) for dim, place in enumerate(index) if place is not ZERO)
        return chained("add", (self.strided(buffer, dim, place) for dim, place in places), 0)

    def sweeps(self, statements: Sequence[Requirement | Store]) -> list[list[Requirement | Store]]:
        """`statements` in order, with those that can share their loops together."""
        groups: dict[object, list[Requirement | Store]] = {}
        for each in statements:
            can_share = isinstance(each, Store) and each.mode == "set" and not each.is_scatter
            groups.setdefault(each.axes if can_share else each, []).append(each)
        return list(groups.values())


def identity(reduction: Expr) -> Const:
    return Const(const(identity_of(reduction.attr, reduction.dtype), reduction.dtype).attr, reduction.dtype)


def loses_nan(reduction: Expr) -> bool:
    return reduction.attr in loops.IGNORING_NAN and reduction.dtype.is_floating_point


def only_nan(value: Value) -> Op:
    """`value` where it is NaN, and zero elsewhere."""
    return op("where", op("ne", value, value, dtype=torch.bool), value, 0, dtype=loops.dtype_of(value))
