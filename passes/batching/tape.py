"""Runs a loop body on fake tensors, and lists the ATen calls and markers that it makes.

The many Python spellings of an operation become one, and operators with no rule of their own are broken
into ones that have. Python's arithmetic leaves no steps: a symbolic number carries its own formula.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.attention import SDPBackend, sdpa_kernel

from jagfuse.ir import row_loop
from jagfuse.ir.compat.dispatch import TorchDispatchMode
from jagfuse.ir.compat.inductor import inductor_config
from jagfuse.ir.compat.operators import HigherOrderOperator, schema_of
from jagfuse.ir.compat.targets import assert_on_device, assert_that, check_that, enter_inference_mode, set_grad_enabled
from jagfuse.ir.compat.trees import tree_leaves, tree_map_only
from jagfuse.ir.diagnostics import Declined, Location
from jagfuse.ir.exchange import sharded_bag
from jagfuse.ir.jagged import PLAIN_DTYPES
from jagfuse.ir.replay import tensors_in
from jagfuse.ir.symbols import SYMBOLIC, memory
from jagfuse.passes.batching.widening import Widened, widened_call
from jagfuse.passes.shared.emit import is_query

aten = torch.ops.aten

Decomposer = Callable[[Any, Sequence[Any], dict[str, Any]], Any]
SHARES_MEMORY = "shares memory"
"""The `op` of a step that precedes a write. It holds the target, an operand, and whether the two may be the same."""
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod, operator.itruediv, operator.ifloordiv, operator.imod)


@dataclass(eq=False)
class Step:
    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any
    where: Location
    node: fx.Node | None = None
    """For a marker: the node of the body that made it."""
    is_droppable: bool = False
    """Whether a row may compute this and then never use it."""
    is_read_whole: bool = True
    """Whether every element of the result is sure to be computed. Data moves only when something reads it."""

    @property
    def writes(self) -> bool:
        """Whether it changes its first argument in place."""
        return isinstance(self.result, Tensor) and bool(self.args) and self.result is self.args[0]


def record(
    body: fx.GraphModule, operands: Sequence[Any], decompose: Decomposer, has_gradients: bool, widened: Widened
) -> tuple[list[Step], Any]:
    """The steps, and the body's result. `decompose` calls other ops in place of one, or gives NotImplemented."""
    with sdpa_kernel(SDPBackend.MATH), Tape(decompose) as tape:
        return tape.steps, _Runner(body, tape, has_gradients, widened).run(*operands)


def refuse_exotic(value: Any) -> None:
    """The rules are written for real numbers, integers and flags in strided memory."""
    if isinstance(value, Tensor) and (value.dtype not in PLAIN_DTYPES or value.layout != torch.strided):
        kind = str(value.dtype if value.layout == torch.strided else value.layout).removeprefix("torch.")
        raise Declined(f"the loop works on a {kind} tensor, which no batching rule covers")


