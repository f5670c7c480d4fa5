"""Renders a row kernel as Triton.

A program takes a few rows. Every value is a block `[rows, items, *lanes]`, with size 1 where it does not
vary. Lanes that fit stay in registers; items, and lanes that do not fit, are swept a block at a time.
Additions to a place that two rows may share are atomic, so their order can vary from run to run.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from jagfuse.ir.jagged import identity
from jagfuse.kernels.tuning import LONG_ROW_ELEMENTS
from jagfuse.lowering.program import Buffer, Expr, Failure, Program, Requirement, Store, const, walk
from jagfuse.lowering.render import INFIX, Renderer, Scope

# 8 elements for each thread of 4 warps. Chosen to compile without spills; not yet tuned on a GPU.
BLOCK_ELEMENTS = 1024
BLOCK_ITEMS = 8
DYNAMIC_BLOCK_LANES = 64

_OPERATORS = INFIX | {"quotient": "//", "modulo": "%", "flat": "+"}


@dataclass
class BlockScope(Scope):
    """`masks` says where each open axis is in range, and where each check has passed."""

    masks: dict[Expr, str] = field(default_factory=dict)


class TritonRenderer(Renderer):
    indent = "    "

    more_parameters: tuple[str, ...] = ()

    def __init__(self, program: Program, reports: bool, block_items: int = BLOCK_ITEMS) -> None:
        """With `reports`, a failure is written to a status word. Without, it is a device assert."""
        super().__init__(program)
        self._reports, self._block_items = reports, block_items
        axes = [expr for expr in program.exprs if expr.is_axis]
        lanes = [axis for axis in axes if axis.op == "lane"]
        items = [axis for axis in axes if axis.op == "item" and axis not in program.serial]
        self._dims = {program.row: 0} | dict.fromkeys(items, 1) | {axis: 1 + bool(items) + axis.attr for axis in lanes}
        self._rank = 1 + max(self._dims.values())
        self._blocks = self._choose_blocks(lanes, items)
        self._resident = [
            axis for axis in lanes if axis.extent.op == "const" and axis.extent.attr <= self._blocks[axis]
        ]
        self.rows_per_program = self._blocks[program.row]

    def _choose_blocks(self, lanes: list[Expr], items: list[Expr]) -> dict[Expr, int]:
        blocks = {
            axis: 1 << max(axis.extent.attr - 1, 0).bit_length() if axis.extent.op == "const" else DYNAMIC_BLOCK_LANES
            for axis in lanes
        }
        shapes = [[axis for axis in lanes if axis in expr.axes] for expr in self.program.exprs]
        shapes += [[axis for axis in lanes if axis in store.axes] for store in self.program.stores]

        def elements(shape: list[Expr]) -> int:
            return math.prod(blocks[axis] for axis in shape)

        while (width := max(map(elements, shapes))) > BLOCK_ELEMENTS:
            blocks[max(max(shapes, key=elements), key=blocks.__getitem__)] //= 2
        depth = min(self._block_items, BLOCK_ELEMENTS // width) if items else 1
        rows = min(128, max(1, BLOCK_ELEMENTS // (width * depth)))
        return blocks | dict.fromkeys(items, depth) | {self.program.row: rows}

    def render(self) -> str:
        program = self.program
        varying = program.varying_parameters()
        for text in ("import triton", "import triton.language as tl", "", ""):
            self.line(text)
        self.line(f"@triton.jit(do_not_specialize={varying})" if varying else "@triton.jit")
        parameters = [name if dtype else f"{name}: tl.int64" for name, dtype in program.parameters()]
        parameters += ["status"] * self._reports + ["saw_long_row", *self.more_parameters]
        with self.block(f"def {program.name}({', '.join(parameters)}):"):
            for place in range(len(program.sizes)):
                self.line(f"size{place} = tl.cast(size{place}, tl.int64)")
            self._program()
        return self.text()

    def _program(self) -> None:
        scope = self._open_rows(f"tl.program_id(0).to(tl.int64) * {self.rows_per_program}")
        if items := self.program.own_items():
            self._note_long_rows(items, scope)
        self._statements(scope)

    def _note_long_rows(self, items: Sequence[Expr], scope: BlockScope) -> str:
        """Tells the tuner if there are any, and gives their mask."""
        limits = {axis: LONG_ROW_ELEMENTS // self.program.item_elements(axis) for axis in items}
        tests = " | ".join(f"({self.value(axis.extent, scope)} > {limit})" for axis, limit in limits.items())
        is_long = self._assign("long", f"({tests}) & {scope.masks[self.program.row]}")
        self.line(f"tl.store(saw_long_row + tl.zeros({self._shape([self.program.row])}, tl.int32), 1, mask={is_long})")
        return is_long

    def _open_rows(self, first: str) -> BlockScope:
        scope = self._open(self.program.row, first, BlockScope())
        for axis in self._resident:
            scope = self._open(axis, "0", scope)
        return scope

    def _statements(self, scope: BlockScope) -> None:
        for statements in self.sweeps():
            self._sweep(statements, scope)

    def _steps(self, axis: Expr) -> tuple[str, int]:
        """Where this program's first block of `axis` starts, and how far apart its blocks are."""
        return "tl.full([], 0, tl.int64)", self._blocks.get(axis, 1)

    def _sweep(self, statements: Sequence[Requirement | Store], scope: BlockScope) -> None:
        first, exprs = statements[0], [expr for each in statements for expr in each.operands]
        # Lanes go outside, so that a reduction over items is not repeated for each block of items.
        axes = sorted((axis for axis in first.axes if axis not in self._resident), key=lambda axis: axis.op == "item")
        if isinstance(first, Store) and first.mode == "scan":
            with self._loops(axes[:-1], exprs, scope) as outer:
                return self._scan(first, axes[-1], outer)
        with self._loops(axes, exprs, scope) as inner:
            for each in statements:
                if isinstance(each, Store):
                    self._store(each, self.value(each.value, inner), inner)
                else:
                    self._fail_unless(self.value(each.condition, inner), each.failure, each.axes, inner)

    def _scan(self, store: Store, item: Expr, scope: BlockScope) -> None:
        lanes = {self.program.row, *store.axes} - {item}
        total = self._assign("total", f"tl.zeros({self._shape(lanes)}, {type_name(store.value.dtype)})")
        with self._loops([item], store.operands, scope) as inner:
            mask = self._mask([item, *store.axes], (), inner)
            terms = self._assign("v", f"tl.where({mask}, {self.value(store.value, inner)}, tl.zeros_like({total}))")
            blocked = item in self._dims
            self._store(
                store, self._assign("v", f"{total} + " + (f"tl.cumsum({terms}, 1)" if blocked else terms)), inner
            )
            self.line(f"{total} += " + (f"tl.sum({terms}, 1, keep_dims=True)" if blocked else terms))

    def _store(self, store: Store, value: str, scope: BlockScope) -> None:
        axes = {self.program.row, *store.axes}
        address, mask = self._address(store.buffer, store.index, axes, scope), self._mask(axes, store.index, scope)
        value = f"tl.broadcast_to({_converted(value, store.value.dtype, store.buffer.dtype)}, {self._shape(axes)})"
        if store.mode == "add":
            self.line(f'tl.atomic_add({address}, {value}, mask={mask}, sem="relaxed")')
        else:
            self.line(f"tl.store({address}, {value}, mask={mask})")

    @contextlib.contextmanager
    def _loops(self, axes: Sequence[Expr], exprs: Sequence[Expr], scope: BlockScope) -> Iterator[BlockScope]:
        if not axes:
            yield scope
            return
        axis = axes[0]
        self._hoist([axis, *exprs], axis, scope)
        # Rows that have failed a check may have any length, so they do not count.
        parents = axis.axes - {axis}
        passed = [check for check in scope.masks if not check.is_axis and check.axes <= parents]
        extent = self.value(axis.extent, scope)
        longest = f"tl.max(tl.where({self._mask(parents, passed, scope)}, {extent}, 0))" if parents else extent
        start, step = self._steps(axis)
        stop, first = self._assign("stop", longest), self._assign("first", start)
        with self.block(f"while {first} < {stop}:"):
            with self._loops(axes[1:], exprs, self._open(axis, first, scope)) as inner:
                yield inner
            self.line(f"{first} += {step}")

    def _open(self, axis: Expr, first: str, scope: BlockScope) -> BlockScope:
        """The scope in which `axis` is a block from `first`. A reduction may open an axis that is already open."""
        places = f"{first} + {self._places_along(axis, self._blocks[axis])}" if axis in self._dims else first
        name = self._assign({"row": "row", "item": "j", "lane": "d"}[axis.op], places)
        mask = f"({name} < {self.value(axis.extent, scope)})"
        if axis.op == "item":
            mask += f" & {self._mask(axis.axes - {axis}, (), scope)}"
        names, masks = (
            {expr: text for expr, text in known.items() if axis not in expr.axes}
            for known in (scope.names, scope.masks)
        )
        return BlockScope(scope.axes | {axis}, names | {axis: name}, masks | {axis: self._assign("mask", mask)})

    def _places_along(self, axis: Expr, count: int) -> str:
        spread = ", ".join(":" if dim == self._dims[axis] else "None" for dim in range(self._rank))
        return f"tl.arange(0, {count}).to(tl.int64)[{spread}]"

    def _hoist(self, exprs: Iterable[Expr], axis: Expr, scope: BlockScope) -> None:
        pending, seen = list(exprs)[::-1], set()
        while pending:
            if (expr := pending.pop()) not in seen:
                seen.add(expr)
                if expr.axes <= scope.axes - {axis}:
                    self.value(expr, scope)
                else:
                    pending += reversed(expr.args)

    def _shape(self, axes: Iterable[Expr]) -> list[int]:
        shape = [1] * self._rank
        for axis in axes:
            if axis in self._dims:
                shape[self._dims[axis]] = self._blocks[axis]
        return shape

    def _mask(self, axes: Iterable[Expr], index: Iterable[Expr], scope: BlockScope) -> str:
        masks = scope.masks
        wanted = {*axes, *(expr for expr in walk(index) if expr.op in ("check", "window"))}
        return " & ".join(name for expr, name in masks.items() if expr in wanted)

    def _address(self, buffer: Buffer, index: tuple[Expr, ...], axes: Iterable[Expr], scope: BlockScope) -> str:
        offset = self.offset(buffer, index, scope)
        return f"{self.program.names[buffer]} + ({offset} + tl.zeros({self._shape(axes)}, tl.int64))"

    def _assign(self, stem: str, text: str) -> str:
        name = self.fresh(stem)
        self.line(f"{name} = {text}")
        return name

    def _fail_unless(self, condition: str, failure: Failure, axes: Iterable[Expr], scope: BlockScope) -> None:
        axes = {self.program.row, *axes}
        failed = self._assign("failed", f"({condition} == 0) & {self._mask(axes, (), scope)}")
        if self._reports:
            status = f"status + tl.zeros({self._shape(axes)}, tl.int32)"
            self.line(f"tl.store({status}, {self.program.code(failure)}, mask={failed})")
        else:
            self.line(f"tl.device_assert({failed} == 0, {failure.message!a})")

    def compute(self, expr: Expr, scope: Scope) -> str:
        assert isinstance(scope, BlockScope)
        if expr.op == "reduce":
            return self._reduce(expr, scope)
        operands = [self.value(arg, scope) for arg in expr.args]
        if expr.op in ("check", "window"):
            start, count, bound = operands[:3] if expr.op == "window" else (operands[0], "1", operands[1])
            fits = f"({start} >= 0) & ({start} <= {bound} - {count})"
            fits = f"({count} == 0) | (({count} > 0) & {fits})" if expr.op == "window" else fits
            scope.masks[expr] = self._assign("fits", fits)
            self._fail_unless(scope.masks[expr], expr.attr, expr.axes, scope)
            return start
        if expr.op == "load":
            address, mask = (
                self._address(expr.attr, expr.args, expr.axes, scope),
                self._mask(expr.axes, expr.args, scope),
            )
            load = f"tl.load({address}, mask={mask}, other=0)" if mask else f"tl.load({address})"
            return self._assign("v", _converted(load, expr.attr.dtype, expr.dtype))
        return self._assign("v", _formula(expr, operands))

    def _reduce(self, expr: Expr, scope: BlockScope) -> str:
        (term, axis), shape = expr.args, self._shape(expr.axes | {expr.args[1]})
        empty = self.literal(const(identity(expr.attr, expr.dtype), expr.dtype))
        total = self._assign("total", f"tl.broadcast_to({empty}, {shape})")
        with self._loops([] if axis in self._resident else [axis], [term], scope) as inner:
            value = self._assign("v", f"tl.where({self._mask([axis], (), inner)}, {self.value(term, inner)}, {empty})")
            self.line(f"{total} = {combined(expr.attr, total, value)}")
        return self._fold(expr, total) if axis in self._dims else total

    def _fold(self, expr: Expr, total: str) -> str:
        """Reduces a block of partial results of `expr` along its axis."""
        axis = expr.args[1]
        along = f"{self._dims[axis]}, keep_dims=True"
        result = f"tl.{expr.attr}({total}, {along})"
        if expr.attr != "sum" and expr.dtype.is_floating_point:
            result += f" + tl.sum(tl.where({total} != {total}, {total}, 0), {along})"  # tl.max loses NaN
        return self._assign("v", f"({result}).to({type_name(expr.dtype)})")

    def literal(self, constant: Expr) -> str:
        value = constant.attr
        text = repr(int(value) if isinstance(value, bool) else value) if math.isfinite(value) else f'float("{value}")'
        return f"tl.full([], {text}, {type_name(constant.dtype)})"


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


def _converted(value: str, source: torch.dtype, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return f"({value} != 0)"
    return value if source == dtype else f"{value}.to({type_name(dtype)})"


def combined(kind: str, left: str, right: str) -> str:
    if kind == "sum":
        return f"{left} + {right}"
    return f"tl.where(({left} {'>' if kind == 'max' else '<'} {right}) | ({left} != {left}), {left}, {right})"


def _formula(expr: Expr, operands: list[str]) -> str:
    if expr.op in ("div", "sqrt") and expr.dtype == torch.float32:  # The usual forms are not correctly rounded.
        return f"tl.{expr.op}_rn({', '.join(operands)})"
    if expr.op in _OPERATORS:
        return f" {_OPERATORS[expr.op]} ".join(operands)
    if expr.op in ("maximum", "minimum"):
        return combined(expr.op[:3], *operands)
    if expr.op == "neg":
        return f"-{operands[0]}"
    if expr.op == "cast":
        return _converted(operands[0], expr.args[0].dtype, expr.dtype)
    if expr.op == "round":
        return f"{operands[0]}.to({type_name(expr.attr)}).to({type_name(expr.dtype)})"
    return f"tl.{expr.op}({', '.join(operands)})"
