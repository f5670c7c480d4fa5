"""What the two renderers share: indented source, fresh names, and which expressions have a name where."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from jagfuse.lowering.program import ONE, ZERO, Buffer, Expr, Program, Requirement, Store

INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
INFIX |= {"and": "&", "or": "|"}


@dataclass
class Scope:
    """The inside of some loops."""

    axes: frozenset[Expr] = frozenset()
    names: dict[Expr, str] = field(default_factory=dict)

    def inside(self, axis: Expr, name: str) -> "Scope":
        return Scope(self.axes | {axis}, self.names | {axis: name})


class Renderer:
    indent: str

    def __init__(self, program: Program) -> None:
        self.program = program
        self.fills: set[Buffer] = set()
        """Outputs whose initial constant the kernel writes itself."""
        self._lines: list[str] = []
        self._depth = 0
        self._numbers = itertools.count()

    def line(self, text: str = "") -> None:
        self._lines.append(self.indent * self._depth + text if text else "")

    @contextlib.contextmanager
    def block(self, opening: str, closing: str | None = None) -> Iterator[None]:
        self.line(opening)
        self._depth += 1
        yield
        self._depth -= 1
        if closing is not None:
            self.line(closing)

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def offset(self, buffer: Buffer, index: tuple[Expr, ...], scope: Scope) -> str:
        if buffer in self.program.results:
            return self._contiguous_offset(buffer, index, scope)
        terms = [
            self.value(place, scope) + (f" * {stride}" if stride else "")
            for place, stride in zip(index, self.program.strides(buffer), strict=True)
            if not (place.op == "const" and place.attr == 0)
        ]
        return " + ".join(terms) or "0"

    def _contiguous_offset(self, buffer: Buffer, index: tuple[Expr, ...], scope: Scope) -> str:
        terms = []
        for dim, place in enumerate(index):
            factors = [place, *(extent for extent in buffer.shape[dim + 1 :] if extent is not ONE)]
            if place is not ZERO:
                terms.append(" * ".join(self.value(factor, scope) for factor in factors))
        return " + ".join(terms) or "0"

    def value(self, expr: Expr, scope: Scope) -> str:
        """The name of `expr`, after the lines that compute it. All of its axes must be open in `scope`."""
        if expr.op == "const":
            return self.literal(expr)
        if expr.op == "size":
            return f"size{self.program.sizes.index(expr)}"
        if expr not in scope.names:
            scope.names[expr] = self.compute(expr, scope)
        return scope.names[expr]

    def sweeps(self) -> list[list[Requirement | Store]]:
        """The statements in order, with those that can share their loops together."""
        groups: dict[object, list[Requirement | Store]] = {}
        for each in self.program.requirements:
            groups[each] = [each]
        for store in self.program.stores:
            groups.setdefault(store.axes if store.mode == "set" and not store.is_scatter else store, []).append(store)
        return list(groups.values())

    def literal(self, constant: Expr) -> str:
        raise NotImplementedError

    def compute(self, expr: Expr, scope: Scope) -> str:
        raise NotImplementedError
