"""Prints a loop nest for people to read. Each target's renderer overrides what its language spells another way."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from jagfuse.lowering import loops
from jagfuse.lowering.loops import Const, Nest, Op, Value, Var

INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "//", "modulo": "%", "and": "&", "or": "|"}
INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


class Renderer:
    """A renderer has a method for each kind of statement, and may have one named `op_...` for an operation."""

    indent = "    "
    infix: ClassVar[Mapping[str, str]] = INFIX
    loose: ClassVar[tuple[str, ...]] = ()
    """The other operations that need brackets around them as an operand."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self._lines: list[str] = []
        self._depth = 0

    def render(self) -> str:
        self.kernel()
        return "\n".join(self._lines) + "\n"

    def line(self, text: str = "") -> None:
        self._lines.append(self.indent * self._depth + text if text else "")

    @contextlib.contextmanager
    def indented(self, opening: str, closing: str | None = None) -> Iterator[None]:
        self.line(opening)
        self._depth += 1
        yield
        self._depth -= 1
        if closing is not None:
            self.line(closing)

    def block(self, block: loops.Block) -> None:
        for statement in block:
            getattr(self, f"on_{type(statement).__name__.lower()}")(statement)

    def suite(self, head: str, block: loops.Block) -> None:
        with self.indented(f"{head}:"):
            self.block(block)

    def value(self, value: Value) -> str:
        if not isinstance(value, Op):
            return (
                value.name if isinstance(value, Var) else self.const(value) if isinstance(value, Const) else str(value)
            )
        if hasattr(self, f"op_{value.name}"):
            return getattr(self, f"op_{value.name}")(value, *value.args)
        return self.binary(value) if value.name in self.infix else self.call(value)

    def listed(self, *values: Value) -> str:
        return ", ".join(map(self.value, values))

    def operand(self, value: Value) -> str:
        is_loose = isinstance(value, Op) and (value.name in self.infix or value.name in self.loose)
        return f"({self.value(value)})" if is_loose else self.value(value)

    def binary(self, value: Op) -> str:
        def side(operand: Any, is_left: bool) -> str:
            inner = getattr(operand, "name", None) if isinstance(operand, Op) else None
            is_chain = is_left and inner == value.name and inner in ("add", "mul", "and", "or")
            return self.value(operand) if is_chain or (inner, value.name) == ("mul", "add") else self.operand(operand)

        return f"{side(value.args[0], True)} {self.infix[value.name]} {side(value.args[1], False)}"

    def const(self, constant: Const) -> str:
        return repr(constant.value)

    def call(self, value: Op) -> str:
        attr = value.dtype if value.name == "cast" else value.attr
        return f"{value.name}({', '.join([*map(self.value, value.args), *[str(attr)] * (attr is not None)])})"

    def op_load(self, load: Op, array: Value, offset: Value, mask: Value | None = None) -> str:
        return f"{self.operand(array)}[{self.value(offset)}{'' if mask is None else f' if {self.value(mask)}'}]"

    def kernel(self) -> None:
        self.suite(
            f"kernel {self.nest.name}({self.listed(*(each.var for each in self.nest.parameters))})", self.nest.body
        )

    def on_let(self, let: loops.Let) -> None:
        self.line(f"{let.var.name} = {self.value(let.value)}")

    def on_declare(self, declare: loops.Declare) -> None:
        self.line(f"var {declare.var.name}" + ("" if declare.value is None else f" = {self.value(declare.value)}"))

    def on_allocate(self, allocate: loops.Allocate) -> None:
        where = "on the stack" if allocate.slot is None else f"in slot {allocate.slot}"
        self.line(f"var {allocate.var.name}[{self.listed(*allocate.extents)}] {where}")

    def on_update(self, update: loops.Update) -> None:
        self.line(f"{update.var.name} {update.combine or ''}= {self.value(update.value)}")

    def on_store(self, store: loops.Store) -> None:
        place = self.op_load(loops.op("load"), store.array, store.offset, store.mask)
        self.line(f"{place} {store.combine or ''}= {self.value(store.value)}")

    def on_do(self, do: loops.Do) -> None:
        self.line("try " * do.may_fail + self.value(do.call))

    def on_return(self, end: loops.Return) -> None:
        self.line(f"return {self.value(end.status)}")

    def on_assert(self, check: loops.Assert) -> None:
        self.line(f"assert {self.value(check.condition)}, {check.message!r}")

    def on_if(self, branch: loops.If) -> None:
        self.suite(f"if {self.value(branch.condition)}", branch.body)
        if branch.otherwise:
            self.suite("else", branch.otherwise)

    def on_loop(self, loop: loops.Loop) -> None:
        steps = self.listed(loop.start, loop.stop, *[loop.step] * (loop.step != 1))
        carried = f" carrying {self.listed(*loop.carried)}" if loop.carried else ""
        self.suite(f"{'vector' if loop.is_vector else 'for'} {loop.index.name} in range({steps}){carried}", loop.body)

    def on_parallel(self, loop: loops.Parallel) -> None:
        steps = self.listed(0, loop.stop, *[loop.step] * (loop.step != 1))
        condition = "" if loop.only_if is None else f" if {self.value(loop.only_if)}"
        self.suite(f"parallel {loop.index.name} in range({steps}){condition}", loop.body)

    def on_survey(self, survey: loops.Survey) -> None:
        self.suite(f"survey {survey.index.name} in range(0, {self.value(survey.stop)})", survey.body)
