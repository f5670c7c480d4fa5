"""Prints a loop nest as Triton."""

import math
from collections.abc import Iterable

import torch

from jagfuse.lowering import loops
from jagfuse.lowering.loops import Const, Op, Value, Var, op
from jagfuse.lowering.rendering.text import Renderer

_FOLDS = {"add": "tl.sum", "larger": "tl.max", "smaller": "tl.min"}
_FORMATS = {
    "neg": "-{0}",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "round": "{0}.to({attr}).to({type})",
    "zeros": "tl.zeros({attr}, {type})",
    "broadcast": "tl.broadcast_to({0}, {attr})",
    "larger": "tl.maximum({0}, {1})",
    "smaller": "tl.minimum({0}, {1})",
    "reshape": "tl.reshape({0}, {attr})",
    "dot": 'tl.dot({0}, {1}, {2}, input_precision="{attr}")',
    "largest": "tl.max({0})",
    "barrier": "tl.debug_barrier()",
    "parts": "tl.num_programs(1)",
    "reinterpret": "{0}.to(tl.pointer_type({type}))",
}


class TritonRenderer(Renderer):
    loose = ("neg",)
    _grid_axes = 0

    def kernel(self) -> None:
        for text in ("import triton", "import triton.language as tl", "", ""):
            self.line(text)
        values = [value for each in loops.statements(self.nest.body) for value in loops.values_of(each)]
        for name in sorted(_combinations(values, "fold", "running") - _FOLDS.keys()):
            self._function(f"combine_{name}(a, b)", self.value(op(name, Var("a"), Var("b"))))
        variables = [each.var for each in self.nest.parameters]
        varying = [each.var.name for each in self.nest.parameters if each.varies]
        self.line(f"@triton.jit(do_not_specialize={varying})" if varying else "@triton.jit")
        parameters = ", ".join(var.name if var.is_array else f"{var.name}: tl.int64" for var in variables)
        with self.indented(f"def {self.nest.name}({parameters}):"):
            for var in variables:
                if var.name.startswith("size"):  # The interpreter passes a Python integer.
                    self.line(f"{var.name} = tl.cast({var.name}, tl.int64)")
            self.block(self.nest.body)

    def _function(self, head: str, result: str) -> None:
        self.line("@triton.jit")
        with self.indented(f"def {head}:"):
            self.line(f"return {result}")
        self.line("\n")

    def on_parallel(self, loop: loops.Parallel) -> None:
        step = f" * {loop.step}" if loop.step != 1 else ""
        self.line(f"{loop.index.name} = tl.program_id({self._grid_axes}).to(tl.int64){step}")
        self._grid_axes += 1
        self.block(loop.body)

    def on_loop(self, loop: loops.Loop) -> None:
        self.suite(f"for {loop.index.name} in range({self.listed(loop.start, loop.stop, loop.step)})", loop.body)

    def on_declare(self, declare: loops.Declare) -> None:
        assert declare.value is not None
        self.line(f"{declare.var.name} = {self.value(declare.value)}")

    def on_update(self, update: loops.Update) -> None:
        value = op(update.combine, update.var, update.value) if update.combine else update.value
        self.line(f"{update.var.name} = {self.value(value)}")

    def on_store(self, store: loops.Store) -> None:
        arguments = f"{self._address(store.array, store.offset)}, {self.value(store.value)}"
        arguments += "" if store.mask is None else f", mask={self.value(store.mask)}"
        self.line(
            f'tl.atomic_{store.combine}({arguments}, sem="relaxed")' if store.combine else f"tl.store({arguments})"
        )

    def on_assert(self, check: loops.Assert) -> None:
        self.line(f"tl.device_assert({self.value(check.condition)}, {check.message!a})")

    def _address(self, array: Value, offset: Value) -> str:
        return self.value(array if offset == 0 else op("add", array, offset))

    def call(self, value: Op) -> str:
        if value.name not in _FORMATS:
            return f"tl.{value.name}({self.listed(*value.args)})"
        attr = _type(value.attr) if isinstance(value.attr, torch.dtype) else value.attr
        attr = list(attr) if isinstance(attr, tuple) else attr
        return _FORMATS[value.name].format(*map(self.operand, value.args), type=_type(value.dtype), attr=attr)

    def op_load(self, load: Op, array: Value, offset: Value, mask: Value | None = None) -> str:
        return f"tl.load({self._address(array, offset)}{'' if mask is None else f', mask={self.value(mask)}, other=0'})"

    def op_fetch_add(self, _: Op, array: Value, offset: Value, value: Value, mask: Value) -> str:
        arguments = f"{self._address(array, offset)}, {self.value(value)}, mask={self.value(mask)}"
        return f'tl.atomic_add({arguments}, sem="relaxed")'

    def op_div(self, quotient: Op, *operands: Value) -> str:
        """In float32, the usual forms of this and of a square root are not correctly rounded."""
        is_exact = quotient.dtype == torch.float32 and quotient.attr != "approximate"
        return f"tl.div_rn({self.listed(*operands)})" if is_exact else self.binary(quotient)

    def op_sqrt(self, root: Op, value: Value) -> str:
        return f"tl.sqrt{'_rn' * (root.dtype == torch.float32)}({self.value(value)})"

    def op_cast(self, cast: Op, value: Value) -> str:
        return (
            f"({self.operand(value)} != 0)"
            if cast.dtype == torch.bool
            else f"{self.operand(value)}.to({_type(cast.dtype)})"
        )

    def op_tile(self, tile: Op) -> str:
        count, along, rank = tile.attr
        return (
            f"tl.arange(0, {count}).to(tl.int64)[{', '.join(':' if dim == along else 'None' for dim in range(rank))}]"
        )

    def op_fold(self, fold: Op, value: Value) -> str:
        name, dim = fold.attr
        if name in _FOLDS:
            return f"{_FOLDS[name]}({self.value(value)}, {dim}, keep_dims=True)"
        return f"tl.reduce({self.value(value)}, {dim}, combine_{name}, keep_dims=True)"

    def op_running(self, running: Op, value: Value) -> str:
        name, dim = running.attr
        if name == "add":
            return f"tl.cumsum({self.value(value)}, {dim})"
        return f"tl.associative_scan({self.value(value)}, {dim}, combine_{name})"

    def const(self, constant: Const) -> str:
        value = constant.value
        text = repr(int(value) if isinstance(value, bool) else value) if math.isfinite(value) else f'float("{value}")'
        return f"tl.full([], {text}, {_type(constant.dtype)})"


def _combinations(values: Iterable[Value], *names: str) -> set[str]:
    """What the operations called `names` combine their elements with."""
    return {value.attr[0] for value in values if isinstance(value, Op) and value.name in names}


def _type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")