class Tape(TorchDispatchMode):
    def __init__(self, decompose: Decomposer) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.where = Location()
        self.node: fx.Node | None = None
        self.call_start = 0
        """The number of steps before those of the body's current call."""
        self.differentiable = True
        self._decompose, self._in_marker = decompose, False

    def __enter__(self) -> "Tape":
        row_loop.listeners.append(self._marker)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        row_loop.listeners.remove(self._marker)
        super().__exit__(*exception)

    def _marker(self, marker: Any, args: Sequence[Any]) -> Any:
        outermost, self._in_marker = not self._in_marker, True
        try:
            result = marker.__wrapped__(*args)
        finally:
            self._in_marker = not outermost
        if outermost:
            self.steps.append(Step(marker, args, {}, result, self.where, self.node))
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._in_marker or is_query(op):
            return op(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags and (
            inductor_config.fallback_random or kwargs.get("generator")
        ):
            reason = f"{op} is to draw the random numbers that eager does, which depend on the order of the rows"
            raise Declined(reason, "draw them before the loop, or use neither a generator nor `fallback_random`")
        for tensor in tree_leaves((args, kwargs)):
            refuse_exotic(tensor)
        if op is aten.detach.default and self._has_just_made(args[0]):
            op = aten.alias.default
        if schema_of(op).is_mutable:
            self._before_write(op, args, kwargs)
        if (result := self._decomposed(op, args, kwargs)) is NotImplemented:
            result = op(*args, **kwargs)
            for tensor in tree_leaves(result):
                refuse_exotic(tensor)
            self.steps.append(Step(op, args, kwargs, result, self.where))
        return result if self.differentiable else tree_map_only(Tensor, self._detached, result)

    def _has_just_made(self, tensor: Tensor) -> bool:
        """A factory such as `torch.zeros` detaches what it has made, and nobody sees the original."""
        last = self.steps[-1] if self.steps[self.call_start :] else None
        name = getattr(last and last.op, "__name__", "")
        return bool(last and last.result is tensor and ("_like" in name or not tensors_in(last.args)))

    def _decomposed(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """NotImplemented also if the decomposition needs to know a ragged size. The operator itself may not."""
        count = len(self.steps)
        try:
            with _Reentry(self):
                return self._decompose(op, args, kwargs)
        except GuardOnDataDependentSymNode:
            if schema_of(op).is_mutable:
                raise
            del self.steps[count:]
            return NotImplemented

    def _before_write(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if not self.differentiable:
            raise Declined("the loop changes a tensor in place under no_grad")
        target, *operands = tree_leaves((kwargs.get("out", ()), args))
        is_pointwise = op is aten.copy_.default or torch.Tag.pointwise in op.tags
        for operand in operands:
            if memory(operand) == memory(target):
                self.steps.append(Step(SHARES_MEMORY, (target, operand, is_pointwise), {}, None, self.where))

    def _detached(self, tensor: Tensor) -> Tensor:
        self.steps.append(Step(aten.detach.default, (tensor,), {}, aten.detach.default(tensor), self.where))
        return self.steps[-1].result


class _Reentry(TorchDispatchMode):
    """A mode is off while it handles a call. This one sends the calls of a decomposition back to it."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._tape.__torch_dispatch__(op, types, args, kwargs)


class _Runner(fx.Interpreter):
    def __init__(self, body: fx.GraphModule, tape: Tape, has_gradients: bool, widened: Widened) -> None:
        super().__init__(body)
        self._widened = widened
        self._tape, self._has_gradients, self.extra_traceback = tape, has_gradients, False

    def run_node(self, node: fx.Node) -> Any:
        if node.stack_trace:
            self._tape.where = Location.of(node)
        self._tape.call_start, self._tape.node = len(self._tape.steps), node
        if self._widened and node.op == "call_function":
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            return self.call_function(*widened_call(node, args, self._widened), kwargs)
        return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is set_grad_enabled:
            if args[0] and not self._has_gradients:
                raise Declined("the loop turns gradients on, and they are off around it", "turn them on outside it")
            self._tape.differentiable = args[0] or not self._has_gradients
            return None
        if target is enter_inference_mode:
            raise Declined("the loop enters inference mode", "enter it outside the loop, or use no_grad")
        if target in (check_that, assert_that, assert_on_device, aten._assert_scalar.default):
            return row_loop.assume(args[0], True, "RuntimeError", "an assertion in a batched loop failed")
        if target is sharded_bag:
            if args[1].dim() != 1 or args[2] is not None:
                raise Declined("the loop pools in a sharded bag", "give the bag all rows at once, before the loop")
            if not self._tape.differentiable:
                raise Declined("the loop looks up a sharded table under no_grad", "look up those ids before the loop")
            return sharded_rows(*args)
        if isinstance(target, HigherOrderOperator):
            raise Declined(f"the loop calls {target.name()}, which has no batching rule")
        if target in _DIVISIONS and isinstance(args[1], SYMBOLIC) and not isinstance(args[0], Tensor):
            row_loop.assume(args[1] != 0, True, "ZeroDivisionError", "a number is divided by zero in a batched loop")
        result = super().call_function(target, args, kwargs)
        if isinstance(result, torch.SymInt | torch.SymFloat) and _may_raise(target):
            evaluate(result)
        return result


def _may_raise(function: Any) -> bool:
    is_math = getattr(function, "__module__", None) == "math" or function.__name__.startswith("sym_sqrt")
    return is_math or function in (operator.pow, operator.ipow, torch.sym_int, int, round)


@row_loop.marker
def sharded_rows(weight: Tensor, ids: Tensor, *settings: Any) -> Tensor:
    """`sharded_bag` as an embedding."""
    return aten.embedding(weight, ids)


@row_loop.marker
def evaluate(number: Any) -> None:
    """Python computes `number` here, and may raise, whether or not anything comes to use it."""
